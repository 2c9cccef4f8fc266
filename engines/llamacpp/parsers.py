"""Reads llama-server's stream, with what it leaves out: the stop string, and unparsed text."""

import json
from collections.abc import Sequence
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from engines.errors import EngineError
from engines.http import StreamParser
from engines.llamacpp.preamble import PARSE_ERROR, Preamble
from engines.messages import Delta, Finish, ToolCallDelta, Usage
from engines.worker.stops import Stops


class _Timings(msgspec.Struct):
    cache_n: int = 0
    prompt_n: int = 0
    predicted_n: int = 0


class _Error(msgspec.Struct):
    message: str = ""


class _Extras(msgspec.Struct):
    timings: _Timings | None = None
    error: _Error | None = None


class LlamaCppParser(StreamParser):
    """llama-server parses what its model writes, and if it cannot, ends the stream with an error.

    One bad byte or a malformed call is enough. The engine is healthy, and the answer is kept.
    """

    unparsed: str | None = None
    """After such an error, the text that it quotes. Newer builds quote none."""

    def __init__(self, alternatives: int | None) -> None:
        super().__init__(alternatives)
        self.deltas: list[Delta] = []

    def take(self, data: bytes) -> Delta | None:
        try:
            delta = super().take(data)
        except EngineError:
            with suppress(msgspec.DecodeError):
                error = msgspec.json.decode(data.decode(errors="replace"), type=_Extras).error
                if found := error and PARSE_ERROR.search(error.message):
                    self.cut_short, self.reason, self.unparsed = True, "stop", found[1] or ""
                    return None
            raise
        if delta:
            self.deltas.append(delta)
        return delta

    def so_far(self) -> Delta:
        return Delta(
            "".join(delta.text for delta in self.deltas),
            "".join(delta.reasoning for delta in self.deltas),
            tuple(piece for delta in self.deltas for piece in delta.tool_calls),
        )

    def rest(self, preamble: Preamble) -> Delta:
        """What the unparsed text adds. It starts where the parser went wrong, or before."""
        rest = self.unparsed or ""
        sent = self.so_far()
        if sent.tool_calls:
            return _rest_of_call(sent.tool_calls, rest)
        text, reasoning = sent.text, sent.reasoning
        thought, opener, marker = "", preamble.opener.strip(), preamble.end_marker
        begun = reasoning or not opener or rest.lstrip().startswith(opener)
        if preamble.closer and begun and (not text or marker in rest):
            thought, _, rest = rest.partition(marker)
            thought = thought.rpartition(opener)[2].lstrip() if opener else thought
            rest = rest.removeprefix(preamble.closer.partition(marker)[2])
        rest = rest.removeprefix(preamble.header)
        return Delta(_after(text, rest), _after(reasoning, thought))

    def calls_are_whole(self) -> bool:
        arguments: dict[int, str] = {}
        for piece in self.so_far().tool_calls:
            arguments[piece.index] = arguments.get(piece.index, "") + piece.arguments
        return all(_json_at_start(text) for text in arguments.values())


def _rest_of_call(pieces: Sequence[ToolCallDelta], unparsed: str) -> Delta:
    index = pieces[-1].index
    sent = "".join(piece.arguments for piece in pieces if piece.index == index)
    whole = _json_at_start(unparsed[unparsed.rfind(sent) :]) if sent and sent in unparsed else ""
    rest = whole[len(sent) :]
    return Delta(tool_calls=(ToolCallDelta(index, arguments=rest),) if rest else ())


def _json_at_start(text: str) -> str:
    with suppress(ValueError, RecursionError):
        return text[: json.JSONDecoder().raw_decode(text)[1]]
    return ""


def _after(sent: str, quoted: str) -> str:
    """The quoted text, less its start if that has been sent."""
    at = sent.find(quoted[:1]) if quoted else -1
    while at >= 0 and not quoted.startswith(sent[at:]):
        at = sent.find(quoted[0], at + 1)
    return quoted if at < 0 else quoted[len(sent) - at :]


class StoppingParser(LlamaCppParser):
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
        delta = self._until_stop(delta)
        if self.cut_short and (counts := msgspec.json.decode(data, type=_Extras).timings):
            prompt_tokens = counts.cache_n + counts.prompt_n
            self.usage = Usage(prompt_tokens, counts.predicted_n, counts.cache_n)
        return None if delta == Delta(usage=delta.usage) else delta

    def rest(self, preamble: Preamble) -> Delta:
        return self._until_stop(super().rest(preamble))

    def ending(self) -> tuple[Delta | Finish, ...]:
        ending = super().ending()
        return (Delta(held), *ending) if (held := self._stops.feed("", last=True)) else ending

    def _until_stop(self, delta: Delta) -> Delta:
        delta = replace(delta, text=self._stops.feed(delta.text))
        if self._stops.found is not None:
            self.cut_short, self.reason, self.stop = True, "stop", self._stops.found
        return delta
