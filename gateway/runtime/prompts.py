"""Fits a request's prompt to the engine that is about to read it.

This is done for each attempt, since a model's variants may differ in template and in features.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing
from math import inf
from time import monotonic
from typing import Any, TypeAlias, TypeVar

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from engines import infill
from engines.base import Instance
from engines.errors import ContextOverflow, EngineError, Outage, Refused, Unenforceable
from engines.messages import (
    LEAST_LOGPROB,
    Delta,
    Embeddings,
    Finish,
    Generation,
    Ranking,
    Tokenization,
    Tokens,
)
from engines.offload import decode, if_large, large_bytes
from engines.spec import Feature, Task
from engines.templates.acceptance import repairs_needed
from engines.templates.control_tokens import (
    PROMPT_FIELDS,
    ControlTokens,
    unused_seam,
    without_seams,
)
from engines.templates.history import Messages, Repair, reshape
from gateway.runtime.media import Media
from gateway.runtime.request import Job
from gateway.runtime.tasks import in_thread

T = TypeVar("T")
Events: TypeAlias = AsyncGenerator[Delta | Finish, None]
ChatKind: TypeAlias = tuple[bool, bool]
"""Whether tools are offered, and whether the history is plain."""

ASK_AGAIN_SECONDS = 60.0  # A server that could not tell may only have been busy.

_NO_TOKENIZER = "This variant's server does not show its tokens. llama.cpp and vLLM do."
_TOOL_FIELDS = ("tools", "tool_choice", "parallel_tool_calls")
_CHANGE_PLAIN_HISTORIES = Repair.ADD_REASONING | Repair.SYSTEM_AS_USER | Repair.ONE_MESSAGE
# What the strictest common templates and providers need, for a server that cannot be asked.
_STRICT = (
    Repair.JOIN_SYSTEM
    | Repair.LATER_SYSTEM_AS_USER
    | Repair.JOIN_USER
    | Repair.JOIN_ASSISTANT
    | Repair.FILL_EMPTY
    | Repair.USER_FIRST
    | Repair.USER_LAST
    | Repair.SHORTEN_IDS
    | Repair.ANSWER_CALLS
    | Repair.ANSWER_RESULTS
)


class PromptRules:
    """What one run of an engine needs of its prompts. Each rule is learnt when first wanted."""

    def __init__(self) -> None:
        self.tokens = ControlTokens(())
        self.repairs: dict[ChatKind, Repair] = {}
        self.infiller: infill.Infiller | None = None
        self._known_until: dict[ChatKind | None, float] = {}
        self._learning = asyncio.Lock()

    def cover(self, kind: ChatKind | None) -> bool:
        """True if nothing is left to learn for this kind of chat, or with `None` for plain text."""
        now, until = monotonic(), self._known_until
        return until.get(None, 0) > now and until.get(kind, 0) > now

    async def learn(self, instance: Instance, kind: ChatKind | None) -> None:
        async with self._learning:
            if not self.cover(None):
                if tokens := await _control_tokens(instance):
                    self.tokens = await in_thread(ControlTokens, tokens)
                self._learnt(None, told=tokens is not None)
            if kind and not self.cover(kind):
                tools, plain = kind
                repairs = await repairs_needed(instance.render, tools=tools, plain=plain)
                self.repairs[kind] = repairs or Repair.NONE
                self._learnt(kind, told=repairs is not None)

    def _learnt(self, kind: ChatKind | None, *, told: bool) -> None:
        self._known_until[kind] = inf if told else monotonic() + ASK_AGAIN_SECONDS


async def _control_tokens(instance: Instance) -> list[str] | None:
    try:
        return await instance.control_tokens()
    except Outage:
        raise
    except EngineError:  # A proxy before it may pass only /v1.
        return None


class Prompter:
    """Stands before an instance for one attempt, and gives it prompts that it can read."""

    def __init__(
        self, instance: Instance, rules: PromptRules, job: Job, features: frozenset[Feature]
    ) -> None:
        self.tools_dropped = job.tools_optional and Feature.TOOLS not in features
        self.replaced = job.outline.replaced
        """The kinds of item that the last prompt did not have as the client sent them."""
        self._instance, self._rules, self._job, self._features = instance, rules, job, features

    def is_ready(self, request: Generation | None) -> bool:
        """If not, `learn` must be awaited first. An encoder's inputs are no `request`."""
        if request is None:
            return self._rules.cover(None)
        if request.kind == "completion":
            return request.infill is None or self._rules.infiller is not None
        return self._rules.cover(self._kind(request))

    async def learn(self, request: Generation | None) -> None:
        rules, is_chat = self._rules, request and request.kind == "chat"
        await rules.learn(self._instance, self._kind(request) if request and is_chat else None)
        if request and request.infill:
            rules.infiller = await infill.Infiller.of(self._instance, rules.tokens)

    def generate(self, request: Generation) -> Events:
        if request.kind == "chat":
            is_fit = self._is_fit(request)
            return self._instance.generate(request) if is_fit else self._generate(request)
        if request.infill:
            return infill.generate(self._instance, self._rules.infiller, request)
        events = self._instance.generate(request)
        return _scoring_prompt(events) if "echo" in request.body else events

    async def count_tokens(self, request: Generation) -> int | None:
        if request.kind == "chat":
            return await self._send(request, self._instance.count_tokens)
        if request.infill and self._rules.infiller:
            request, _ = await self._rules.infiller.fill(request)
        if self._job.model.task is not Task.CHAT and isinstance(request.body["prompt"], str):
            [prompt] = await self._seamed([request.body["prompt"]])
            request = replace(request, body=request.body | {"prompt": prompt})
        return await self._instance.count_tokens(request)

    async def can_continue(self, request: Generation) -> bool:
        """True if the engine's prompt holds all of the answer so far, and leaves it open.

        A server that cannot show its prompt is taken at the word of its `supports`.
        """

        async def is_open(fitted: Generation) -> bool:
            if (prompt := await self._instance.render(fitted)) is None:
                return True
            last = fitted.prefix or fitted.reasoning
            return prompt.rstrip().endswith(last.strip()) and fitted.reasoning.strip() in prompt

        try:
            return request.kind == "completion" or await self._send(request, is_open)
        except (Outage, ContextOverflow):
            raise
        except EngineError:
            return False

    async def tokenize(self, asked: Tokenization, *, literal: bool) -> Tokens:
        """If `literal`, a control token in a text is text too, as it always is in a chat."""

        async def send(request: Generation) -> Tokens:
            if (tokens := await self._instance.tokenize(replace(asked, request=request))) is None:
                raise Unenforceable(_NO_TOKENIZER)
            return replace(tokens, context=self._instance.loaded.context)

        if asked.request.kind == "chat":
            return await self._send(asked.request, send)
        if not literal:
            return await send(asked.request)
        await self.learn(None)
        seam = unused_seam((text := asked.request.body["prompt"]).encode())
        seamed = await if_large(self._rules.tokens.in_text, text, seam)
        return await send(Generation("completion", {"prompt": seamed}, seam=seam))

    async def detokenize(self, ids: list[int]) -> str:
        if (text := await self._instance.detokenize(ids)) is None:
            raise Unenforceable(_NO_TOKENIZER)
        return text

    async def embed(self, inputs: Sequence[str | list[int]]) -> Embeddings:
        return await self._instance.embed(await self._seamed(inputs))

    async def rerank(self, query: str, documents: Sequence[str]) -> Ranking:
        query, *documents = await self._seamed([query, *documents])
        return await self._instance.rerank(query, documents)

    def _kind(self, request: Generation) -> ChatKind:
        """A plain history may not stay so once it is cut, continued, or has its media moved."""
        job = self._job
        changed = job.outline.media or job.truncation or request.prefix or request.reasoning
        plain = job.outline.plain and not changed
        return "tools" in request.body and not self.tools_dropped, plain

    def _is_fit(self, request: Generation) -> bool:
        """True if a chat can go as it is. This scan is all that an ordinary chat pays."""
        rules, body = self._rules, request.body
        if self.tools_dropped or large_bytes.get():
            return False
        _, plain = kind = self._kind(request)
        if not plain or ((repairs := rules.repairs[kind]) and repairs & _CHANGE_PLAIN_HISTORIES):
            return False
        for name in PROMPT_FIELDS:
            if (value := body.get(name)) is not None:
                source = value if isinstance(value, Raw) else msgspec.json.encode(value)
                for sign in rules.tokens.signs:
                    if sign.search(source):
                        return False
        return True

    async def _generate(self, request: Generation) -> Events:
        async def begin(fitted: Generation) -> tuple[str, Delta | Finish, Events]:
            events = self._instance.generate(fitted)
            return fitted.seam, await anext(events), events

        seam, first, events = await self._send(request, begin)
        async with aclosing(events):
            event: Delta | Finish | None = first
            while event is not None:
                if not (seam and isinstance(event, Delta)):
                    yield event
                elif whole := without_seams(event, seam):
                    yield whole
                event = await anext(events, None)

    async def _send(self, request: Generation, send: Callable[[Generation], Awaitable[T]]) -> T:
        """Send each form of a chat in turn, until the engine takes one."""
        if self.tools_dropped:
            body = {name: v for name, v in request.body.items() if name not in _TOOL_FIELDS}
            request = replace(request, body=body, strict_tools={})
        refusal = None
        async with aclosing(self._histories(request)) as histories:
            async for messages in histories:
                fitted = replace(request, body=request.body | {"messages": messages})
                try:
                    return await send(await if_large(self._rules.tokens.seamed, fitted))
                except (ContextOverflow, Unenforceable):
                    raise
                except Refused as error:
                    refusal = error.with_traceback(None)  # Or it would keep this frame's prompts.
        assert refusal is not None
        raise refusal

    async def _histories(self, request: Generation) -> AsyncGenerator[Raw, None]:
        """The forms to try, each giving up more than the last.

        Only an engine knows whether it reads sound, or how many images, and some servers cannot be
        asked what their template takes. A refusal costs little, as it comes before any work.
        """
        if not self.is_ready(request):  # An answer has become a prefix since the attempt began.
            await self.learn(request)
        if not isinstance(source := request.body["messages"], Raw):
            source = Raw(await if_large(msgspec.json.encode, source))
        needed, tried = self._rules.repairs[self._kind(request)], []
        if (request.prefix or request.reasoning) and needed & Repair.JOIN_ASSISTANT:
            needed |= Repair.USER_LAST  # The engine adds the prefix as one more message.
        async for messages in self._with_media(source):
            for repairs in (needed, needed | _STRICT):
                fitted = await if_large(_reshaped, source, messages, repairs)
                if fitted not in tried:
                    tried.append(fitted)
                    yield fitted

    async def _with_media(self, source: Raw) -> AsyncIterator[Messages | None]:
        """The history with less and less of its earlier media; `None` if it has none at all."""
        job = self._job
        if not job.outline.media:
            yield None
            return
        media = Media(await if_large(decode, source), refusable=Feature.VISION in job.needs)
        if Feature.VISION not in self._features:
            await if_large(media.leave_out, job.outline.media)
        await media.convert_images()
        for kinds in ((), ("audio", "video"), ("image",)):
            await if_large(media.leave_out, kinds)
            self.replaced = job.outline.replaced | media.replaced
            yield await if_large(media.shown_by_user)

    async def _seamed(self, inputs: Sequence[Any]) -> list[Any]:
        in_text = self._rules.tokens.in_text
        return await if_large(lambda: [in_text(i) if isinstance(i, str) else i for i in inputs])


async def _scoring_prompt(events: Events) -> Events:
    """Many servers ignore `echo`. One that does not begins with a token that has no logprob."""
    async with aclosing(events):
        first = await anext(events)
        scores = first.logprobs if isinstance(first, Delta) else ()
        if not scores or scores[0].logprob != LEAST_LOGPROB:
            raise Unenforceable(
                "This variant's server does not give a prompt's log probabilities. vLLM does."
            )
        yield first
        async for event in events:
            yield event


def _reshaped(source: Raw, messages: Messages | None, repairs: Repair) -> Raw:
    """`messages` stand in for `source`, if they are given."""
    if messages is None and not repairs:
        return source
    given = decode(source) if messages is None else messages
    fitted = reshape(given, repairs)
    return source if messages is None and fitted == given else Raw(msgspec.json.encode(fitted))
