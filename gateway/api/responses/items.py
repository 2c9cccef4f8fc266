"""The input items of a response, and the turns of a chat that they become."""

from typing import Any, Literal, TypeAlias

import msgspec
from msgspec import Raw, Struct

from gateway.api.chat import parts
from gateway.api.chat.parts import Part, Sound, TextPart
from gateway.api.conversation import Conversation, Typed
from gateway.api.responses.tools import CUSTOM_ARGUMENT, SEARCH, FlatTools, ResponseTool, flat_name
from gateway.api.validation import decode, invalid
from gateway.errors import GatewayError

_Content: TypeAlias = str | list[Raw]

# OpenAI defines these tools, and clients run them. A history that began there may have their calls.
_BUILT_IN_CALLS = ("shell_call", "local_shell_call", "apply_patch_call")
_CALLS = ("function_call", "custom_tool_call", *_BUILT_IN_CALLS)
_OUTPUTS = tuple(f"{call}_output" for call in _CALLS)
_TEXTS = ("input_text", "output_text", "reasoning_text", "summary_text", "text", "refusal")


class _Part(Struct):
    text: str = ""
    refusal: str = ""
    image_url: str | None = None
    video_url: str | None = None
    audio_url: str | None = None
    input_audio: Sound | None = None
    file_data: str | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: _Content | None = None


class _Reasoning(Struct):
    content: _Content | None = None
    summary: _Content | None = None


class _Call(Struct):
    """A call of any type, or its output."""

    id: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: str | None = None
    action: Any = None
    operation: Any = None
    output: _Content | dict[str, Any] | None = None
    tools: list[ResponseTool] | None = None


class ItemReader:
    def __init__(self, conversation: Conversation, tools: FlatTools) -> None:
        self._conversation, self._turns, self._tools = conversation, conversation.turns, tools
        self._search_id = SEARCH
        """That of the last search. OpenAI's hosted ones have no `call_id`."""

    def add(self, item: bytes, param: str) -> None:
        match kind := decode(Typed, item, param).type or "message":
            case "message" | "agent_message":  # The second is Codex's, from a sub-agent.
                self._add_message(kind, decode(_Message, item, param), param)
            case "reasoning":
                # If it is only encrypted it is skipped: a conversation needs no past reasoning.
                thought = decode(_Reasoning, item, param)
                said = self._all_parts(thought.content or thought.summary or [], f"{param}.content")
                self._turns.think("\n".join(part.text for part in said if type(part) is TextPart))
            case _ if kind in _CALLS:
                self._add_call(kind, decode(_Call, item, param), param)
            case _ if kind in _OUTPUTS:
                self._add_output(kind, decode(_Call, item, param), param)
            case "mcp_call":
                call = decode(_Call, item, param)
                call.call_id = call.id
                self._add_call(kind, call, param)
                self._add_output(kind, call, param)
            case "tool_search_call":
                call = decode(_Call, item, param)
                self._search_id = call.call_id or call.id or SEARCH
                self._turns.call(self._search_id, SEARCH, _json(call.arguments or {}))
            case "tool_search_output" | "additional_tools":
                found = decode(_Call, item, param)
                names = self._tools.add(found.tools or (), f"{param}.tools")
                if kind == "tool_search_output":
                    result = self._conversation.load_tools(names)
                    self._turns.result(found.call_id or self._search_id, [result])
            case _:
                note = parts.unreadable("item", f"{param}.type", "This type is not supported.")
                self._turns.say("assistant" if kind.endswith("_call") else "user", [note])
                self._turns.end_message()

    def _add_message(self, kind: str, message: _Message, param: str) -> None:
        role = "user" if kind == "agent_message" else message.role
        if role is None or (message.content is None and role != "assistant"):
            raise invalid(param, "A message needs `role` and `content`.")
        content = [] if message.content is None else message.content
        said = self._all_parts(content, f"{param}.content")
        self._turns.say("system" if role == "developer" else role, said)
        self._turns.end_message()

    def _add_call(self, kind: str, call: _Call, param: str) -> None:
        name = kind.removesuffix("_call") if kind in _BUILT_IN_CALLS else call.name
        if not call.call_id or not name:
            raise invalid(param, "A call needs `call_id` and `name`.")
        arguments = call.arguments or call.action or call.operation or {}
        if kind == "custom_tool_call":
            arguments = {CUSTOM_ARGUMENT: call.input or ""}
        self._conversation.call(call.call_id, flat_name(name, call.namespace), _json(arguments))

    def _add_output(self, kind: str, result: _Call, param: str) -> None:
        output = result.output or ""
        if isinstance(output, dict) or kind == "shell_call_output":
            output = _json(output)
        said = self._all_parts(output, f"{param}.output")
        if call_id := result.call_id or (kind == "local_shell_call_output" and result.id):
            self._turns.result(call_id, said)
        elif result.name:  # It comes from a tool that the model did not call.
            self._turns.say("user", [TextPart(f"{result.name}:"), *said])
        else:
            raise invalid(f"{param}.call_id", "This field is required.")

    def _all_parts(self, content: _Content, param: str) -> list[Part]:
        if isinstance(content, str):
            return [TextPart(content)]
        return [self._part(part, f"{param}[{index}]") for index, part in enumerate(content)]

    def _part(self, source: Raw, param: str) -> Part:
        may_fetch = self._conversation.raw.may_fetch
        try:
            kind = decode(Typed, source, param).type
            if kind not in (*_TEXTS, "input_image", "input_video", "input_audio", "input_file"):
                return parts.unreadable("item", f"{param}.type", "This type is not supported.")
            part = decode(_Part, source, param)
        except GatewayError as error:
            return parts.malformed(error)
        match kind:
            case "input_image":
                return parts.image(part.image_url or "", f"{param}.image_url", may_fetch)
            case "input_video":
                return parts.video(part.video_url or "", f"{param}.video_url", may_fetch)
            case "input_audio" if part.input_audio:
                return parts.sound(part.input_audio, f"{param}.input_audio.data")
            case "input_audio":
                return parts.audio(part.audio_url or "", f"{param}.audio_url", may_fetch)
            case "input_file":
                return parts.file(part.file_data or "", f"{param}.file_data")
        return TextPart(part.text or part.refusal)


def _json(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
