"""One streamed answer: a server's chunks in, `Delta`s and a `Finish` out."""

from collections.abc import Iterator

import msgspec

from engines.errors import Fault
from engines.http import wire
from engines.http.failures import failure
from engines.http.tool_calls import ToolCalls
from engines.messages import LEAST_LOGPROB, Delta, Finish, FinishReason, Logprob, Usage

_decode = msgspec.json.Decoder(wire.Chunk).decode
_BROKEN_OFF = {"abort", "aborted", "error", "cancelled"}
_REASONS: dict[str, FinishReason] = {
    "length": "length",
    "max_tokens": "length",
    "max_new_tokens": "length",
    "repetition": "length",
    "content_filter": "content_filter",
}


class StreamParser:
    cut_short = False
    """It is whole, and the rest of the stream is not wanted."""

    def __init__(self, alternatives: int | None = None) -> None:
        """`alternatives` is how many each token's logprob has; `None` for no logprobs."""
        self._alternatives = alternatives
        self._calls: ToolCalls | None = None
        self.reason: str | None = None
        self.stop: str | None = None
        self.usage: Usage | None = None

    def take(self, data: bytes) -> Delta | None:
        """Read one chunk, and return what it adds. Raises the error that it reports."""
        try:
            chunk = _decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise Fault(f"The engine sent a chunk that cannot be read: {error}") from None
        if chunk.error:
            raise failure(chunk.error)
        if chunk.usage is not None:
            self.usage = chunk.usage.as_usage()
        if not chunk.choices:
            if chunk.message and chunk.code:
                raise failure({"message": chunk.message, "code": chunk.code})
            return None
        choice = chunk.choices[0]
        if choice.finish_reason:
            if choice.finish_reason in _BROKEN_OFF:
                raise Fault(f"The engine broke off its answer ({choice.finish_reason}).")
            self.reason = choice.finish_reason
            if isinstance(choice.stop_reason, str):
                self.stop = choice.stop_reason
        logprobs = tuple(self._logprobs(choice.logprobs)) if choice.logprobs else ()
        message = choice.delta or choice.message
        if message is None:
            return Delta(choice.text or "", logprobs=logprobs) if choice.text or logprobs else None
        text = message.content or choice.text or ""
        reasoning = message.reasoning or message.reasoning_content or ""
        if message.tool_calls:
            if self._calls is None:
                self._calls = ToolCalls()
            if calls := self._calls.take(message.tool_calls):
                return Delta(text, reasoning, calls, logprobs)
        return Delta(text, reasoning, (), logprobs) if text or reasoning or logprobs else None

    def ending(self) -> tuple[Delta | Finish, ...]:
        """The last events, once the stream is over."""
        if self.reason is None:
            raise Fault("The engine's stream ended before its answer did.")
        reason = _REASONS.get(self.reason, "stop")
        if reason != "stop" or not self._calls:
            return (Finish(reason, self.usage, self.stop),)
        finish = Finish("tool_calls", self.usage)
        return (Delta(tool_calls=rest), finish) if (rest := self._calls.close()) else (finish,)

    def _logprobs(self, given: wire.Logprobs) -> Iterator[Logprob]:
        if self._alternatives is None:
            return
        for token in given.content or _from_parallel_lists(given):
            others = sorted(map(_logprob, token.top_logprobs or ()), key=lambda t: -t.logprob)
            yield msgspec.structs.replace(
                _logprob(token), top_logprobs=others[: self._alternatives]
            )


def _logprob(token: wire.TokenLogprob) -> Logprob:
    logprob = LEAST_LOGPROB if token.logprob is None else max(token.logprob, LEAST_LOGPROB)
    return Logprob(token.token, logprob, token.bytes or list(token.token.encode()))


def _from_parallel_lists(given: wire.Logprobs) -> Iterator[wire.TokenLogprob]:
    tops = iter(given.top_logprobs or ())
    for token, logprob in zip(given.tokens or (), given.token_logprobs or (), strict=False):
        others = [wire.TokenLogprob(*pair) for pair in (next(tops, None) or {}).items()]
        yield wire.TokenLogprob(token, logprob, None, others)
