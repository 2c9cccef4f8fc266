"""The tools of a response, flattened to the plain functions that engines can call."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta, Raw, Struct

from gateway.api.chat import request as chat
from gateway.api.validation import invalid

CUSTOM_ARGUMENT = "input"

_CUSTOM_PARAMETERS = {
    "type": Raw(b'"object"'),
    "properties": Raw(b'{"input":{"type":"string"}}'),
    "required": Raw(b'["input"]'),
}


class CustomFormat(Struct):
    definition: str = ""


class ResponseTool(Struct):
    type: Annotated[
        str, Meta(description="`function`, `custom` or `namespace`; others are skipped.")
    ]
    name: str = ""
    description: str | None = None
    parameters: chat.Schema | None = None
    strict: bool | None = None
    format: CustomFormat | None = None
    tools: "list[ResponseTool] | None" = None


class ResponseToolChoice(Struct):
    type: Literal["function", "custom", "allowed_tools"]
    name: str = ""
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: list[ResponseTool] = []


@dataclass(frozen=True, slots=True)
class Origin:
    """What the client calls a function that the model knows under a flat name."""

    name: str
    namespace: str | None = None
    custom: bool = False
    """It takes free text, which the model gives as the one argument `input`."""


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class Toolbox:
    def __init__(self) -> None:
        self.tools: list[chat.Tool] = []
        self._origins: dict[str, Origin] = {}

    def add(self, tools: Iterable[ResponseTool], param: str, namespace: str | None = None) -> None:
        for index, tool in enumerate(tools):
            if tool.type not in ("function", "custom", "namespace"):
                self.tools.append(chat.Tool(tool.type))
            elif not tool.name:
                raise invalid(f"{param}[{index}].name", "This field is required.")
            elif tool.type == "namespace":
                self.add(tool.tools or (), f"{param}[{index}].tools", tool.name)
            elif (name := flat_name(tool.name, namespace)) not in self._origins:
                self._origins[name] = Origin(tool.name, namespace, tool.type == "custom")
                self.tools.append(chat.Tool("function", _function(name, tool)))

    def origin(self, name: str) -> Origin:
        return self._origins.get(name) or Origin(name)


def chat_choice(choice: chat.Mode | ResponseToolChoice) -> chat.ToolChoice:
    if isinstance(choice, str):
        return choice
    if choice.type == "allowed_tools":
        allowed = Toolbox()
        allowed.add(choice.tools, "tool_choice.tools")
        return chat.AllowedChoice(chat.AllowedTools(choice.mode, allowed.tools))
    if not choice.name:
        raise invalid("tool_choice.name", "This field is required.")
    return chat.NamedChoice(chat.Function(flat_name(choice.name, choice.namespace)))


def _function(name: str, tool: ResponseTool) -> chat.Function:
    if tool.type == "function":
        return chat.Function(name, tool.description, tool.parameters, tool.strict)
    grammar = tool.format.definition if tool.format else ""
    description = "\n\n".join(filter(None, (tool.description, grammar)))
    return chat.Function(name, description, _CUSTOM_PARAMETERS)
