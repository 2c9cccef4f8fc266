"""Anthropic's content blocks, and the turns of a chat that they become."""

from typing import Annotated, Any, Literal, TypeAlias

import msgspec
from msgspec import Meta, Struct

from gateway.api.chat.prompt import ImagePart, Link, Part, TextPart, check_base64, check_url
from gateway.api.chat.turns import Turns
from gateway.api.validation import invalid

CallId = Annotated[str, Meta(min_length=1)]


class Text(Struct, tag="text"):
    text: str


class Thinking(Struct, tag="thinking"):
    thinking: str
    signature: str = ""


class RedactedThinking(Struct, tag="redacted_thinking"):
    """Skipped: only Anthropic can read it."""


class Base64Source(Struct, tag="base64"):
    media_type: Annotated[str, Meta(pattern=r"^[a-z]+/[a-z0-9.+-]+$")]
    data: str


class UrlSource(Struct, tag="url"):
    url: str


class TextSource(Struct, tag="text"):
    data: str


class Image(Struct, tag="image"):
    source: Base64Source | UrlSource


class TextDocument(Struct, tag="document"):
    source: TextSource | Base64Source | UrlSource


class ToolReference(Struct, tag="tool_reference"):
    tool_name: str


class ToolUse(Struct, tag="tool_use"):
    id: CallId
    name: str
    input: dict[str, Any]


Shown: TypeAlias = Text | Image | TextDocument | ToolReference


class ToolResult(Struct, tag="tool_result"):
    tool_use_id: CallId
    content: str | list[Shown] | None = None
    is_error: bool | None = None


Content: TypeAlias = Shown | Thinking | RedactedThinking | ToolUse | ToolResult


def add_content(
    turns: Turns,
    role: Literal["system", "user", "assistant"],
    content: str | list[Content],
    param: str,
    may_fetch: bool,
) -> None:
    for index, block in enumerate([Text(content)] if isinstance(content, str) else content):
        match block:
            case Text(text="") | RedactedThinking():
                pass
            case Thinking():
                turns.think(block.thinking)
            case ToolUse():
                turns.call(block.id, block.name, msgspec.json.encode(block.input).decode())
            case ToolResult():
                turns.result(block.tool_use_id, _result(block, f"{param}[{index}]", may_fetch))
            case _:
                turns.say(role, [_part(block, f"{param}[{index}]", may_fetch)])


def _result(result: ToolResult, param: str, may_fetch: bool) -> list[Part]:
    blocks = [Text(result.content)] if isinstance(result.content, str) else result.content or []
    parts = [_part(block, f"{param}.content[{i}]", may_fetch) for i, block in enumerate(blocks)]
    return [TextPart("Error:"), *parts] if result.is_error else parts


def _part(block: Shown, param: str, may_fetch: bool) -> Part:
    match block:
        case Text(text) | ToolReference(text) | TextDocument(TextSource(text)):
            return TextPart(text)
        case Image(UrlSource(url)):
            return ImagePart(Link(check_url(url, f"{param}.source.url", may_fetch)))
        case Image(Base64Source(media_type, data)):
            check_base64(data, f"{param}.source.data")
            return ImagePart(Link(f"data:{media_type};base64,{data}"))
    raise invalid(f"{param}.source", "Engines cannot read PDFs. Send the document's text.")
