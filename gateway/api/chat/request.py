"""From a chat, in whichever dialect it came, to the generations that answer it."""

from collections.abc import Awaitable, Mapping
from typing import Annotated, Any, Literal, Self, TypeAlias

import msgspec
from msgspec import Meta, Raw, Struct, field
from msgspec.structs import replace

from engines import offload
from engines.messages import Generation
from engines.spec import Feature
from gateway.api.chat.parts import Message
from gateway.api.chat.prompt import ChatPrompt, Messages
from gateway.api.chat.reply import ChatReply, FunctionCallReply
from gateway.api.constraints import ConstrainedSampling
from gateway.api.endpoint import CHARACTERS_PER_TOKEN, RawRequest
from gateway.api.headers import new_id
from gateway.api.reply import Responder, Translation, send_reply
from gateway.api.sampling import Alternatives, present, read_sampling
from gateway.api.validation import decode_leniently, invalid
from gateway.runtime.runtime import Runtime

Name = Annotated[str, Meta(min_length=1)]
Schema = Annotated[dict[str, Raw], Meta(description="A JSON Schema.")]

_NO_PARAMETERS = {"type": Raw(b'"object"'), "properties": Raw(b"{}")}

MAX_TOOLS = 1024  # Eight times OpenAI's limit: agents with many MCP servers pass theirs.

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Function(Struct, omit_defaults=True):
    name: Name
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None


class Tool(Struct, omit_defaults=True):
    type: Annotated[str, Meta(description="Any type but `function` is skipped.")]
    function: Function | None = None


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[Tool]


class NamedChoice(Struct, tag="function"):
    function: Function


class AllowedChoice(Struct, tag="allowed_tools"):
    allowed_tools: AllowedTools


Mode: TypeAlias = Literal["auto", "none", "required"]
ToolChoice: TypeAlias = Mode | NamedChoice | AllowedChoice


class ToolSelection(Struct, frozen=True):
    """The functions that the model is shown, and whether it must call one."""

    tools: list[Tool]
    choice: Mode | dict[str, Any]
    skipped: list[str]

    @property
    def required(self) -> bool:
        return self.choice not in ("auto", "none")

    def strict(self) -> dict[str, dict[str, Any]]:
        """The parameters of each strict function."""
        return {
            function.name: offload.decode(msgspec.json.encode(function.parameters))
            for tool in self.tools
            if (function := tool.function) and function.strict
        }

    @classmethod
    def of(cls, tools: list[Tool], choice: ToolChoice) -> Self:
        if not tools and choice == "auto":
            return cls([], "auto", [])
        functions = [
            _complete(tool.function, f"tools[{index}].function")
            for index, tool in enumerate(tools)
            if tool.type == "function"
        ]
        if isinstance(choice, AllowedChoice):
            allowed = {tool.function.name for tool in choice.allowed_tools.tools if tool.function}
            functions = [function for function in functions if function.name in allowed]
            choice = choice.allowed_tools.mode
        if choice == "required" and not functions:
            raise invalid("tool_choice", "A call is required, but `tools` has no function.")
        offered = [Tool("function", function) for function in functions]
        skipped = sorted({tool.type for tool in tools} - {"function"})
        if isinstance(choice, str):
            return cls(offered, choice, skipped)
        name = choice.function.name
        if all(function.name != name for function in functions):
            raise invalid("tool_choice", "It names a function that is not in `tools`.")
        return cls(offered, {"type": "function", "function": {"name": name}}, skipped)


def _complete(function: Function | None, param: str) -> Function:
    """Templates and grammars fail on a function that lacks either of its optional fields."""
    if function is None:
        raise invalid(param, "This field is required.")
    function.description = function.description or ""
    function.parameters = function.parameters or _NO_PARAMETERS
    return function


class NamedFunction(Struct):
    name: Name


class ChatSettings(ConstrainedSampling, kw_only=True):
    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)] = field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    functions: Annotated[
        list[Function], Meta(max_length=MAX_TOOLS, description="The older form of `tools`.")
    ] = field(default_factory=list)
    function_call: Literal["auto", "none"] | NamedFunction | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def legacy(self) -> bool:
        """True if the client knows only `functions`, and so expects one `function_call` at most."""
        return bool(self.functions) and not self.tools

    def selection(self) -> ToolSelection:
        tools, choice = self.tools, self.tool_choice
        if self.functions:
            tools = [*tools, *(Tool("function", function) for function in self.functions)]
        if isinstance(self.function_call, NamedFunction):
            if all(
                tool.function is None or tool.function.name != self.function_call.name
                for tool in tools
            ):
                raise invalid("function_call", "It names a function that is not in `functions`.")
            choice = NamedChoice(Function(self.function_call.name))
        elif self.function_call:
            choice = self.function_call
        return ToolSelection.of(tools, choice)


