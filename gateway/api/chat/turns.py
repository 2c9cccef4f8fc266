"""Builds chat messages from the looser sequences of the other dialects."""

from dataclasses import dataclass, field
from typing import Literal

from msgspec import UNSET

from gateway.api.chat.prompt import FunctionCall, Message, Part, TextPart, ToolCall, simplest


@dataclass
class _Turn:
    role: Literal["system", "user", "assistant", "tool"]
    parts: list[Part] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    call_id: str = ""


class Turns:
    """Many templates take one system message, first, and then only roles that alternate.

    So neighbours of one role are merged, and a later system message is given to the user. Moving
    it to the top would change the start of the prompt, and so void the engine's cache.
    """

    def __init__(self) -> None:
        self._turns: list[_Turn] = []

    def say(self, role: Literal["system", "user", "assistant"], parts: list[Part]) -> None:
        if role == "system" and self._turns and self._turns[-1].role != "system":
            role = "user"
        if parts:
            self._current(role).parts += parts

    def think(self, text: str) -> None:
        if text:
            self._current("assistant").thoughts.append(text)

    def call(self, id: str, name: str, arguments: str) -> None:
        self._current("assistant").calls.append(ToolCall(id, FunctionCall(name, arguments or "{}")))

    def result(self, call_id: str, parts: list[Part]) -> None:
        """Results directly follow their calls, and hold text only. The user shows their images."""
        turn = _Turn("tool", [p for p in parts if isinstance(p, TextPart)], call_id=call_id)
        last_roles = [each.role for each in self._turns[-2:]]
        interrupted = last_roles in (["assistant", "user"], ["tool", "user"])
        self._turns.insert(len(self._turns) - interrupted, turn)
        self.say("user", [part for part in parts if not isinstance(part, TextPart)])

    def messages(self) -> list[Message]:
        return [_message(turn) for turn in self._turns]

    def _current(self, role: Literal["system", "user", "assistant"]) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role))
        return self._turns[-1]


def _message(turn: _Turn) -> Message:
    reasoning = "\n".join(turn.thoughts) or UNSET
    return Message(
        turn.role,
        simplest(turn.parts),
        tool_calls=turn.calls or UNSET,
        tool_call_id=turn.call_id or UNSET,
        reasoning_content=reasoning,
        reasoning=reasoning,
    )
