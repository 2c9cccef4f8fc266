"""The Responses routes: a request, and the chat that it amounts to."""

import time
from collections.abc import Awaitable
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeAlias

import msgspec
from msgspec import Meta, Raw, Struct, field

from gateway.api.chat.parts import TextPart
from gateway.api.chat.prompt import MAX_MESSAGES
from gateway.api.chat.request import ChatSettings, Effort, Mode
from gateway.api.conversation import MAX_SEARCH_ROUNDS, Conversation, send_count
from gateway.api.endpoint import ModelRequest, RawRequest
from gateway.api.reply import Responder, send_reply
from gateway.api.responses import stored
from gateway.api.responses.items import ItemReader
from gateway.api.responses.output import ReasoningUsed, Response
from gateway.api.responses.reply import ResponseReply
from gateway.api.responses.tools import (
    SEARCH,
    FlatTools,
    ResponseTool,
    ResponseToolChoice,
    repeated,
)
from gateway.api.sampling import Alternatives, Count, Fraction, Penalty, Temperature, present
from gateway.api.toolbox import MAX_OFFERED_TOOLS
from gateway.api.validation import invalid, parse
from gateway.runtime.runtime import Runtime

AsInChat: TypeAlias = Annotated[Any, Meta(description="Not OpenAI's here. As in a chat.")]
Items: TypeAlias = Annotated[
    list[Raw], Meta(max_length=MAX_MESSAGES, description="OpenAI's input items.")
]

_UNSUPPORTED = {
    "conversation": "There are no conversation objects. Use `previous_response_id`.",
    "prompt": "There are no stored prompts. Send the text in `instructions` and `input`.",
}
_EFFORTS_IN_SPECIFICATION = ("none", "low", "medium", "high", "xhigh")


class TextFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class TextConfig(Struct):
    format: TextFormat | None = None


class ReasoningConfig(Struct):
    effort: Effort | None = None
    summary: str | None = None


class SameInChat(ModelRequest, kw_only=True):
    stream: bool = False
    temperature: Temperature | None = None
    top_p: Fraction | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    parallel_tool_calls: bool = True
    user: str | None = None
    top_k: AsInChat = None
    min_p: AsInChat = None
    seed: AsInChat = None
    stop: AsInChat = None
    repetition_penalty: AsInChat = None
    chat_template_kwargs: AsInChat = None
    structured_outputs: AsInChat = None


class ResponsesRequest(SameInChat, kw_only=True):
    """`conversation` and `prompt` are refused. Other fields that are not listed are ignored."""

    refers_to_stored: ClassVar[bool] = True

    input: str | Items = field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Count | None = None
    tools: Annotated[list[ResponseTool], Meta(max_length=MAX_OFFERED_TOOLS)] = field(
        default_factory=list
    )
    tool_choice: Mode | ResponseToolChoice = "auto"
    max_tool_calls: Annotated[int, Meta(ge=1)] | None = None
    text: TextConfig = field(default_factory=TextConfig)
    reasoning: ReasoningConfig | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    include: list[str] = field(default_factory=list)
    top_logprobs: Alternatives = 0
    metadata: dict[str, str] = field(default_factory=dict)
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    background: Annotated[bool, Meta(description="Only false.")] = False


class InputTokenCount(Struct, tag_field="object", tag="response.input_tokens"):
    input_tokens: int


class _Read(NamedTuple):
    request: ResponsesRequest
    conversation: Conversation
    tools: FlatTools
    items: list[bytes]
    """The whole input, with the stored items that it referred to."""


def respond(runtime: Runtime, raw: RawRequest, responder: Responder) -> Awaitable[None]:
    """Answer a chat, in the Responses dialect."""
    request, conversation, tools, items = _read(runtime, raw)
    settings, translation = conversation.translate()
    response = _new_response(request, settings)
    response.store &= runtime.config.limits.max_stored_bytes > 0
    keep = partial(stored.keep, runtime, raw.key, items)
    reply = ResponseReply(conversation, tools, response, keep)

    async def answer() -> None:
        try:
            await send_reply(runtime, translation, reply, responder)
        finally:
            if translation.stream:
                await reply.abandon()

    return answer()


def count_input_tokens(runtime: Runtime, raw: RawRequest, responder: Responder) -> Awaitable[None]:
    """Measure a response's prompt, with the model's template applied."""
    _, translation = _read(runtime, raw).conversation.translate()
    return send_count(runtime, translation, InputTokenCount, responder)