class ChatRequest(ChatSettings, kw_only=True):
    """Fields that are not listed here go to the engine as they are."""

    messages: Messages
    continue_final_message: Annotated[
        bool, Meta(description="Go on with the last message, instead of starting a new turn.")
    ] = False
    add_generation_prompt: Annotated[
        bool, Meta(description="False is the same as `continue_final_message`.")
    ] = True


def chat(runtime: Runtime, raw: RawRequest, responder: Responder) -> Awaitable[None]:
    """Answer a chat."""
    fields = dict(raw.fields)
    if "audio" in fields:
        raise invalid("audio", "Only text is generated.")
    if "messages" not in fields:
        raise invalid("messages", "This field is required.")
    continued = False
    for name, continues in (("continue_final_message", True), ("add_generation_prompt", False)):
        if name in fields:
            continued |= decode_leniently(bool, fields.pop(name), name) is continues
    prompt = ChatPrompt.read(fields.pop("messages"), may_fetch=raw.may_fetch, continued=continued)
    settings, translation = translate_chat(raw, prompt, fields)
    reply = (FunctionCallReply if settings.legacy else ChatReply)(
        new_id("chatcmpl-"), raw.name, settings
    )
    return send_reply(runtime, translation, reply, responder)


def translate_chat(
    raw: RawRequest, prompt: ChatPrompt, fields: Mapping[str, Any], *, thinking: bool | None = None
) -> tuple[ChatSettings, Translation]:
    """`fields` are those of a chat completion, less its messages."""
    settings, body = read_sampling(ChatSettings, raw, fields)
    if raw.model.system and not prompt.has_system:
        prompt = prompt.after_system(raw.model.system)
    if raw.config.examples:
        prompt = prompt.with_examples([Message(e.role, e.content) for e in raw.config.examples])
    body["messages"] = prompt.json
    body |= _reasoning(raw, settings, fields, thinking)
    needs, tokens = set(), prompt.tokens
    if prompt.has_media:
        needs.add(Feature.VISION)
    if prompt.prefix:
        needs.add(Feature.CONTINUATION)
    if settings.logprobs:
        needs.add(Feature.LOGPROBS)
        body |= {"logprobs": True, "top_logprobs": settings.top_logprobs}
    elif settings.top_logprobs:
        raise invalid("top_logprobs", "It needs `logprobs: true`.")
    if constraint := settings.constraint(fields):
        needs.add(Feature.JSON_SCHEMA)
    selection, strict_tools = settings.selection(), {}
    if selection.tools:
        needs.add(Feature.TOOLS)
        body["tools"] = Raw(msgspec.json.encode(selection.tools))
        body["tool_choice"] = selection.choice
        body["parallel_tool_calls"] = settings.parallel_tool_calls and not settings.legacy
        strict_tools = selection.strict()
        if Feature.TOOLS in raw.model.features:
            tokens += len(body["tools"]) // CHARACTERS_PER_TOKEN

    job = raw.job(
        tokens,
        needs=frozenset(needs),
        tools_optional=bool(selection.tools) and not selection.required,
        opening=prompt.opening,
        parts=(body.get("tools", b""), prompt.json),
    )
    job = replace(job, outline=prompt.outline, seeded=settings.seeded)
    answers = [
        (
            job,
            Generation(
                "chat",
                body | seed,
                prompt.prefix,
                raw.model.adapter,
                constraint=constraint,
                strict_tools=strict_tools,
            ),
        )
        for seed in settings.seeds()
    ]
    return settings, Translation(answers, settings.stream, selection.skipped)


def _reasoning(
    raw: RawRequest, settings: ChatSettings, fields: Mapping[str, Any], thinking: bool | None
) -> dict[str, Any]:
    """Open models switch their reasoning by a variable of the template."""
    effort, variables = settings.reasoning_effort, settings.chat_template_kwargs
    if thinking is None and raw.side_task and "reasoning_effort" not in fields:
        effort = "none"
    if effort == "none":
        effort, thinking = None, bool(thinking)
    chosen = "chat_template_kwargs" in fields and "enable_thinking" in variables
    if thinking is not None and not chosen:
        variables = variables | {"enable_thinking": thinking}
    return present(reasoning_effort=effort, chat_template_kwargs=variables or None)
