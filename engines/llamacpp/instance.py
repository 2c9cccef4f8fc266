"""A running llama-server, and its departures from what other engines do."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw, Struct, structs

from engines.base import Loaded
from engines.errors import EngineError, Fault, Refused
from engines.http import (
    EngineServer,
    Events,
    ServerInstance,
    StreamParser,
    alternatives_wanted,
    plain,
)
from engines.llamacpp.shared_cache import SharedCache
from engines.messages import Delta, EngineMetrics, Finish, Generation, Usage
from engines.worker.scanner import Stops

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
_ANY_OBJECT = {"type": "json_schema", "json_schema": {"schema": {"type": "object"}}}


class _Prompt(Struct):
    prompt: str


class _Tokens(Struct):
    tokens: list[int]


class LlamaCppInstance(ServerInstance):
    enforces_tool_choice = False  # It ignores a name, and lets "required" talk without end.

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

    def generate(self, request: Generation) -> Events:
        if self._shared_cache:
            return self._shared_cache.generate(request)
        return super().generate(request)

    def payload(self, request: Generation) -> dict[str, Any]:
        if request.prefix and request.kind == "chat" and not self.can_continue:
            raise Refused("This llama-server cannot continue an answer. Update llama.cpp.")
        body = self._defaults | super().payload(request)
        body["model"] = self.model
        if body.pop("stop", None):
            body["timings_per_token"] = True
        if request.early_usage:
            body["return_progress"] = True
        if "repetition_penalty" in body:
            body["repeat_penalty"] = body.pop("repetition_penalty")
        if body.get("response_format") == {"type": "json_object"}:  # Some builds ignore it.
            body["response_format"] = _ANY_OBJECT
        # Its own field works beside `tools`, where `logprobs` is refused. Zero would mean none.
        if (alternatives := alternatives_wanted(request)) is not None:
            if not self._has_logprobs:
                raise Refused(
                    "This llama-server gives wrong logprobs when it has a draft model. Remove "
                    "`draft`, or run `gearshift install llamacpp --upgrade`."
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
        if stops := request.body.get("stop"):
            return StoppingParser(alternatives_wanted(request), stops)
        return super().parser(request)

    async def count_tokens(self, request: Generation) -> int | None:
        with suppress(Fault):  # A proxy before it may pass only /v1.
            prompt = await self._prompt(request)
            if not isinstance(prompt, str):
                return len(prompt)
            if "<__media" not in prompt:  # An image's tokens are not known until it is encoded.
                body = {"model": self.model, "content": prompt, "add_special": True}
                return len((await self.client.call("/tokenize", body, _Tokens)).tokens)
        return None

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
        body = self.payload(request)
        if request.kind == "completion":
            return plain(body["prompt"])
        return (await self.client.call("/apply-template", body, _Prompt)).prompt


class _Timings(msgspec.Struct):
    cache_n: int = 0
    prompt_n: int = 0
    predicted_n: int = 0


class _Timed(msgspec.Struct):
    timings: _Timings | None = None


class StoppingParser(StreamParser):
    """Matches stop strings, because llama-server does not say that one ended the answer.

    A stream that is left early brings no usage, so the request must have `timings_per_token`.
    """

    def __init__(self, alternatives: int | None, stops: Sequence[str]) -> None:
        super().__init__(alternatives)
        self._stops = Stops(stops)

    def take(self, data: bytes) -> Delta | None:
        delta = super().take(data)
        if delta is None or not delta.text:
            return delta
        delta = msgspec.structs.replace(delta, text=self._stops.feed(delta.text))
        if self._stops.found is not None:
            self.cut_short, self.reason, self.stop = True, "stop", self._stops.found
            if counts := msgspec.json.decode(data, type=_Timed).timings:
                prompt_tokens = counts.cache_n + counts.prompt_n
                self.usage = Usage(prompt_tokens, counts.predicted_n, counts.cache_n)
        return None if delta == Delta(usage=delta.usage) else delta

    def ending(self) -> tuple[Delta | Finish, ...]:
        ending = super().ending()
        return (Delta(held), *ending) if (held := self._stops.feed("", last=True)) else ending
