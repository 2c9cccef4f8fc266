"""From a chat, in whichever dialect it came, to the work that answers it."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw, Struct, field

from engines.messages import Generation
from engines.spec import Feature
from gateway.api.call import CHARACTERS_PER_TOKEN, Call
from gateway.api.chat.history import History, Messages
from gateway.api.chat.tools import Offer, Tool, ToolChoice
from gateway.api.relay import Order
from gateway.api.sampling import Alternatives, Sampling, present, settle
from gateway.api.validation import decode, invalid

MAX_TOOLS = 1024  # Eight times OpenAI's limit: agents with many MCP servers pass theirs.

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_UNSUPPORTED = {
    "functions": "This form is deprecated. Use `tools`.",
    "function_call": "This form is deprecated. Use `tool_choice`.",
    "audio": "Only text is generated.",
}


class JsonSchema(Struct, omit_defaults=True, kw_only=True):
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any]
    strict: bool | None = None


class ResponseFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class ChatSettings(Sampling, kw_only=True):
    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)] = field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)


class ChatRequest(ChatSettings, kw_only=True):
    """Fields that are not listed here go to the engine as they are."""

    messages: Messages
    continue_final_message: Annotated[
        bool, Meta(description="Go on with the last message, instead of starting a new turn.")
    ] = False


def read_chat(call: Call) -> tuple[ChatSettings, Order]:
    fields = dict(call.fields)
    for name in _UNSUPPORTED.keys() & fields:
        raise invalid(name, _UNSUPPORTED[name])
    if "messages" not in fields:
        raise invalid("messages", "This field is required.")
    flag = fields.pop("continue_final_message", None)
    continued = flag is not None and decode(bool, flag, "continue_final_message")
    fields.pop("add_generation_prompt", None)  # It follows from the flag.
    history = History.read(fields.pop("messages"), may_fetch=call.may_fetch, continued=continued)
    return order_chat(call, history, fields)


def order_chat(
    call: Call, history: History, fields: Mapping[str, Any], *, thinking: bool | None = None
) -> tuple[ChatSettings, Order]:
    """`fields` are those of a chat completion, less its messages."""
    settings, body = settle(ChatSettings, call, fields)
    body["messages"] = history.json
    body |= _reasoning(call, settings, fields, thinking)
    needs, tokens = set(), history.tokens
    if history.has_media:
        needs.add(Feature.VISION)
    if history.prefix:
        needs.add(Feature.CONTINUATION)
    if settings.logprobs:
        needs.add(Feature.LOGPROBS)
        body |= {"logprobs": True, "top_logprobs": settings.top_logprobs}
    elif settings.top_logprobs:
        raise invalid("top_logprobs", "It needs `logprobs: true`.")
    if settings.response_format and settings.response_format.type != "text":
        needs.add(Feature.JSON_SCHEMA)
        body["response_format"] = _constraint(settings.response_format)
    offer = Offer.of(settings.tools, settings.tool_choice)
    if offer.tools:
        needs.add(Feature.TOOLS)
        body["tools"] = Raw(msgspec.json.encode(offer.tools))
        body["tool_choice"] = offer.choice
        body["parallel_tool_calls"] = settings.parallel_tool_calls
        if Feature.TOOLS in call.model.features:
            tokens += len(body["tools"]) // CHARACTERS_PER_TOKEN

    job = call.job(
        tokens,
        needs=frozenset(needs),
        tools_optional=bool(offer.tools) and not offer.required,
        opening=history.opening,
    )
    work = [
        (job, Generation("chat", body | seed, history.prefix, call.model.adapter))
        for seed in settings.seeds()
    ]
    return settings, Order(work, settings.stream, offer.skipped)


def _constraint(wanted: ResponseFormat) -> dict[str, Any]:
    if wanted.type == "json_object":
        return {"type": wanted.type}
    if wanted.json_schema is None:
        raise invalid("response_format.json_schema", "This field is required.")
    wanted.json_schema.name = wanted.json_schema.name or "response"
    return {"type": wanted.type, "json_schema": msgspec.to_builtins(wanted.json_schema)}


def _reasoning(
    call: Call, settings: ChatSettings, fields: Mapping[str, Any], thinking: bool | None
) -> dict[str, Any]:
    """Open models switch their reasoning by a variable of the template."""
    effort, variables = settings.reasoning_effort, settings.chat_template_kwargs
    if thinking is None and call.side_task and "reasoning_effort" not in fields:
        effort = "none"
    if effort == "none":
        effort, thinking = None, bool(thinking)
    chosen = "chat_template_kwargs" in fields and "enable_thinking" in variables
    if thinking is not None and not chosen:
        variables = variables | {"enable_thinking": thinking}
    return present(reasoning_effort=effort, chat_template_kwargs=variables or None)
