"""An Anthropic message, whole or as events."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from msgspec import Struct

from engines.messages import Delta, Finish, Usage
from gateway.api.blocks import Block, BlockReply, Kind, blocks_of
from gateway.api.errors import in_anthropic_shape
from gateway.api.headers import new_id
from gateway.api.messages.content import Text, Thinking, ToolUse
from gateway.api.reply import event
from gateway.errors import GatewayError

StopReason: TypeAlias = Literal["end_turn", "max_tokens", "stop_sequence", "tool_use", "refusal"]
Output: TypeAlias = Text | Thinking | ToolUse

_REASONS: dict[str, StopReason] = {
    "length": "max_tokens",
    "tool_calls": "tool_use",
    "content_filter": "refusal",
}
_DELTAS = {
    Kind.TEXT: ("text_delta", "text"),
    Kind.REASONING: ("thinking_delta", "thinking"),
    Kind.CALL: ("input_json_delta", "partial_json"),
}


class MessageUsage(Struct):
    """The prompt's length is the sum of the three input figures."""

    input_tokens: int = 0
    cache_read_input_tokens: int = 0
    cache_creation_input_tokens: int = 0
    output_tokens: int = 0


class AnthropicMessage(Struct, tag="message"):
    id: str
    model: str
    content: list[Output]
    usage: MessageUsage
    stop_reason: StopReason | None = None
    stop_sequence: str | None = None
    role: Literal["assistant"] = "assistant"


class MessageEvent(Struct, omit_defaults=True):
    """Which fields are present depends on `type`, as in Anthropic's API."""

    type: str
    index: int | None = None
    delta: dict[str, str | None] | None = None
    message: AnthropicMessage | None = None
    content_block: Output | None = None
    usage: MessageUsage | None = None


class MessageReply(BlockReply):
    def __init__(self, model: str) -> None:
        super().__init__()
        self._head = (new_id("msg_"), model)

    def whole(self, answers: Sequence[tuple[Delta, Finish]]) -> AnthropicMessage:
        [(answer, finish)] = answers
        content = [_output(block) for block in blocks_of(answer)]
        return AnthropicMessage(*self._head, content, _usage(finish), *_ending(finish))

    def begin(self) -> bytes:
        """Engines count the prompt only at the end, so all usage comes with `message_delta`."""
        message = AnthropicMessage(*self._head, [], MessageUsage())
        return _frame(MessageEvent("message_start", message=message))

    def fail(self, error: GatewayError) -> bytes:
        return event("error", in_anthropic_shape(error))

    def _start(self, block: Block) -> bytes:
        empty = _output(Block(block.kind, call_id=block.call_id, name=block.name))
        return _frame(MessageEvent("content_block_start", len(self._closed), content_block=empty))

    def _extend(self, block: Block, more: Block) -> bytes:
        kind, field = _DELTAS[block.kind]
        delta: dict[str, str | None] = {"type": kind, field: more.text}
        return _frame(MessageEvent("content_block_delta", len(self._closed), delta))

    def _stop(self, block: Block, finish: Finish | None) -> bytes:
        return _frame(MessageEvent("content_block_stop", len(self._closed)))

    def _conclude(self, finish: Finish) -> bytes:
        reason, sequence = _ending(finish)
        delta = {"stop_reason": reason, "stop_sequence": sequence}
        ending = _frame(MessageEvent("message_delta", delta=delta, usage=_usage(finish)))
        return ending + _frame(MessageEvent("message_stop"))


def _frame(payload: MessageEvent) -> bytes:
    return event(payload.type, payload)


def _output(block: Block) -> Output:
    if block.kind is Kind.CALL:
        return ToolUse(block.call_id, block.name, block.arguments() or {})
    return Text(block.text) if block.kind is Kind.TEXT else Thinking(block.text)


def _ending(finish: Finish) -> tuple[StopReason, str | None]:
    if finish.reason == "stop" and finish.stop:
        return "stop_sequence", finish.stop
    return _REASONS.get(finish.reason, "end_turn"), None


def _usage(finish: Finish) -> MessageUsage:
    usage = finish.usage or Usage(0)
    fresh = usage.prompt_tokens - usage.cached_tokens
    return MessageUsage(fresh, usage.cached_tokens, output_tokens=usage.completion_tokens)
