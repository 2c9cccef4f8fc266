"""Tool calls with stable indexes and ids, from servers that omit, repeat or reuse theirs."""

from dataclasses import dataclass

import msgspec

from engines.http import wire
from engines.messages import ToolCallDelta, new_call_id


@dataclass
class _Call:
    their_index: int | None
    their_id: str | None
    index: int | None = None
    """Given once its name is known, since a first piece must carry the name."""
    held: str = ""
    has_arguments: bool = False


class ToolCalls:
    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._ids: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._ids)

    def take(self, pieces: list[wire.ToolCall]) -> tuple[ToolCallDelta, ...]:
        return tuple(delta for piece in pieces if (delta := self._take(piece)))

    def close(self) -> tuple[ToolCallDelta, ...]:
        """Clients parse arguments as JSON, so a call that had none gets an empty object."""
        return tuple(
            ToolCallDelta(call.index, arguments="{}")
            for call in self._calls
            if call.index is not None and not call.has_arguments
        )

    def _take(self, piece: wire.ToolCall) -> ToolCallDelta | None:
        function = piece.function or wire.Function()
        arguments = function.arguments or ""
        if not isinstance(arguments, str):
            arguments = msgspec.json.encode(arguments).decode()
        call = self._continued_by(piece, function)
        if call is None:
            self._calls.append(call := _Call(piece.index, piece.id))
        call.has_arguments |= bool(arguments)
        if call.index is not None:
            return ToolCallDelta(call.index, arguments=arguments) if arguments else None
        call.held += arguments
        if not function.name:
            return None
        call.index, call_id = len(self._ids), call.their_id or piece.id
        if not call_id or call_id in self._ids:
            call_id = new_call_id()
        self._ids.add(call_id)
        return ToolCallDelta(call.index, call_id, function.name, call.held)

    def _continued_by(self, piece: wire.ToolCall, function: wire.Function) -> _Call | None:
        for call in reversed(self._calls):
            if piece.index is not None and piece.index != call.their_index:
                continue
            if piece.id and piece.id == call.their_id:
                return call
            if piece.id and piece.index is None:
                continue
            # A name starts another call, unless a server just repeats it beside the same index.
            renamed = function.name and call.index is not None
            return None if renamed and (piece.id or piece.index is None) else call
        return None
