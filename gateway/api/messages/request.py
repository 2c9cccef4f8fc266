"""The Messages routes: a request, and the chat that it amounts to."""

from collections.abc import Awaitable
from typing import Annotated, Any, Literal, TypeAlias

from msgspec import Meta, Struct, field

from gateway.api.chat import request as chat
from gateway.api.chat.prompt import MAX_MESSAGES, ChatPrompt
from gateway.api.chat.request import MAX_TOOLS, translate_chat
from gateway.api.chat.turns import Turns
from gateway.api.endpoint import ModelRequest, RawRequest
from gateway.api.headers import ESTIMATED, of_route
from gateway.api.messages.content import Content, Text, add_content
from gateway.api.messages.reply import MessageReply
from gateway.api.reply import Responder, Translation, send_reply
from gateway.api.sampling import Count, Fraction, Stops, TopK, present
from gateway.api.validation import invalid, parse
from gateway.runtime.runtime import Runtime

# Claude Code opens its system prompt with this line, which holds a checksum of the request. Left
# in, it would make an engine read the whole prompt anew at every turn.
_BILLING_LINE = "x-anthropic-billing-header:"

_MODES: dict[str, chat.Mode] = {"auto": "auto", "any": "required", "none": "none"}

System: TypeAlias = str | list[Text]


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Content]


class AnthropicTool(Struct):
    type: Annotated[str, Meta(description="Any type but `custom` is skipped.")] | None = None
    name: str = ""
    description: str | None = None
    input_schema: chat.Schema | None = None
    strict: bool | None = None


class AnthropicToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Struct):
    type: Annotated[str, Meta(description="Any type but `disabled` turns reasoning on.")]


class OutputFormat(Struct, tag="json_schema"):
    schema: dict[str, Any]


class OutputConfig(Struct):
    format: OutputFormat | None = None


class CountRequest(ModelRequest, kw_only=True):
    messages: Annotated[list[Turn], Meta(min_length=1, max_length=MAX_MESSAGES)]
    system: System = ""
    tools: Annotated[list[AnthropicTool], Meta(max_length=MAX_TOOLS)] = field(default_factory=list)
    tool_choice: AnthropicToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None


class MessagesRequest(CountRequest, kw_only=True):
    """Fields that are not listed here are ignored."""

    max_tokens: Count
    stream: bool = False
    temperature: Fraction | None = None
    top_p: Fraction | None = None
    top_k: TopK | None = None
    stop_sequences: Stops | None = None


def translate_message(raw: RawRequest, request: CountRequest) -> Translation:
    fields = _tools(request)
    if request.output_config and (wanted := request.output_config.format):
        fields["response_format"] = {"type": "json_schema", "json_schema": wanted}
    if isinstance(request, MessagesRequest):
        fields |= present(
            max_tokens=request.max_tokens,
            stream=request.stream,
            temperature=request.temperature,
            top_p=request.top_p,
            top_k=request.top_k,
            stop=request.stop_sequences,
        )
    thinking = request.thinking.type != "disabled" if request.thinking else None
    return translate_chat(raw, _prompt(raw, request), fields | {"n": 1}, thinking=thinking)[1]


def _prompt(raw: RawRequest, request: CountRequest) -> ChatPrompt:
    turns = Turns()
    system = [Text(request.system)] if isinstance(request.system, str) else request.system
    stable: list[Content] = [Text(_without_billing_line(block.text)) for block in system]
    add_content(turns, "system", stable, "system", raw.may_fetch)
    for index, turn in enumerate(request.messages):
        add_content(turns, turn.role, turn.content, f"messages[{index}].content", raw.may_fetch)
    messages = turns.messages()
    if all(message.role == "system" for message in messages):
        raise invalid("messages", "They are all empty.")
    # In this dialect a last assistant message is the start of the answer. One that is last only
    # because an empty turn after it was dropped is finished.
    sent, kept = request.messages[-1], messages[-1]
    prefilled = sent.role == kept.role == "assistant" and not kept.tool_calls
    return ChatPrompt.of(messages, continued=prefilled)


def _without_billing_line(text: str) -> str:
    return text.partition("\n")[2] if text.startswith(_BILLING_LINE) else text


def _tools(request: CountRequest) -> dict[str, Any]:
    tools = []
    for index, tool in enumerate(request.tools):
        if tool.type not in (None, "custom"):
            tools.append(chat.Tool(tool.type or ""))
        elif not tool.name:
            raise invalid(f"tools[{index}].name", "This field is required.")
        else:
            function = chat.Function(tool.name, tool.description, tool.input_schema, tool.strict)
            tools.append(chat.Tool("function", function))
    fields: dict[str, Any] = {"tools": tools}
    if choice := request.tool_choice:
        if choice.type == "tool" and not choice.name:
            raise invalid("tool_choice.name", "This field is required.")
        named = chat.NamedChoice(chat.Function(choice.name))
        fields["tool_choice"] = _MODES.get(choice.type, named)
        fields["parallel_tool_calls"] = not choice.disable_parallel_tool_use
    return fields


class TokenCount(Struct):
    input_tokens: int


def create_message(runtime: Runtime, raw: RawRequest, responder: Responder) -> Awaitable[None]:
    """Answer a chat, in Anthropic's dialect."""
    translation = translate_message(raw, parse(MessagesRequest, raw.fields))
    return send_reply(runtime, translation, MessageReply(raw.name), responder)


def count_tokens(runtime: Runtime, raw: RawRequest, responder: Responder) -> Awaitable[None]:
    """Measure a prompt, with the model's template applied."""
    [(job, generation)] = translate_message(raw, parse(CountRequest, raw.fields)).answers

    async def answer() -> None:
        route, count = await runtime.count_tokens(job, generation)
        headers = of_route(route)
        if count is None:
            headers.append((ESTIMATED, b"true"))
        await responder.json(TokenCount(job.prompt_tokens if count is None else count), headers)

    return answer()
