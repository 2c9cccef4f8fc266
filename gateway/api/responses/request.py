"""A Responses request, and the chat that it amounts to."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from gateway.api.call import Call, ModelRequest
from gateway.api.chat.history import MAX_MESSAGES, History
from gateway.api.chat.parts import TextPart
from gateway.api.chat.request import MAX_TOOLS, ChatSettings, Effort, order_chat
from gateway.api.chat.tools import Mode
from gateway.api.chat.turns import Turns
from gateway.api.relay import Order
from gateway.api.responses.items import STATELESS, InputItem, add_item
from gateway.api.responses.tools import ResponseTool, ResponseToolChoice, Toolbox, chat_choice
from gateway.api.sampling import Alternatives, Count, Fraction, Temperature, present
from gateway.api.validation import invalid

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


def refuse_state(call: Call) -> None:
    for name in _STATEFUL:
        if name in call.fields:
            raise invalid(name, STATELESS)


def order_response(call: Call, request: ResponsesRequest) -> tuple[ChatSettings, Order, Toolbox]:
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
            add_item(turns, toolbox, item, f"input[{index}]", call.may_fetch)
    if not (messages := turns.messages()):
        raise invalid("input", "It has no message.")

    fields = {name: call.fields[name] for name in _SAME_IN_CHAT if name in call.fields} | present(
        n=1,
        max_tokens=request.max_output_tokens,
        tools=toolbox.tools,
        tool_choice=chat_choice(request.tool_choice),
        response_format=_response_format(request.text.format if request.text else None),
        reasoning_effort=request.reasoning.effort if request.reasoning else None,
        logprobs=request.top_logprobs > 0 or "message.output_text.logprobs" in request.include,
        top_logprobs=request.top_logprobs,
    )
    return *order_chat(call, History.of(messages), fields), toolbox


def _response_format(wanted: TextFormat | None) -> object:
    if wanted is None or wanted.type != "json_schema":
        return wanted
    if wanted.schema is None:
        raise invalid("text.format.schema", "This field is required.")
    return {"type": "json_schema", "json_schema": wanted}
