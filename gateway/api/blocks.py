"""An answer as blocks of reasoning, text and tool calls, one open at a time.

Responses and Messages both stream in this way, while a chat's deltas may interleave.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from operator import add

import msgspec
from msgspec.structs import astuple, replace

from engines.messages import Delta, Finish, Logprob, Usage
from gateway.api.chat.parts import TextPart
from gateway.api.conversation import Conversation
from gateway.api.reply import Reply


class Kind(Enum):
    REASONING = auto()
    TEXT = auto()
    CALL = auto()
    FOUND = auto()
    """The result of a hosted search for tools. Its pieces are their names."""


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


def _blocks_of(delta: Delta) -> Iterator[Block]:
    if delta.reasoning:
        yield Block(Kind.REASONING, pieces=[delta.reasoning])
    if delta.text:
        yield Block(Kind.TEXT, pieces=[delta.text], logprobs=list(delta.logprobs))
    for call in delta.tool_calls:
        yield Block(Kind.CALL, call.index, call.id or "", call.name or "", [call.arguments])


class BlockReply(Reply):
    """A client runs a call as soon as its block closes, so an unfinished call stays open.

    Whatever an engine interleaves with it is held back, and follows at the end.

    A call to the hosted search is answered here. If the model called nothing else, the answer
    then goes on in another round, with the tools that were found. Such a call too stays open until
    the end, which a large request writes off the event loop.
    """

    def __init__(self, conversation: Conversation) -> None:
        self._conversation = conversation
        self._round_start = 0
        self._usage = Usage(0)
        """Of all rounds so far."""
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

    @abstractmethod
    def _so_far(self) -> msgspec.Struct:
        """The reply without streaming, which is whole once it has concluded."""

    def whole(self, answers: Sequence[tuple[Delta, Finish]]) -> msgspec.Struct:
        [(answer, finish)] = answers
        self.delta(0, answer)
        self.finish(0, finish)
        return self._so_far()

    def delta(self, index: int, delta: Delta) -> bytes:
        return b"".join([self._take(more) for more in _blocks_of(delta)])

    def finish(self, index: int, finish: Finish) -> bytes:
        held = b"".join([self._begin_block(block) for block in self._held.values()])
        events = held + self._close(finish)
        self._held = {}
        return events + self._end_round(finish)

    def _end_round(self, finish: Finish) -> bytes:
        usage, self.next_round = finish.usage or Usage(0), None
        self._usage = Usage(*map(add, astuple(self._usage), astuple(usage)))
        blocks, self._round_start = self._closed[self._round_start :], len(self._closed)
        calls = [block for block in blocks if block.kind is Kind.CALL]
        reason = finish.reason
        if reason == "tool_calls" and calls and all(map(self._is_hosted, calls)):
            reason = "stop"
            if self._conversation.search_rounds:
                self._add_to_conversation(blocks)
                self.next_round = self._conversation.after_search(usage.completion_tokens)
                if self.next_round:
                    return b""
                reason = "length"
        return self._conclude(replace(finish, reason=reason))

    def _is_hosted(self, call: Block) -> bool:
        return call.name == self._conversation.toolbox.hosted_search

    def _add_to_conversation(self, blocks: list[Block]) -> None:
        conversation, turns = self._conversation, self._conversation.turns
        turns.end_message()
        for block in blocks:
            match block.kind:
                case Kind.REASONING:
                    turns.think(block.text)
                case Kind.TEXT:
                    turns.say("assistant", [TextPart(block.text)])
                case Kind.CALL:
                    turns.call(block.call_id, block.name, block.text)
                case Kind.FOUND:
                    turns.result(block.call_id, [conversation.load_tools(block.pieces)])

    def _take(self, more: Block) -> bytes:
        key, block = (more.kind, more.call_index), self._open
        if block and key == (block.kind, block.call_index):
            _append(block, more)
            return self._extend(block, more) if more.text else b""
        if key in self._held:
            _append(self._held[key], more)
        elif more.kind is Kind.CALL and not more.call_id:
            pass  # Its call closed as a whole object, so this can only be trailing space.
        elif self._held or (block and self._stays_open(block)):
            self._held[key] = more
        else:
            return self._begin_block(more)
        return b""

    def _stays_open(self, block: Block) -> bool:
        return block.kind is Kind.CALL and (self._is_hosted(block) or block.arguments() is None)

    def _begin_block(self, block: Block) -> bytes:
        events = self._close(None)
        self._open = block
        return events + self._start(block) + (self._extend(block, block) if block.text else b"")

    def _close(self, finish: Finish | None) -> bytes:
        block, self._open = self._open, None
        if block is None:
            return b""
        events = self._stop(block, finish)
        self._closed.append(block)
        if block.kind is Kind.CALL and self._is_hosted(block):
            query = " ".join(map(str, (block.arguments() or {}).values()))
            found = Block(Kind.FOUND, call_id=block.call_id)
            found.pieces = self._conversation.toolbox.search(query)
            events += self._start(found) + self._stop(found, None)
            self._closed.append(found)
        return events


def _append(block: Block, more: Block) -> None:
    block.pieces += more.pieces
    block.logprobs += more.logprobs
