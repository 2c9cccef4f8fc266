"""A running llama-server, and its departures from what other engines do."""

import re
from collections.abc import Collection, Sequence
from contextlib import aclosing, suppress
from typing import Any

from msgspec import Raw, Struct, structs

from engines.base import Launch, Loaded
from engines.constraints.compiler import as_gbnf, as_plain_schema
from engines.constraints.tools import bare_tools, compilable_tools
from engines.errors import ContextOverflow, EngineError, Fault, Refused, Unenforceable
from engines.http import (
    EngineServer,
    Events,
    HttpResponse,
    ServerInstance,
    StreamParser,
    alternatives_wanted,
    plain,
)
from engines.http.failures import if_routed
from engines.llamacpp import vocabulary
from engines.llamacpp.parsers import LlamaCppParser, StoppingParser
from engines.llamacpp.preamble import Preamble, PreambleFinder, tokenize
from engines.llamacpp.saved_slots import SavedSlots
from engines.llamacpp.shared_cache import SharedCache
from engines.messages import (
    Constraint,
    Delta,
    EngineMetrics,
    Finish,
    Generation,
    SchemaConstraint,
    Tokenization,
    Tokens,
    Usage,
)
from engines.offload import compute, if_large

# Left alone, it keeps the top 40 tokens, applies a min_p, and applies the temperature last.
NEUTRAL_SAMPLING = {
    "top_k": 0,
    "min_p": 0.0,
    "repeat_penalty": 1.0,
    "samplers": Raw(
        b'["penalties","dry","top_n_sigma","temperature","top_k","typ_p","top_p","min_p","xtc"]'
    ),
}
_COUNT = {"messages": [{"role": "user", "content": "Count."}]}
_DISLIKED_SCHEMA = re.compile("schema|grammar|generate parser|json.exception", re.I)
_MISFIT_PREFIX = "Failed to initialize samplers"


class _Prompt(Struct):
    prompt: str


