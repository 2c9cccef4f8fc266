"""Parses markup in the gateway, where vLLM's own parsers cannot be used."""

from contextlib import aclosing

from msgspec.structs import replace

from engines.base import Loaded
from engines.errors import ContextOverflow
from engines.http import EngineServer, alternatives_wanted, plain
from engines.http.forced_call import Events, offered_tools, parameters_of
from engines.messages import Delta, Generation
from engines.offload import if_large
from engines.templates.calls import Tools
from engines.templates.markup import Markup, ReasoningState
from engines.templates.parser import Parser
from engines.vllm.instance import VllmInstance

_CHAT_FIELDS = frozenset(
    {"messages", "tools", "tool_choice", "parallel_tool_calls", "logprobs", "top_logprobs"}
    | {"chat_template_kwargs", "reasoning_effort"}
)


class ResumingInstance(VllmInstance):
    """Continues an answer that has reasoned, as a completion of the chat's prompt.

    On the chat route, a template would close the reasoning, or leave it out.
    """

    template: Markup | None = None
    """The markup of its chat template."""

    def generate(self, request: Generation) -> Events:
        return self._resume(request) if request.reasoning else super().generate(request)

    async def render(self, request: Generation) -> str:
        if tokens := await self._resumed_prompt(request):
            return await self._tokenizer.text(tokens)
        return await super().render(request)

    async def count_tokens(self, request: Generation) -> int | None:
        if tokens := await self._resumed_prompt(request, request.seam):
            return len(tokens)
        return await super().count_tokens(request)

    async def _resume(self, request: Generation) -> Events:
        if tokens := await self._resumed_prompt(request, request.seam):
            assert self.template
            state = ReasoningState.OVER if request.prefix else ReasoningState.BEGUN
            parser = Parser(self.template, state, _tools(request), continuing=True)
            events = parsed(super().generate(self._completion(request, tokens)), parser)
        else:
            events = super().generate(request)
        async with aclosing(events):
            async for event in events:
                yield event

    async def _resumed_prompt(self, request: Generation, seam: str = "") -> list[int] | None:
        """`None` if it has not reasoned, or if it has media or calls that only vLLM can read."""
        markup = self.template
        if not (request.reasoning and markup) or (_tools(request) and not markup.calls):
            return None
        if await if_large(_has_media, request):
            return None
        chat = await if_large(self.payload, replace(request, prefix="", reasoning=""))
        tokens = await self._tokenizer.tokens(chat, seam)
        state = markup.state_after(await self._tokenizer.text(tokens))
        turn = markup.turn_so_far(state, request.reasoning, request.prefix)
        body = {"model": self.model, "prompt": turn, "add_special_tokens": False}
        return tokens + await self._tokenizer.tokens(body, seam)

    def _completion(self, request: Generation, tokens: list[int]) -> Generation:
        context = self.loaded.context
        if context and len(tokens) >= context:
            raise ContextOverflow("The answer has filled the context.", len(tokens), context)
        body = {name: value for name, value in request.body.items() if name not in _CHAT_FIELDS}
        body |= {"prompt": tokens, "skip_special_tokens": False}
        if context:  # A completion's default is 16.
            body.setdefault("max_tokens", context - len(tokens))
        if (alternatives := alternatives_wanted(request)) is not None:
            body["logprobs"] = alternatives
        return Generation(
            "completion", body, adapter=request.adapter, early_usage=request.early_usage
        )


class ParsingInstance(ResumingInstance):
    """Parses what vLLM leaves in the content."""

    def __init__(self, server: EngineServer, model: str, loaded: Loaded, markup: Markup) -> None:
        super().__init__(server, model, loaded)
        self._markup = markup

    def generate(self, request: Generation) -> Events:
        return super().generate(request) if request.reasoning else self._parse(request)

    async def _parse(self, request: Generation) -> Events:
        markup, body = self._markup, request.body
        if tools := _tools(request) if markup.calls else None:
            body = body | {"tool_choice": "none"}  # The model is still shown them.
        parser = Parser()
        if request.kind == "chat" and not request.constraint and (tools or not request.prefix):
            if markup.calls or markup.reasons:  # Some of their markers may be special tokens.
                body = body | {"skip_special_tokens": False}
            state = ReasoningState.POSSIBLE
            if markup.opens_reasoning and not request.prefix:
                state = markup.state_after(await self.render(request))
            parser = Parser(markup, state, tools, continuing=bool(request.prefix))
        written = super().generate(replace(request, body=body))
        async with aclosing(parsed(written, parser)) as events:
            async for event in events:
                yield event


def _tools(request: Generation) -> Tools | None:
    """Those that the model may choose to call."""
    body = request.body
    if not body.get("tools") or body.get("tool_choice", "auto") != "auto":
        return None
    return Tools(parameters_of(offered_tools(request)), body.get("parallel_tool_calls", True))


def _has_media(request: Generation) -> bool:
    contents = (message.get("content") for message in plain(request.body["messages"]))
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return any(part.get("type") != "text" for part in parts)


async def parsed(events: Events, parser: Parser) -> Events:
    usage = None
    async with aclosing(events):
        async for event in events:
            if not isinstance(event, Delta):
                if last := parser.feed("", last=True, cut_off=event.reason == "length"):
                    yield last
                called = parser.calls and event.reason == "stop"
                yield replace(event, reason="tool_calls") if called else event
                continue
            read, usage = parser.feed(event.text) or Delta(), event.usage or usage
            reasoning, calls = event.reasoning + read.reasoning, event.tool_calls + read.tool_calls
            if read.text or reasoning or calls or event.logprobs:
                yield Delta(read.text, reasoning, calls, event.logprobs, usage)
                usage = None
