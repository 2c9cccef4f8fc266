"""An Anthropic message, whole or as events."""

from typing import Literal, TypeAlias

from msgspec import Struct

from engines.messages import Delta, Finish, Usage
from gateway.api.blocks import Block, BlockReply, Kind
from gateway.api.conversation import Conversation
from gateway.api.errors import in_anthropic_shape
from gateway.api.headers import new_id
from gateway.api.messages.content import (
    FoundTools,
    ServerToolUse,
    Text,
    Thinking,
    ToolReference,
    ToolSearchResult,
    ToolUse,
)
from gateway.api.reply import event
from gateway.errors import GatewayError

StopReason: TypeAlias = Literal["end_turn", "max_tokens", "stop_sequence", "tool_use", "refusal"]
Output: TypeAlias = Text | Thinking | ToolUse | ServerToolUse | ToolSearchResult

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


class ThinkingDetails(Struct):
    thinking_tokens: int


class MessageUsage(Struct):
    """The prompt's length is the sum of the three input figures."""

    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int
    output_tokens_details: ThinkingDetails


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
    def __init__(self, conversation: Conversation, estimated_prompt_tokens: int) -> None:
        super().__init__(conversation)
        usage = _usage(Usage(estimated_prompt_tokens))
        self._message = AnthropicMessage(new_id("msg_"), conversation.raw.name, [], usage)
        self._started = False

    def begin(self) -> bytes:
        """`message_start` waits for the engine's first event, which brings the prompt's length."""
        return b""

    def delta(self, index: int, delta: Delta) -> bytes:
        start = b"" if self._started else self._message_start(delta.usage)
        return start + super().delta(index, delta)

    def finish(self, index: int, finish: Finish) -> bytes:
        start = b"" if self._started else self._message_start(finish.usage)
        return start + super().finish(index, finish)

    def fail(self, error: GatewayError) -> bytes:
        return event("error", in_anthropic_shape(error))

    def _message_start(self, counted: Usage | None) -> bytes:
        self._started = True
        if counted and counted.prompt_tokens:
            self._message.usage = _usage(Usage(counted.prompt_tokens, 0, counted.cached_tokens))
        return _frame(MessageEvent("message_start", message=self._message))

    def _start(self, block: Block) -> bytes:
        empty = Block(block.kind, call_id=block.call_id, name=block.name)
        output = self._output(block if block.kind is Kind.FOUND else empty)
        return _frame(MessageEvent("content_block_start", len(self._closed), content_block=output))

    def _extend(self, block: Block, more: Block) -> bytes:
        return self._block_delta(*_DELTAS[block.kind], more.text)

    def _stop(self, block: Block, finish: Finish | None) -> bytes:
        self._message.content.append(self._output(block))
        stop = _frame(MessageEvent("content_block_stop", len(self._closed)))
        if block.kind is Kind.REASONING:  # The AI SDK sends back only thinking that was signed.
            return self._block_delta("signature_delta", "signature", "") + stop
        return stop

    def _conclude(self, finish: Finish) -> bytes:
        message = self._message
        message.usage = _usage(self._usage)
        message.stop_reason = _REASONS.get(finish.reason, "end_turn")
        if finish.reason == "stop" and finish.stop:
            message.stop_reason, message.stop_sequence = "stop_sequence", finish.stop
        delta = {"stop_reason": message.stop_reason, "stop_sequence": message.stop_sequence}
        ending = _frame(MessageEvent("message_delta", delta=delta, usage=message.usage))
        return ending + _frame(MessageEvent("message_stop"))

    def _so_far(self) -> AnthropicMessage:
        return self._message

    def _block_delta(self, kind: str, field: str, text: str) -> bytes:
        delta: dict[str, str | None] = {"type": kind, field: text}
        return _frame(MessageEvent("content_block_delta", len(self._closed), delta))

    def _output(self, block: Block) -> Output:
        match block.kind:
            case Kind.TEXT:
                return Text(block.text)
            case Kind.REASONING:
                return Thinking(block.text)
            case Kind.CALL:
                use = ServerToolUse if self._is_hosted(block) else ToolUse
                return use(block.call_id, block.name, block.arguments() or {})
            case Kind.FOUND:
                found = FoundTools([ToolReference(name) for name in block.pieces])
                return ToolSearchResult(block.call_id, found)


def _frame(payload: MessageEvent) -> bytes:
    return event(payload.type, payload)


def _usage(usage: Usage) -> MessageUsage:
    """Engines cache every prompt unasked, so no tokens are counted as written to a cache."""
    return MessageUsage(
        input_tokens=usage.prompt_tokens - usage.cached_tokens,
        cache_read_input_tokens=usage.cached_tokens,
        cache_creation_input_tokens=0,
        output_tokens=usage.completion_tokens,
        output_tokens_details=ThinkingDetails(usage.reasoning_tokens),
    )
