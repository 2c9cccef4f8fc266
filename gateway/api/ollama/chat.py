"""/api/chat: Ollama's messages and tools, as the chat that they amount to."""

from collections.abc import Awaitable, Sequence
from functools import partial
from typing import Annotated, Any

from msgspec import UNSET, Meta, Struct, field

from engines.spec import Task
from gateway.api.chat.forms import ClientCall, ClientMessage, ClientPart, MessageReader
from gateway.api.chat.parts import Message, TextPart
from gateway.api.chat.prompt import MAX_MESSAGES, ChatPrompt
from gateway.api.chat.request import MAX_TOOLS, Function, Tool, translate_chat
from gateway.api.endpoint import RawRequest
from gateway.api.ollama.keep_alive import keeping_alive, load_or_unload
from gateway.api.ollama.reply import AssistantMessage, OllamaChatReply, OllamaChatResponse
from gateway.api.ollama.request import AnswerRequest, check_task, ignore, read_settings
from gateway.api.reply import Responder, Translation, send_reply
from gateway.api.sampling import present
from gateway.api.validation import invalid, parse
from gateway.runtime.runtime import Runtime


class OllamaMessage(Struct):
    role: Annotated[str, Meta(description="`system`, `user`, `assistant` or `tool`.")]
    content: str | list[ClientPart | str] | dict[str, Any] | None = None
    thinking: str | None = None
    images: Annotated[list[str | ClientPart], Meta(description="In base64.")] | None = None
    tool_calls: list[ClientCall] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None
    name: str | None = None


class OllamaTool(Struct):
    type: str | None = None
    function: Function | None = None


class OllamaChatRequest(AnswerRequest, kw_only=True):
    """With no messages, it loads the model or, with a `keep_alive` of 0, unloads it."""

    messages: Annotated[list[OllamaMessage], Meta(max_length=MAX_MESSAGES)] = field(
        default_factory=list
    )
    tools: Annotated[list[OllamaTool], Meta(max_length=MAX_TOOLS)] = field(default_factory=list)
    system: Annotated[str, Meta(description="Used if no message is the system's.")] = ""


def ollama_chat(runtime: Runtime, raw: RawRequest, responder: Responder) -> Awaitable[None]:
    """Answer a chat, in Ollama's dialect."""
    reply = OllamaChatReply(raw.name)
    request = parse(OllamaChatRequest, raw.fields)
    if not request.messages:
        empty = AssistantMessage("assistant", "")
        return load_or_unload(
            runtime,
            raw,
            request,
            responder,
            lambda what: OllamaChatResponse(
                model=raw.name, message=empty, done=True, done_reason=what
            ),
        )
    check_task(raw, Task.CHAT)
    messages = _read(request.messages, raw.may_fetch)
    if request.system and any(message.role == "system" for message in messages):
        ignore(responder, ["system"])
    elif request.system:
        messages.insert(0, Message("system", [TextPart(request.system)]))
    tools = [Tool(tool.type or "function", tool.function) for tool in request.tools]
    translation = as_chat(raw, request, messages, tools, responder)
    answer = partial(send_reply, runtime, translation, reply, responder)
    return keeping_alive(runtime, raw, request, responder, answer)


def as_chat(
    raw: RawRequest,
    request: AnswerRequest,
    messages: list[Message],
    tools: Sequence[Tool],
    responder: Responder,
) -> Translation:
    """In this dialect, a last assistant message is the start of the answer."""
    last = messages[-1]
    continued = len(messages) > 1 and last.role == "assistant" and not last.tool_calls
    fields = read_settings(raw, request, responder) | present(
        tools=tools,
        logprobs=request.logprobs,
        top_logprobs=request.top_logprobs if request.logprobs else 0,
        reasoning_effort=request.think if isinstance(request.think, str) else None,
    )
    prompt = ChatPrompt.of(messages, continued=continued)
    return translate_chat(raw, prompt, fields, thinking=request.thinking)[1]


def _read(sent: Sequence[OllamaMessage], may_fetch: bool) -> list[Message]:
    reader, thought = MessageReader(may_fetch), ""
    messages: list[Message] = []
    for index, each in enumerate(sent):
        match each.role.lower():
            case "system" | "developer" | "user" | "assistant" | "tool" | "function" as role:
                message = ClientMessage(
                    role,
                    each.content or "",
                    name=each.tool_name or each.name or UNSET,
                    tool_calls=each.tool_calls,
                    tool_call_id=each.tool_call_id,
                    images=each.images,
                    thinking=each.thinking or thought,
                )
                messages += reader.read(message, f"messages[{index}]")
                thought = ""
            case "thinking" if isinstance(each.content, str) and index < len(sent) - 1:
                thought += each.content  # Continue keeps it as a message, before the answer's.
            case _:
                problem = "Expected system, user, assistant or tool."
                raise invalid(f"messages[{index}].role", problem)
    return messages
