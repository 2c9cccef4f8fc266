"""What a chat is made of: messages, calls, text, media, and notes for what cannot be read."""

import base64
import re
from typing import Literal, TypeAlias

import msgspec
from msgspec import UNSET, Struct, UnsetType

from engines.templates.history import note_for
from gateway.errors import GatewayError

Role: TypeAlias = Literal["system", "user", "assistant", "tool"]

_BASE64 = re.compile(r"[A-Za-z0-9+/=\r\n]*")


class Link(Struct, omit_defaults=True):
    url: str
    detail: str | None = None


class Sound(Struct):
    data: str = ""
    format: str = ""


class TextPart(Struct, tag="text"):
    text: str


class ImagePart(Struct, tag="image_url"):
    link: Link = msgspec.field(name="image_url")


class VideoPart(Struct, tag="video_url"):
    link: Link = msgspec.field(name="video_url")


class AudioPart(Struct, tag="audio_url"):
    link: Link = msgspec.field(name="audio_url")


class SoundPart(Struct, tag="input_audio"):
    input_audio: Sound


Part: TypeAlias = TextPart | ImagePart | VideoPart | AudioPart | SoundPart


class Note(TextPart):
    """Stands for an item that no engine can be given. `ChatPrompt` keeps it, or refuses it."""

    kind: str
    param: str
    problem: str


class FunctionCall(Struct):
    name: str
    arguments: str


class ToolCall(Struct):
    id: str
    function: FunctionCall
    type: Literal["function"] = "function"


class Message(Struct):
    """In the one form that every engine reads alike."""

    role: Role
    content: str | list[Part]
    name: str | UnsetType = UNSET
    tool_calls: list[ToolCall] | UnsetType = UNSET
    tool_call_id: str | UnsetType = UNSET
    reasoning_content: str | UnsetType = UNSET
    reasoning: str | UnsetType = UNSET


def unreadable(kind: str, param: str, problem: str) -> Note:
    """`kind` is one word, for the model and the header. `problem` is for the client."""
    return Note(note_for(kind), kind, param, problem)


def malformed(error: GatewayError) -> Note:
    """For a part whose fields are not those of its type."""
    return unreadable("item", error.param or "", error.message.removeprefix(f"`{error.param}`: "))


def image(url: str, param: str, may_fetch: bool, detail: str | None = None) -> Part:
    return _unopened("image", url, param, may_fetch) or ImagePart(Link(url, detail))


def video(url: str, param: str, may_fetch: bool, detail: str | None = None) -> Part:
    return _unopened("video", url, param, may_fetch) or VideoPart(Link(url, detail))


def audio(url: str, param: str, may_fetch: bool, detail: str | None = None) -> Part:
    return _unopened("audio", url, param, may_fetch) or AudioPart(Link(url, detail))


def sound(given: Sound, param: str) -> Part:
    """Some engines take a URL where the format has base64."""
    if given.data and given.format and _BASE64.fullmatch(given.data):
        return SoundPart(given)
    return unreadable("audio", param, "Expected base64, and its `format` beside it.")


def file(data: str, param: str) -> Part:
    """`data` is a data: URL or bare base64. It is empty for a file that is only referred to."""
    if data.startswith("data:image/"):
        return ImagePart(Link(data))
    try:
        content = base64.b64decode(data.rpartition(",")[2], validate=True)
        if content and not content.startswith(b"%PDF") and b"\0" not in content:
            return TextPart(content.decode("utf-8-sig"))
    except ValueError:
        pass
    problem = "Engines cannot read PDFs, stored files or other documents. Send the text."
    return unreadable("file", param, problem)


def _unopened(kind: str, url: str, param: str, may_fetch: bool) -> Note | None:
    """An engine opens any URL that it is given, with the rights and network of this machine."""
    if url.startswith("data:"):
        return None
    if not url[:8].lower().startswith(("http://", "https://")):
        problem = "Expected a data: URL. Files and other schemes are never opened."
    elif not may_fetch:
        problem = "URLs are not fetched. Send a data: URL, or set `server.fetch_images: true`."
    else:
        return None
    return unreadable(kind, param, problem)
