"""The Messages routes: a request, and the chat that it amounts to."""

from collections.abc import Awaitable
from typing import Annotated, Any

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from gateway.api.chat.parts import TextPart
from gateway.api.chat.prompt import MAX_MESSAGES
from gateway.api.conversation import Conversation, send_count
from gateway.api.endpoint import ModelRequest, RawRequest
from gateway.api.messages.content import Content, ContentReader, Speaker, Text
from gateway.api.messages.reply import MessageReply
from gateway.api.messages.tools import AnthropicTool, AnthropicToolChoice, offer_tool
from gateway.api.reply import Responder, send_reply
from gateway.api.sampling import Count, Fraction, Stops, TopK, present
from gateway.api.toolbox import MAX_OFFERED_TOOLS
from gateway.api.validation import invalid, parse
from gateway.runtime.runtime import Runtime

# Claude Code opens its system prompt with this line, which holds a checksum of the request. Left
# in, it would make an engine read the whole prompt anew at every turn.
_BILLING_LINE = "x-anthropic-billing-header:"


class Turn(Struct):
    role: Speaker
    content: Content


class ThinkingConfig(Struct):
    type: Annotated[str, Meta(description="Any type but `disabled` turns reasoning on.")]


class OutputFormat(Struct, tag="json_schema"):
    schema: dict[str, Any]
    strict: Annotated[bool, Meta(description="Not Anthropic's. As in a chat.")] = True


class OutputConfig(Struct):
    format: OutputFormat | None = None


class CountRequest(ModelRequest, kw_only=True):
    messages: Annotated[list[Turn], Meta(min_length=1, max_length=MAX_MESSAGES)]
    system: str | list[Text] = ""
    tools: Annotated[list[AnthropicTool], Meta(max_length=MAX_OFFERED_TOOLS)] = field(
        default_factory=list
    )
    tool_choice: AnthropicToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: (
        Annotated[OutputFormat, Meta(description="The older name of `output_config.format`.")]
        | None
    ) = None


class MessagesRequest(CountRequest, kw_only=True):
    """Fields that are not listed here are ignored."""

    max_tokens: Count
    stream: bool = False
    temperature: Fraction | None = None
    top_p: Fraction | None = None
    top_k: TopK | None = None
    stop_sequences: Stops | None = None


class TokenCount(Struct):
    input_tokens: int


def create_message(runtime: Runtime, raw: RawRequest, responder: Responder) -> Awaitable[None]:
    """Answer a chat, in Anthropic's dialect."""
    request = parse(MessagesRequest, raw.fields)
    conversation = _read(raw, request)
    conversation.fields |= present(
        max_tokens=request.max_tokens,
        stream=request.stream,
        temperature=request.temperature,
        top_p=request.top_p,
        top_k=request.top_k,
        stop=request.stop_sequences,
    )
    _, translation = conversation.translate()
    [(job, generation)] = translation.answers
    answers = [(job, replace(generation, early_usage=request.stream))]
    reply = MessageReply(conversation, job.prompt_tokens)
    return send_reply(runtime, replace(translation, answers=answers), reply, responder)


def count_tokens(runtime: Runtime, raw: RawRequest, responder: Responder) -> Awaitable[None]:
    """Measure a prompt, with the model's template applied."""
    _, translation = _read(raw, parse(CountRequest, raw.fields)).translate()
    return send_count(runtime, translation, TokenCount, responder)


def _read(raw: RawRequest, request: CountRequest) -> Conversation:
    conversation = Conversation(raw)
    for index, tool in enumerate(request.tools):
        offer_tool(conversation.toolbox, tool, f"tools[{index}]")
    _read_history(conversation, request)
    if choice := request.tool_choice:
        conversation.toolbox.choose(choice.in_chat())
        conversation.fields["parallel_tool_calls"] = not choice.disable_parallel_tool_use
    if wanted := (request.output_config and request.output_config.format) or request.output_format:
        schema = {"schema": wanted.schema, "strict": wanted.strict}
        conversation.fields["response_format"] = {"type": "json_schema", "json_schema": schema}
    if request.thinking:
        conversation.thinking = request.thinking.type != "disabled"
    return conversation


def _read_history(conversation: Conversation, request: CountRequest) -> None:
    turns, reader = conversation.turns, ContentReader(conversation)
    for block in [Text(request.system)] if isinstance(request.system, str) else request.system:
        if text := _without_billing_line(block.text):
            turns.say("system", [TextPart(text)])
    turns.end_message()
    for index, turn in enumerate(request.messages):
        reader.add(turn.role, turn.content, f"messages[{index}].content")
    messages = turns.messages()
    if all(message.role == "system" for message in messages):
        raise invalid("messages", "They are all empty.")
    # In this dialect a last assistant message is the start of the answer. One that is last only
    # because an empty turn after it was dropped is finished.
    sent, kept = request.messages[-1], messages[-1]
    conversation.continued = sent.role == kept.role == "assistant" and not kept.tool_calls


def _without_billing_line(text: str) -> str:
    return text.partition("\n")[2] if text.startswith(_BILLING_LINE) else text
