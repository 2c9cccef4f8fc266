"""An answer as blocks of reasoning, text and tool calls, one open at a time.

Responses and Messages both stream in this way, while a chat's deltas may interleave.
"""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto

import msgspec

from engines.messages import Delta, Finish, Logprob
from gateway.api.reply import Reply


class Kind(Enum):
    REASONING = auto()
    TEXT = auto()
    CALL = auto()


@dataclass(slots=True)
class Block:
    kind: Kind
    call_index: int | None = None
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def arguments(self) -> dict[str, object] | None:
        """A call's arguments, once they are a whole JSON object."""
        try:
            return msgspec.json.decode(self.text, type=dict[str, object])
        except (msgspec.DecodeError, RecursionError):
            return None


def blocks_of(delta: Delta) -> Iterator[Block]:
    if delta.reasoning:
        yield Block(Kind.REASONING, pieces=[delta.reasoning])
    if delta.text:
        yield Block(Kind.TEXT, pieces=[delta.text], logprobs=list(delta.logprobs))
    for call in delta.tool_calls:
        yield Block(Kind.CALL, call.index, call.id or "", call.name or "", [call.arguments])


class BlockReply(Reply):
    """A client runs a call as soon as its block closes, so an unfinished call stays open.

    Whatever an engine interleaves with it is held back, and follows at the end.
    """

    def __init__(self) -> None:
        self._closed: list[Block] = []
        self._open: Block | None = None
        self._held: dict[tuple[Kind, int | None], Block] = {}

    @abstractmethod
    def _start(self, block: Block) -> bytes: ...

    @abstractmethod
    def _extend(self, block: Block, more: Block) -> bytes: ...

    @abstractmethod
    def _stop(self, block: Block, finish: Finish | None) -> bytes:
        """`finish` is given with the answer's last block."""

    @abstractmethod
    def _conclude(self, finish: Finish) -> bytes: ...

    def delta(self, index: int, delta: Delta) -> bytes:
        return b"".join([self._take(more) for more in blocks_of(delta)])

    def finish(self, index: int, finish: Finish) -> bytes:
        held = b"".join([self._begin_block(block) for block in self._held.values()])
        return held + self._close(finish) + self._conclude(finish)

    def _take(self, more: Block) -> bytes:
        key, block = (more.kind, more.call_index), self._open
        if block and key == (block.kind, block.call_index):
            _append(block, more)
            return self._extend(block, more) if more.text else b""
        if key in self._held:
            _append(self._held[key], more)
        elif more.kind is Kind.CALL and not more.call_id:
            pass  # Its call closed as a whole object, so this can only be trailing space.
        elif self._held or (block and block.kind is Kind.CALL and block.arguments() is None):
            self._held[key] = more
        else:
            return self._begin_block(more)
        return b""

    def _begin_block(self, block: Block) -> bytes:
        events = self._close(None)
        self._open = block
        return events + self._start(block) + (self._extend(block, block) if block.text else b"")

    def _close(self, finish: Finish | None) -> bytes:
        if self._open is None:
            return b""
        events = self._stop(self._open, finish)
        self._closed.append(self._open)
        self._open = None
        return events


def _append(block: Block, more: Block) -> None:
    block.pieces += more.pieces
    block.logprobs += more.logprobs
