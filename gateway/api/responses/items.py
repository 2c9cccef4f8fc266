"""The input items of a response, and the turns of a chat that they become."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from gateway.api.chat.prompt import ImagePart, Link, Part, TextPart, check_url
from gateway.api.chat.turns import Turns
from gateway.api.responses.tools import CUSTOM_ARGUMENT, ResponseTool, Toolbox, flat_name
from gateway.api.validation import invalid

STATELESS = "Nothing is stored between requests. Send the whole conversation in `input`."

_HOSTED = ("web_search_call", "file_search_call", "tool_search_call", "code_interpreter_call")


class InputPart(Struct):
    type: Literal[
        "input_text",
        "output_text",
        "reasoning_text",
        "summary_text",
        "text",
        "refusal",
        "input_image",
    ]
    text: str = ""
    refusal: str = ""
    image_url: str | None = None


class InputItem(Struct):
    """A message, reasoning, a function or custom tool call, or a call's output.

    It is one type and not a tagged union because a message may leave out its `type`.
    """

    type: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[InputPart] | None = None
    summary: list[InputPart] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    output: str | list[InputPart] | None = None
    tools: list[ResponseTool] | None = None


def add_item(turns: Turns, toolbox: Toolbox, item: InputItem, param: str, may_fetch: bool) -> None:
    match item.type:
        case "message" | None:
            if item.role is None or item.content is None:
                raise invalid(param, "A message needs `role` and `content`.")
            role = "system" if item.role == "developer" else item.role
            turns.say(role, _parts(item.content, f"{param}.content", may_fetch))
        case "reasoning":
            thought = _parts(item.content or item.summary or [], f"{param}.content", may_fetch)
            turns.think("\n".join(part.text for part in thought if isinstance(part, TextPart)))
        case "function_call" | "custom_tool_call":
            if not item.call_id or not item.name:
                raise invalid(param, "A call needs `call_id` and `name`.")
            turns.call(item.call_id, flat_name(item.name, item.namespace), _arguments(item))
        case "function_call_output" | "custom_tool_call_output":
            if not item.call_id:
                raise invalid(f"{param}.call_id", "This field is required.")
            turns.result(item.call_id, _parts(item.output or "", f"{param}.output", may_fetch))
        case "additional_tools" | "tool_search_output":
            toolbox.add(item.tools or (), f"{param}.tools")
        case "item_reference":
            raise invalid(param, STATELESS)
        case other if other not in _HOSTED:  # Those only record what another provider once did.
            raise invalid(f"{param}.type", "Items of this type are not supported.")


def _arguments(call: InputItem) -> str:
    arguments = call.arguments or {}
    if call.type == "custom_tool_call":
        arguments = {CUSTOM_ARGUMENT: call.input or ""}
    return arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()


def _parts(content: str | list[InputPart], param: str, may_fetch: bool) -> list[Part]:
    if isinstance(content, str):
        return [TextPart(content)]
    return [
        ImagePart(Link(check_url(part.image_url or "", f"{param}[{index}].image_url", may_fetch)))
        if part.type == "input_image"
        else TextPart(part.text or part.refusal)
        for index, part in enumerate(content)
    ]
