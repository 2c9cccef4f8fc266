"""Anthropic's tools and its choice among them, as a chat's."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from gateway.api.chat.request import Function, Mode, NamedChoice, Schema, ToolChoice
from gateway.api.toolbox import Toolbox
from gateway.api.validation import invalid

SEARCH_NAMES = ("tool_search_tool_bm25", "tool_search_tool_regex")

_MODES: dict[str, Mode] = {"auto": "auto", "any": "required", "none": "none"}


class AnthropicTool(Struct):
    type: (
        Annotated[str, Meta(description="`custom`, or a tool search; others are skipped.")] | None
    ) = None
    name: str = ""
    description: str | None = None
    input_schema: Schema | None = None
    input_examples: list[Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class AnthropicToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None

    def in_chat(self) -> ToolChoice:
        if self.type != "tool":
            return _MODES[self.type]
        if not self.name:
            raise invalid("tool_choice.name", "This field is required.")
        return NamedChoice(Function(self.name))


def offer_tool(toolbox: Toolbox, tool: AnthropicTool, param: str) -> None:
    kind = tool.type or "custom"
    if kind.startswith(SEARCH_NAMES):
        # A type is the tool's name and a date. One search is enough, since both take keywords.
        if not toolbox.hosted_search:
            toolbox.offer_hosted_search(next(filter(kind.startswith, SEARCH_NAMES)))
    elif kind != "custom":
        toolbox.skip(kind)
    elif not tool.name:
        raise invalid(f"{param}.name", "This field is required.")
    else:
        function = Function(tool.name, _description(tool), tool.input_schema, tool.strict)
        toolbox.offer(function, deferred=bool(tool.defer_loading))


def _description(tool: AnthropicTool) -> str:
    examples = (msgspec.json.encode(example).decode() for example in tool.input_examples or ())
    return "\nExample input: ".join((tool.description or "", *examples))