class LlamaCppInstance(ServerInstance):
    enforces_tool_choice = False  # It ignores a name, and lets "required" talk without end.
    takes_grammars = True

    def __init__(
        self,
        server: EngineServer,
        model: str,
        loaded: Loaded,
        *,
        adapters: Sequence[str] = (),
        configured: Collection[str] = (),
        may_sleep: bool = False,
        has_logprobs: bool = True,
    ) -> None:
        """`adapters` are in the order loaded; `configured` names defaults that the user set."""
        super().__init__(server, model, loaded)
        self.can_continue = True
        self._adapters = adapters
        self._defaults = {k: v for k, v in NEUTRAL_SAMPLING.items() if k not in configured}
        self._may_sleep = may_sleep
        self._has_logprobs = has_logprobs
        self._shared_cache: SharedCache | None = None
        self._saved_slots: SavedSlots | None = None
        self._preambles = PreambleFinder(self.client, model, self._prompt)

    async def test_continuation(self) -> None:
        """Builds from before `continue_final_message` would begin a new turn instead."""
        self.can_continue = await self._continues(Generation("chat", _COUNT, "1, 2"))

    async def share_cache(self, tokens: int) -> None:
        """From now on, keep the requests that run together within this many tokens."""
        self._shared_cache = SharedCache(
            tokens,
            super().generate,
            self.count_tokens,
            continues_text=self.can_continue,
            continues_reasoning=await self._continues(Generation("chat", _COUNT, reasoning="So")),
        )

    async def keep_prompts(self, launch: Launch) -> None:
        """Call this if the server was given the folder of `launch.saved_prompts`."""
        slots = SavedSlots(self.client, launch, self._prompt)
        self._saved_slots = slots if await slots.is_supported() else None

    @property
    def saves_prompts(self) -> bool:
        return self._saved_slots is not None and not self._saved_slots.history.stops_to_skip

    async def save_prompts(self) -> None:
        if self._saved_slots:
            await self._saved_slots.save()

    async def restore_prompts(self) -> bool:
        """False if the server has hung or died of it."""
        return self._saved_slots is None or await self._saved_slots.restore()

    def generate(self, request: Generation) -> Events:
        if self._shared_cache:
            return self._shared_cache.generate(request)
        return super().generate(request)

    def payload(self, request: Generation) -> dict[str, Any]:
        if (
            (request.prefix or request.reasoning)
            and request.kind == "chat"
            and not self.can_continue
        ):
            raise Refused("This llama-server cannot continue an answer. Update llama.cpp.")
        body = self._defaults | super().payload(request)
        body["model"] = self.model
        if body.pop("stop", None):
            body["timings_per_token"] = True
        if request.early_usage:
            body["return_progress"] = True
        if "repetition_penalty" in body:
            body["repeat_penalty"] = body.pop("repetition_penalty")
        # Its own field works beside `tools`, where `logprobs` is refused. Zero would mean none.
        if (alternatives := alternatives_wanted(request)) is not None:
            if not self._has_logprobs:
                raise Refused(
                    "This llama-server gives wrong logprobs when it has a draft model. Remove "
                    "`draft`, or use a newer llama.cpp."
                )
            body["n_probs"] = max(1, alternatives)
        body.pop("logprobs", None)
        body.pop("post_sampling_probs", None)  # It would change what logprobs mean.
        body.pop("top_logprobs", None)
        if self._adapters:  # Unless told otherwise, it applies them all.
            body["lora"] = [
                {"id": number, "scale": float(name == request.adapter)}
                for number, name in enumerate(self._adapters)
            ]
        return body

    def parser(self, request: Generation) -> StreamParser:
        alternatives, stops = alternatives_wanted(request), request.body.get("stop")
        parser = StoppingParser(alternatives, stops) if stops else LlamaCppParser(alternatives)
        if self._saved_slots:
            self._saved_slots.history.remember(request, parser)
        return parser

    async def constraint_fields(self, request: Generation, wanted: Constraint) -> dict[str, Any]:
        grammar = await compute(as_gbnf, wanted)
        with suppress(Fault):  # A proxy before it may pass only /v1.
            await vocabulary.refuse_unwritable(self.client, self.model, grammar)
        preamble = None if request.prefix else await self._preambles.parsed(request)
        if preamble is None and isinstance(wanted, SchemaConstraint):
            # Only its own converter's grammar can begin in the middle, or knows of this template.
            schema = await compute(as_plain_schema, wanted)
            return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
        if request.prefix:
            raise Unenforceable("llama.cpp can continue an answer only under a JSON schema.")
        return {"grammar": (preamble or Preamble()).before(grammar), "grammar_lazy": False}

    async def offered(self, tools: Any) -> Any:
        return await compilable_tools(tools)

    async def send(self, request: Generation) -> HttpResponse:
        try:
            return await super().send(request)
        except EngineError as error:
            if request.prefix and request.constraint and _MISFIT_PREFIX in str(error):
                raise Refused(
                    "The last assistant message is the start of the answer, and no answer that "
                    "starts so fits the schema. Leave it out, or make it the start of the JSON."
                ) from None
            disliked = "tools" in request.body and _DISLIKED_SCHEMA.search(str(error))
            if not disliked or isinstance(error, ContextOverflow | Unenforceable):
                raise
        tools = await compute(bare_tools, request.body["tools"])
        return await super().send(structs.replace(request, body=request.body | {"tools": tools}))

    async def after_cut(self, request: Generation, parser: StreamParser) -> Events:
        assert isinstance(parser, LlamaCppParser)
        if parser.unparsed is None:
            for event in parser.ending():
                yield event
        elif parser.unparsed or not self._can_go_on(request, parser.so_far()):
            for event in await self._salvaged(request, parser):
                yield event
        else:
            async with aclosing(self._go_on_as_text(request, parser)) as events:
                async for event in events:
                    yield event

    async def _salvaged(
        self, request: Generation, parser: LlamaCppParser
    ) -> tuple[Delta | Finish, ...]:
        """The error has taken the place of the last chunk, with its usage and its reason."""
        rest = parser.rest(await self._preambles.shown(request) or Preamble())
        if rest == Delta() and not parser.deltas:
            raise Refused(
                "llama-server could not parse what the model wrote as its chat template's format. "
                "Check that the template belongs to the model, or lower `temperature`."
            )
        written = rest.text + rest.reasoning + "".join(each.arguments for each in rest.tool_calls)
        written = written.replace("\ufffd", "\0")  # Each stands for one byte.
        tokens = len(parser.deltas) + len(await tokenize(self.client, self.model, written))
        limit = request.body.get("max_tokens", tokens + 1)
        parser.deltas.append(rest)
        whole = parser.calls_are_whole() if parser.so_far().tool_calls else parser.unparsed
        if parser.stop is None and (tokens >= limit or not whole):
            parser.reason = "length"
        if prompt_tokens := await self.count_tokens(request):
            parser.usage = Usage(prompt_tokens, min(tokens, limit))
        return parser.ending() if rest == Delta() else (rest, *parser.ending())

    def _can_go_on(self, request: Generation, sent: Delta) -> bool:
        went_on = request.prefix and request.body.get("tool_choice") == "none"
        free = request.kind == "chat" and not (request.constraint or sent.tool_calls)
        return free and self.can_continue and not went_on

    async def _go_on_as_text(self, request: Generation, parser: LlamaCppParser) -> Events:
        """The text is not quoted, so the model writes it again where there is nothing to parse."""
        *held, _ = parser.ending()
        for delta in held:
            yield delta
        sent, tokens = parser.so_far(), len(parser.deltas)
        body: dict[str, Any] = request.body | {"tool_choice": "none"}
        if "max_tokens" in body:
            body["max_tokens"] = max(1, body["max_tokens"] - tokens)
        # With no text at all, it would be the reasoning that went on.
        prefix = request.prefix + sent.text or " "
        rest = structs.replace(request, body=body, prefix=prefix, reasoning=sent.reasoning)
        async with aclosing(self._stream(rest)) as events:
            async for event in events:
                if isinstance(event, Finish) and (usage := event.usage):
                    usage = Usage(usage.prompt_tokens - tokens, usage.completion_tokens + tokens)
                    event = structs.replace(event, usage=usage)
                yield event

    async def count_tokens(self, request: Generation) -> int | None:
        with suppress(Fault):  # A proxy before it may pass only /v1.
            prompt = await self._prompt(request)
            if not isinstance(prompt, str):
                return len(prompt)
            if "<__media" not in prompt:  # An image's tokens are not known until it is encoded.
                ids = await vocabulary.encode(self.client, self.model, prompt, add_special=True)
                return len(ids)
        return None

    async def tokenize(self, asked: Tokenization) -> Tokens | None:
        if (ids := await if_routed(self._ids(asked))) is None:
            return None
        return await vocabulary.spelt(self.client, self.model, ids) if asked.spelt else Tokens(ids)

    async def detokenize(self, ids: list[int]) -> str | None:
        return await if_routed(vocabulary.decode(self.client, self.model, ids))

    async def _ids(self, asked: Tokenization) -> list[int]:
        """A chat goes to the model as text, so its seams are among its tokens."""
        request, is_chat = asked.request, asked.request.kind == "chat"
        text, seam = await self._prompt(request), "" if is_chat else request.seam
        add_special = is_chat or asked.add_special
        return await vocabulary.encode(self.client, self.model, text, seam, add_special=add_special)

    async def render(self, request: Generation) -> str:
        return str(await self._prompt(request))

    async def control_tokens(self) -> list[str]:
        return await vocabulary.control_tokens(self.client, self.model)

    async def metrics(self) -> EngineMetrics | None:
        with suppress(EngineError):
            # On some builds, /metrics loads the model again.
            if self._may_sleep and (await self.client.look_up("/props")).get("is_sleeping"):
                return EngineMetrics(running=0, waiting=0)
            found = await super().metrics()
            if self._shared_cache and self._shared_cache.withheld_tokens:
                withheld = self._shared_cache.withheld_tokens
                return structs.replace(found or EngineMetrics(0, 0), withheld=withheld)
            return found
        return None

    async def _continues(self, request: Generation) -> bool:
        with suppress(EngineError):
            prompt: str = await self._prompt(request)
            return prompt.endswith(request.prefix or request.reasoning)
        return False

    async def _prompt(self, request: Generation) -> Any:
        body = await if_large(self.payload, request)
        if request.kind == "completion":
            return plain(body["prompt"])
        if "tools" in body:
            body["tools"] = await self.offered(body["tools"])
        return (await self.client.call("/apply-template", body, _Prompt)).prompt
