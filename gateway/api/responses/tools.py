"""The tools of a response, flattened to the plain functions that engines can call."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta, Raw, Struct
from msgspec.structs import replace

from gateway.api.chat import request as chat
from gateway.api.toolbox import Toolbox, search_function
from gateway.api.validation import invalid

CUSTOM_ARGUMENT = "input"
SEARCH = "tool_search"

_CALLABLE = ("function", "custom", "namespace", SEARCH)
_CUSTOM_PARAMETERS = {
    "type": Raw(b'"object"'),
    "properties": Raw(b'{"input":{"type":"string"}}'),
    "required": Raw(b'["input"]'),
}


class ResponseTool(Struct, omit_defaults=True):
    type: Annotated[
        str,
        Meta(description="`function`, `custom`, `namespace` or `tool_search`; others are skipped."),
    ]
    name: str = ""
    description: str | None = None
    parameters: chat.Schema | None = None
    strict: bool | None = None
    format: dict[str, Any] | None = None
    tools: "list[ResponseTool] | None" = None
    defer_loading: bool | None = None
    execution: Literal["server", "client"] | None = None


class FunctionTool(Struct, tag="function"):
    """As a response repeats it, with every field."""

    name: str
    description: str | None
    parameters: chat.Schema | None
    strict: bool | None
    defer_loading: bool


class ChosenTool(Struct, omit_defaults=True):
    type: str
    name: str = ""
    namespace: str | None = None

    def function(self) -> chat.Function:
        return chat.Function(flat_name(self.name or self.type, self.namespace))


class ResponseToolChoice(ChosenTool):
    type: Literal["function", "custom", "allowed_tools"]
    mode: chat.Mode | None = None
    tools: list[ChosenTool] | None = None

    def __post_init__(self) -> None:
        if self.type == "allowed_tools":
            self.mode, self.tools = self.mode or "auto", self.tools or []

    def in_chat(self) -> chat.ToolChoice:
        if self.type != "allowed_tools":
            if not self.name:
                raise invalid("tool_choice.name", "This field is required.")
            return chat.NamedChoice(self.function())
        if self.mode == "none":
            return "none"
        allowed = [chat.Tool("function", tool.function()) for tool in self.tools or ()]
        return chat.AllowedChoice(chat.AllowedTools(self.mode or "auto", allowed))


@dataclass(frozen=True, slots=True)
class ToolOrigin:
    """The client's tool behind a function that the model knows under a flat name."""

    tool: ResponseTool
    namespace: ResponseTool | None = None

    @property
    def definition(self) -> ResponseTool:
        return replace(self.namespace, tools=[self.tool]) if self.namespace else self.tool


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class FlatTools:
    """Puts a client's tools in a toolbox, and remembers where each came from."""

    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox = toolbox
        self._origins: dict[str, ToolOrigin] = {}

    def add(self, tools: Iterable[ResponseTool], param: str) -> list[str]:
        """Offer them, and return their flat names."""
        names = []
        for origin in self._flatten(tools, param, None):
            tool, namespace = origin.tool, origin.namespace
            name = flat_name(tool.name or SEARCH, namespace.name if namespace else None)
            names.append(name)
            if self._origins.setdefault(name, origin) is not origin:
                continue
            if tool.type == SEARCH and tool.execution != "client":
                self._toolbox.offer_hosted_search(name)
            else:
                deferred = tool.defer_loading or (namespace and namespace.defer_loading)
                self._toolbox.offer(_function(name, tool), deferred=bool(deferred))
        return names

    def origin(self, name: str) -> ToolOrigin:
        return self._origins.get(name) or ToolOrigin(ResponseTool("function", name))

    def _flatten(
        self, tools: Iterable[ResponseTool], param: str, namespace: ResponseTool | None
    ) -> Iterator[ToolOrigin]:
        for index, tool in enumerate(tools):
            if tool.type not in _CALLABLE:
                self._toolbox.skip(tool.type)
            elif not tool.name and tool.type != SEARCH:
                raise invalid(f"{param}[{index}].name", "This field is required.")
            elif tool.type == "namespace":
                yield from self._flatten(tool.tools or (), f"{param}[{index}].tools", tool)
            else:
                yield ToolOrigin(tool, namespace)


def repeated(tools: Iterable[ResponseTool]) -> list[FunctionTool | ResponseTool]:
    """A response lists the tools that its model had, so not those that were skipped."""
    return [
        FunctionTool(
            tool.name, tool.description, tool.parameters, tool.strict, bool(tool.defer_loading)
        )
        if tool.type == "function"
        else tool
        for tool in tools
        if tool.type in _CALLABLE
    ]


def _function(name: str, tool: ResponseTool) -> chat.Function:
    if tool.type == "custom":  # It takes free text, which the model gives as one argument.
        grammar = str((tool.format or {}).get("definition") or "")
        description = "\n\n".join(filter(None, (tool.description, grammar)))
        return chat.Function(name, description, _CUSTOM_PARAMETERS)
    if tool.type == SEARCH and not tool.parameters:
        return search_function(name)
    return chat.Function(name, tool.description, tool.parameters, tool.strict)
