"""Stop strings, matched here because llama-server does not say that one ended the answer."""

from collections.abc import Sequence

import msgspec

from engines.http import StreamParser
from engines.messages import Delta, Finish, Usage
from engines.worker.scanner import Stops


class _Timings(msgspec.Struct):
    cache_n: int = 0
    prompt_n: int = 0
    predicted_n: int = 0


class _Timed(msgspec.Struct):
    timings: _Timings | None = None


class StoppingParser(StreamParser):
    """For a request with `timings_per_token`: a stream that is left early brings no usage."""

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
        return None if delta == Delta() else delta

    def ending(self) -> tuple[Delta | Finish, ...]:
        ending = super().ending()
        return (Delta(held), *ending) if (held := self._stops.feed("", last=True)) else ending
