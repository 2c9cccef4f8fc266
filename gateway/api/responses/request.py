"""The Responses route: a request, and the chat that it amounts to."""

import time
from collections.abc import Awaitable
from typing import Annotated, Any, Literal

from msgspec import Meta, Raw, Struct, field

from gateway.api.chat.prompt import MAX_MESSAGES, ChatPrompt, TextPart
from gateway.api.chat.request import MAX_TOOLS, ChatSettings, Effort, Mode, translate_chat
from gateway.api.chat.turns import Turns
from gateway.api.endpoint import ModelRequest, RawRequest
from gateway.api.headers import new_id
from gateway.api.reply import Responder, Translation, send_reply
from gateway.api.responses.items import STATELESS, InputItem, add_item
from gateway.api.responses.output import Response
from gateway.api.responses.reply import ResponseReply
from gateway.api.responses.tools import ResponseTool, ResponseToolChoice, Toolbox, chat_choice
from gateway.api.sampling import Alternatives, Count, Fraction, Temperature, present
from gateway.api.validation import invalid, parse
from gateway.runtime.runtime import Runtime

_STATEFUL = ("previous_response_id", "conversation", "prompt")
_SAME_IN_CHAT = (
    "stream",
    "temperature",
    "top_p",
    "parallel_tool_calls",
    # The rest are not OpenAI's on this route, but the engines' own Responses routes take them.
    "top_k",
    "min_p",
    "seed",
    "stop",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
    "chat_template_kwargs",
)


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


class ResponsesRequest(ModelRequest, kw_only=True):
    """Nothing is stored, so `previous_response_id`, `conversation` and `prompt` are refused."""

    input: str | Annotated[list[InputItem], Meta(min_length=1, max_length=MAX_MESSAGES)]
    instructions: str | None = None
    stream: bool = False
    max_output_tokens: Count | None = None
    temperature: Temperature | None = None
    top_p: Fraction | None = None
    tools: Annotated[list[ResponseTool], Meta(max_length=MAX_TOOLS)] = field(default_factory=list)
    tool_choice: Mode | ResponseToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig | None = None
    reasoning: ReasoningConfig | None = None
    include: list[str] = field(default_factory=list)
    top_logprobs: Alternatives = 0
    metadata: dict[str, str] = field(default_factory=dict)
    background: Annotated[bool, Meta(description="Only false.")] = False


def translate_response(
    raw: RawRequest, request: ResponsesRequest
) -> tuple[ChatSettings, Translation, Toolbox]:
    if request.background:
        raise invalid("background", "Nothing is stored to be fetched later. Use `stream`.")
    turns, toolbox = Turns(), Toolbox()
    toolbox.add(request.tools, "tools")
    if request.instructions:
        turns.say("system", [TextPart(request.instructions)])
    if isinstance(request.input, str):
        turns.say("user", [TextPart(request.input)])
    else:
        for index, item in enumerate(request.input):
            add_item(turns, toolbox, item, f"input[{index}]", raw.may_fetch)
    if not (messages := turns.messages()):
        raise invalid("input", "It has no message.")

    fields = {name: raw.fields[name] for name in _SAME_IN_CHAT if name in raw.fields} | present(
        n=1,
        max_tokens=request.max_output_tokens,
        tools=toolbox.tools,
        tool_choice=chat_choice(request.tool_choice),
        response_format=_response_format(request.text.format if request.text else None),
        reasoning_effort=request.reasoning.effort if request.reasoning else None,
        logprobs=request.top_logprobs > 0 or "message.output_text.logprobs" in request.include,
        top_logprobs=request.top_logprobs,
    )
    return *translate_chat(raw, ChatPrompt.of(messages), fields), toolbox


def _response_format(wanted: TextFormat | None) -> object:
    if wanted is None or wanted.type != "json_schema":
        return wanted
    if wanted.schema is None:
        raise invalid("text.format.schema", "This field is required.")
    return {"type": "json_schema", "json_schema": wanted}


def respond(runtime: Runtime, raw: RawRequest, responder: Responder) -> Awaitable[None]:
    """Answer a chat, in the Responses dialect."""
    for name in _STATEFUL:
        if name in raw.fields:
            raise invalid(name, STATELESS)
    request = parse(ResponsesRequest, raw.fields)
    settings, translation, toolbox = translate_response(raw, request)
    response = Response(
        id=new_id("resp_"),
        created_at=int(time.time()),
        model=raw.name,
        instructions=request.instructions,
        max_output_tokens=settings.max_tokens,
        temperature=settings.temperature,
        top_p=settings.top_p,
        tools=raw.fields.get("tools", Raw(b"[]")),
        tool_choice=raw.fields.get("tool_choice", Raw(b'"auto"')),
        parallel_tool_calls=settings.parallel_tool_calls,
        text=raw.fields.get("text", Raw(b'{"format":{"type":"text"}}')),
        metadata=request.metadata,
    )
    return send_reply(runtime, translation, ResponseReply(response, toolbox), responder)
