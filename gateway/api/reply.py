"""What a dialect must provide to put answers into its own words."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import msgspec

from engines.messages import Delta, Finish, Logprob, ToolCallDelta
from gateway.errors import GatewayError


class Reply(ABC):
    """Writes one reply: either `whole`, or as events from `begin` to `end` or `fail`.

    `index` says which answer an event belongs to. A method may return no bytes.
    """

    variant: str = ""
    """The variant that gave the event being written. Empty until the reply has begun."""

    @abstractmethod
    def whole(self, answers: Sequence[tuple[Delta, Finish]]) -> msgspec.Struct: ...

    @abstractmethod
    def begin(self) -> bytes: ...

    @abstractmethod
    def delta(self, index: int, delta: Delta) -> bytes: ...

    @abstractmethod
    def finish(self, index: int, finish: Finish) -> bytes: ...

    def end(self) -> bytes:
        return b""

    @abstractmethod
    def fail(self, error: GatewayError) -> bytes: ...


def data(payload: msgspec.Struct) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(payload)


def event(name: str, payload: msgspec.Struct) -> bytes:
    return b"event: %b\n%b" % (name.encode(), data(payload))


def joined(deltas: Sequence[Delta]) -> Delta:
    """A whole answer as one delta."""
    texts, thoughts = [], []
    pieces: list[ToolCallDelta] = []
    logprobs: list[Logprob] = []
    for delta in deltas:
        texts.append(delta.text)
        thoughts.append(delta.reasoning)
        pieces += delta.tool_calls
        logprobs += delta.logprobs
    calls = _joined_calls(pieces) if pieces else ()
    return Delta("".join(texts), "".join(thoughts), calls, tuple(logprobs))


def _joined_calls(pieces: Iterable[ToolCallDelta]) -> tuple[ToolCallDelta, ...]:
    calls: dict[int, list[ToolCallDelta]] = {}
    for piece in pieces:
        calls.setdefault(piece.index, []).append(piece)
    return tuple(
        msgspec.structs.replace(call[0], arguments="".join(piece.arguments for piece in call))
        for call in calls.values()
    )
