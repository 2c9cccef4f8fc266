"""The tools of a chat. An engine can call functions and nothing else."""

from typing import Annotated, Any, Literal, Self, TypeAlias

from msgspec import Meta, Raw, Struct

from gateway.api.validation import invalid

Name = Annotated[str, Meta(min_length=1)]
Schema = Annotated[dict[str, Raw], Meta(description="A JSON Schema.")]

_NO_PARAMETERS = {"type": Raw(b'"object"'), "properties": Raw(b"{}")}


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


class Offer(Struct, frozen=True):
    """The functions that the model is shown, and whether it must call one."""

    tools: list[Tool]
    choice: Mode | dict[str, Any]
    skipped: list[str]

    @property
    def required(self) -> bool:
        return self.choice not in ("auto", "none")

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
