"""Builds chat messages from the looser sequences that clients send."""

from dataclasses import dataclass, field
from typing import Literal

from msgspec import UNSET

from gateway.api.chat.parts import FunctionCall, Message, Part, Role, ToolCall


@dataclass
class _Turn:
    role: Role
    parts: list[Part] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    call_id: str = ""
    ended: bool = False


class Turns:
    """Each of the client's messages stays a message. The relay joins them if a template needs it.

    An assistant's reasoning, text and calls are one message, however many items they came in.
    """

    def __init__(self) -> None:
        self._turns: list[_Turn] = []

    def say(self, role: Literal["system", "user", "assistant"], parts: list[Part]) -> None:
        if parts:
            self._open(role).parts += parts

    def think(self, text: str) -> None:
        if text:
            self._open("assistant").thoughts.append(text)

    def call(self, id: str, name: str, arguments: str) -> None:
        if not self._turns or self._turns[-1].role != "assistant":
            self._turns.append(_Turn("assistant"))
        self._turns[-1].calls.append(ToolCall(id, FunctionCall(name, arguments)))

    def result(self, call_id: str, parts: list[Part]) -> None:
        """It goes before any text of the same message, since results follow their calls."""
        last = self._turns[-1] if self._turns else None
        interrupted = last is not None and last.role == "user" and not last.ended
        self._turns.insert(len(self._turns) - interrupted, _Turn("tool", parts, call_id=call_id))

    def end_message(self) -> None:
        if self._turns and self._turns[-1].parts:
            self._turns[-1].ended = True

    def messages(self) -> list[Message]:
        return [_message(turn) for turn in self._turns]

    def _open(self, role: Role) -> _Turn:
        last = self._turns[-1] if self._turns else None
        # Nothing may come between calls and their results.
        if last is None or last.role != role or (last.ended and not last.calls):
            self._turns.append(_Turn(role))
        return self._turns[-1]


def _message(turn: _Turn) -> Message:
    reasoning = "\n".join(turn.thoughts) or UNSET
    return Message(
        turn.role,
        turn.parts,
        tool_calls=turn.calls or UNSET,
        tool_call_id=turn.call_id or UNSET,
        reasoning_content=reasoning,
        reasoning=reasoning,
    )
