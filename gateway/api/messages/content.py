"""Anthropic's content blocks, and the turns of a chat that they become."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
from msgspec import Meta, Raw, Struct

from gateway.api.chat.parts import Part, TextPart, file, image, malformed, unreadable
from gateway.api.conversation import Conversation, Typed
from gateway.api.messages.tools import SEARCH_NAMES, AnthropicTool, offer_tool
from gateway.api.validation import decode
from gateway.errors import GatewayError

CallId = Annotated[str, Meta(min_length=1)]
Content: TypeAlias = Annotated[
    str | list[Raw], Meta(description="A text, or a list of Anthropic's content blocks.")
]
Speaker: TypeAlias = Literal["system", "user", "assistant"]


class Text(Struct, tag="text"):
    text: str


class Thinking(Struct, tag="thinking"):
    thinking: str
    signature: str | None = ""


class ToolUse(Struct, tag="tool_use"):
    id: CallId
    name: str
    input: dict[str, Any]


class ServerToolUse(ToolUse, tag="server_tool_use"):
    pass


class ToolReference(Struct, tag="tool_reference"):
    tool_name: str


class FoundTools(Struct, tag="tool_search_tool_search_result"):
    tool_references: list[ToolReference]


class FailedSearch(Struct, tag="tool_search_tool_result_error"):
    pass


class ToolSearchResult(Struct, tag="tool_search_tool_result"):
    tool_use_id: CallId
    content: FoundTools | FailedSearch


class _Call(Struct):
    id: CallId
    name: str
    input: Raw = Raw(b"{}")


class _Result(Struct):
    tool_use_id: CallId
    content: str | list[Raw] | dict[str, Any] | None = None
    is_error: bool | None = None


class _Source(Struct):
    type: str
    media_type: str = ""
    data: str = ""
    url: str = ""
    content: Content = ""


class _Attachment(Struct):
    """An image or a document."""

    source: _Source
    title: str | None = None
    context: str | None = None


class _SearchResult(Struct):
    source: str
    title: str
    content: Content


class _Compaction(Struct):
    content: str | None = None


class _ChangedTool(Struct):
    name: str = ""
    definition: AnthropicTool | None = None


class _ToolChange(Struct):
    tool: _ChangedTool


class ContentReader:
    def __init__(self, conversation: Conversation) -> None:
        self._conversation, self._turns = conversation, conversation.turns

    def add(self, role: Speaker, content: Content, param: str) -> None:
        """Add one message."""
        if isinstance(content, str):
            self._turns.say(role, [TextPart(content)] if content else [])
        else:
            for kind, block, place in _each_block(content, param):
                self._add_block(role, kind, block, place)
        self._turns.end_message()

    def _add_block(self, role: Speaker, kind: str | None, block: Raw, param: str) -> None:
        conversation, turns = self._conversation, self._turns
        match kind:
            case "thinking":
                turns.think(decode(Thinking, block, param).thinking)
            case "redacted_thinking":
                pass  # Only Anthropic can read it, and a conversation needs no past reasoning.
            case "tool_use" | "mcp_tool_use":
                call = decode(_Call, block, param)
                conversation.call(call.id, call.name, bytes(call.input).decode())
            case "server_tool_use" if (call := decode(_Call, block, param)).name in SEARCH_NAMES:
                turns.call(call.id, call.name, bytes(call.input).decode())
            case "tool_result" | "mcp_tool_result":
                result = decode(_Result, block, param)
                turns.result(result.tool_use_id, self._output(result, f"{param}.content"))
            case "tool_search_tool_result":
                search = decode(ToolSearchResult, block, param)
                found = search.content.tool_references if type(search.content) is FoundTools else []
                names = [reference.tool_name for reference in found]
                turns.result(search.tool_use_id, [conversation.load_tools(names)])
            case "tool_addition" | "tool_removal":
                self._change_tools(kind, decode(_ToolChange, block, param).tool, f"{param}.tool")
            case _:
                turns.say(role, self._parts(kind, block, param))

    def _change_tools(self, kind: str, tool: _ChangedTool, param: str) -> None:
        toolbox = self._conversation.toolbox
        if tool.definition:
            offer_tool(toolbox, tool.definition, f"{param}.definition")
        change = toolbox.load if kind == "tool_addition" else toolbox.unload
        change(tool.definition.name if tool.definition else tool.name)

    def _output(self, result: _Result, param: str) -> list[Part]:
        content = result.content or ""
        if isinstance(content, dict):
            content = msgspec.json.encode(content).decode()
        parts = self._all_parts(content, param)
        return [TextPart("Error:"), *parts] if result.is_error else parts

    def _all_parts(self, content: Content, param: str) -> list[Part]:
        if isinstance(content, str):
            return [TextPart(content)]
        return [part for block in _each_block(content, param) for part in self._parts(*block)]

    def _parts(self, kind: str | None, block: Raw, param: str) -> list[Part]:
        try:
            return self._well_formed(kind, block, param)
        except GatewayError as error:
            return [malformed(error)]

    def _well_formed(self, kind: str | None, block: Raw, param: str) -> list[Part]:
        match kind:
            case "text":
                return _texts(decode(Text, block, param).text)
            case "image":
                return [self._image(decode(_Attachment, block, param).source, f"{param}.source")]
            case "document":
                document = decode(_Attachment, block, param)
                heading = _texts(document.title, document.context)
                return heading + self._document(document.source, f"{param}.source")
            case "search_result":
                found = decode(_SearchResult, block, param)
                heading = _texts(found.title, found.source)
                return heading + self._all_parts(found.content, f"{param}.content")
            case "tool_reference":
                name = decode(ToolReference, block, param).tool_name
                return [self._conversation.load_tools([name])]
            case "compaction" if summary := decode(_Compaction, block, param).content:
                return [TextPart(summary)]
        return [unreadable("item", f"{param}.type", "Blocks of this type are not supported.")]

    def _image(self, source: _Source, param: str) -> Part:
        may_fetch = self._conversation.raw.may_fetch
        if source.type == "url":
            return image(source.url, f"{param}.url", may_fetch)
        if source.type == "base64":
            return image(f"data:{source.media_type};base64,{source.data}", param, may_fetch)
        return unreadable("image", param, "No files are stored here. Send the image as base64.")

    def _document(self, source: _Source, param: str) -> list[Part]:
        if source.type == "content":
            return self._all_parts(source.content, f"{param}.content")
        return [TextPart(source.data) if source.type == "text" else file(source.data, param)]


def _each_block(blocks: Sequence[Raw], param: str) -> Iterator[tuple[str | None, Raw, str]]:
    for index, block in enumerate(blocks):
        place = f"{param}[{index}]"
        try:
            kind = decode(Typed, block, place).type
        except GatewayError:
            kind = None  # Like a block that has no type, it becomes a note.
        yield kind, block, place


def _texts(*texts: str | None) -> list[Part]:
    return [TextPart(text) for text in texts if text]
