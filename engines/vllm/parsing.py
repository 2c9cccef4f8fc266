"""Parses the markup that vLLM leaves in the content, where none of its parsers can be used."""

from contextlib import aclosing

from msgspec.structs import replace

from engines.base import Loaded
from engines.http import EngineServer
from engines.http.forced_call import Events, offered_tools, parameters_of
from engines.messages import Delta, Generation
from engines.templates.calls import Tools
from engines.templates.markup import Markup, ReasoningState
from engines.templates.parser import Parser
from engines.vllm.instance import VllmInstance


class ParsingInstance(VllmInstance):
    def __init__(self, server: EngineServer, model: str, loaded: Loaded, markup: Markup) -> None:
        super().__init__(server, model, loaded)
        self._markup = markup

    async def generate(self, request: Generation) -> Events:
        markup, body, tools = self._markup, request.body, None
        if markup.calls and body.get("tools") and body.get("tool_choice", "auto") == "auto":
            parameters = parameters_of(offered_tools(request))
            tools = Tools(parameters, body.get("parallel_tool_calls", True))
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