def _read(runtime: Runtime, raw: RawRequest) -> _Read:
    for name in _UNSUPPORTED.keys() & raw.fields:
        raise invalid(name, _UNSUPPORTED[name])
    request = parse(ResponsesRequest, raw.fields)
    if request.background:
        raise invalid("background", "A response runs only while its client waits. Use `stream`.")
    conversation = Conversation(raw, fields=_chat_fields(raw, request))
    conversation.search_rounds = min(MAX_SEARCH_ROUNDS, request.max_tool_calls or MAX_SEARCH_ROUNDS)
    toolbox, choice = conversation.toolbox, request.tool_choice
    tools = FlatTools(toolbox)
    tools.add(request.tools, "tools")
    items = _read_history(runtime, conversation, tools, request)
    toolbox.choose(choice if isinstance(choice, str) else choice.in_chat())
    if toolbox.has_unloaded and tools.origin(SEARCH).tool.type != SEARCH:
        toolbox.skip("deferred")  # The model has no way to load them.
    return _Read(request, conversation, tools, items)


def _read_history(
    runtime: Runtime, conversation: Conversation, tools: FlatTools, request: ResponsesRequest
) -> list[bytes]:
    turns, reader, sent = conversation.turns, ItemReader(conversation, tools), request.input
    if isinstance(sent, str):
        sent = [Raw(msgspec.json.encode({"role": "user", "content": sent}))]
    items = stored.resolve(runtime, conversation.raw.key, request.previous_response_id, sent)
    if request.instructions:
        turns.say("system", [TextPart(request.instructions)])
        turns.end_message()
    for item, param in items:
        reader.add(item, param)
    if not (items and turns.messages()):
        raise invalid("input", "It has no message.")
    return [item for item, _ in items]


def _chat_fields(raw: RawRequest, request: ResponsesRequest) -> dict[str, Any]:
    same = {name: raw.fields[name] for name in SameInChat.__struct_fields__ if name in raw.fields}
    return same | present(
        max_tokens=request.max_output_tokens,
        # An engine can be held to one call, but not to a number of them.
        parallel_tool_calls=False if request.max_tool_calls else None,
        response_format=_response_format(request.text.format),
        reasoning_effort=request.reasoning.effort if request.reasoning else None,
        logprobs=request.top_logprobs > 0 or "message.output_text.logprobs" in request.include,
        top_logprobs=request.top_logprobs,
    )


def _response_format(wanted: TextFormat | None) -> object:
    if wanted is None or wanted.type != "json_schema":
        return wanted
    if wanted.schema is None:
        raise invalid("text.format.schema", "This field is required.")
    return {"type": "json_schema", "json_schema": wanted}


def _new_response(request: ResponsesRequest, settings: ChatSettings) -> Response:
    """It repeats the request's settings, with the defaults that were used."""
    return Response(
        id=stored.new_response_id(),
        created_at=int(time.time()),
        model=settings.model,
        previous_response_id=request.previous_response_id,
        store=request.store,
        instructions=request.instructions,
        tools=Raw(msgspec.json.encode(repeated(request.tools))),
        tool_choice=request.tool_choice,
        parallel_tool_calls=settings.parallel_tool_calls,
        max_tool_calls=request.max_tool_calls,
        text={"format": _format_used(request.text.format or TextFormat("text"))},
        reasoning=_reasoning_used(request.reasoning) if request.reasoning else None,
        truncation=request.truncation,
        max_output_tokens=settings.max_tokens,
        temperature=settings.temperature,
        top_p=settings.top_p,
        frequency_penalty=settings.frequency_penalty,
        presence_penalty=settings.presence_penalty,
        top_logprobs=settings.top_logprobs,
        metadata=request.metadata,
        safety_identifier=request.safety_identifier,
        prompt_cache_key=request.prompt_cache_key,
    )


def _format_used(wanted: TextFormat) -> dict[str, Any]:
    if wanted.type != "json_schema":
        return {"type": wanted.type}
    defaults = {"name": wanted.name or "response", "strict": wanted.strict is not False}
    return msgspec.structs.asdict(wanted) | defaults


def _reasoning_used(asked: ReasoningConfig) -> ReasoningUsed:
    """Open Responses has no word for some of the efforts that OpenAI has."""
    effort = asked.effort if asked.effort in _EFFORTS_IN_SPECIFICATION else None
    return ReasoningUsed(effort, "detailed" if asked.summary else None)
