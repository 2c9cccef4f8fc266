"""The messages of a chat, in the one form that every engine reads alike."""

import re
from collections.abc import Hashable, Sequence
from typing import Annotated, Literal, Self, TypeAlias

import msgspec
from msgspec import UNSET, Meta, Raw, Struct, UnsetType

from gateway.api.endpoint import CHARACTERS_PER_TOKEN
from gateway.api.validation import decode, invalid

MAX_MESSAGES = 20_000  # More than a context of a million tokens holds in practice.

_TOKENS_PER_MESSAGE = 4  # ChatML's role and delimiters.
_TOKENS_PER_MEDIUM = 256  # Gemma 3's, for an image; most other models take more.

Omittable: TypeAlias = str | UnsetType | None

_BASE64 = re.compile(r"[A-Za-z0-9+/=\r\n]*")


class Link(Struct, omit_defaults=True):
    url: Annotated[str, Meta(description="A data: URL; http(s) with `server.fetch_images`.")]
    detail: str | None = None


class Sound(Struct):
    data: str
    format: str


class TextPart(Struct, tag="text"):
    text: str


class RefusalPart(Struct, tag="refusal"):
    text: str = msgspec.field(name="refusal")


class ImagePart(Struct, tag="image_url"):
    link: Link | str = msgspec.field(name="image_url")


class VideoPart(Struct, tag="video_url"):
    link: Link | str = msgspec.field(name="video_url")


class AudioPart(Struct, tag="audio_url"):
    link: Link | str = msgspec.field(name="audio_url")


class SoundPart(Struct, tag="input_audio"):
    input_audio: Sound


Part: TypeAlias = TextPart | RefusalPart | ImagePart | VideoPart | AudioPart | SoundPart


def simplest(parts: list[Part]) -> str | list[Part]:
    """Many templates take only a string. llama.cpp and vLLM join text parts in the same way."""
    texts = [part.text for part in parts if isinstance(part, TextPart)]
    return "\n".join(texts) if len(texts) == len(parts) else parts


def _checked(part: Part, param: str, may_fetch: bool) -> Part:
    """A part is rebuilt from its known fields, so that no unchecked URL hides in another."""
    match part:
        case RefusalPart():
            return TextPart(part.text)
        case SoundPart():
            check_base64(part.input_audio.data, f"{param}.input_audio.data")
        case ImagePart() | VideoPart() | AudioPart():
            part.link = Link(part.link) if isinstance(part.link, str) else part.link
            check_url(part.link.url, f"{param}.{part.__struct_config__.tag}.url", may_fetch)
    return part


class FunctionCall(Struct):
    name: str
    arguments: str


class ToolCall(Struct):
    id: str
    function: FunctionCall
    type: Literal["function"] = "function"


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: Omittable = UNSET
    tool_calls: list[ToolCall] | UnsetType | None = UNSET
    tool_call_id: Omittable = UNSET
    reasoning_content: Omittable = UNSET
    reasoning: Omittable = UNSET


Messages = Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]


class ChatPrompt(Struct, frozen=True):
    """The messages as JSON, and what routing needs to know about them."""

    json: Raw
    tokens: int
    """An estimate."""
    has_media: bool
    opening: Hashable
    """Up to the first user message, which every later turn repeats."""
    prefix: str
    """The text of a last assistant message that is to be continued, and is not in `json`."""

    @classmethod
    def read(cls, source: Raw, *, may_fetch: bool, continued: bool) -> Self:
        """Validate a client's messages. Those already normal are passed on byte for byte."""
        messages: list[Message] = decode(Messages, source, "messages")
        odd = [index for index, message in enumerate(messages) if not _is_normal(message)]
        if not odd and not continued:
            return cls._measure(messages, source, "")
        sources = decode(list[Raw], source)
        encoded: list[object] = [*sources]
        for index in odd:
            _normalise(messages[index], f"messages[{index}]", may_fetch)
            encoded[index] = _with_unknown_fields(messages[index], sources[index])
        prefix = _take_prefix(messages) if continued else ""
        return cls._measure(messages, Raw(msgspec.json.encode(encoded[: len(messages)])), prefix)

    @classmethod
    def of(cls, messages: list[Message], *, continued: bool = False) -> Self:
        """From messages that another dialect has already normalised."""
        prefix = _take_prefix(messages) if continued else ""
        return cls._measure(messages, Raw(msgspec.json.encode(messages)), prefix)

    @classmethod
    def _measure(cls, messages: Sequence[Message], json: Raw, prefix: str) -> Self:
        characters, media = len(prefix), 0
        for message in messages:
            if isinstance(message.content, str):
                characters += len(message.content)
            else:
                characters += len(_text(message))
                media += sum(not isinstance(part, TextPart) for part in message.content or ())
            for call in message.tool_calls or ():
                characters += len(call.function.arguments)
        tokens = characters // CHARACTERS_PER_TOKEN + len(messages) * _TOKENS_PER_MESSAGE
        opening = _opening(messages)
        return cls(json, tokens + media * _TOKENS_PER_MEDIUM, media > 0, opening, prefix)


def _opening(messages: Sequence[Message]) -> int:
    texts = []
    for message in messages:
        texts.append(_text(message))
        if message.role == "user":
            return hash(tuple(texts))
    return hash(tuple(texts[:1]))


def _text(message: Message) -> str:
    if isinstance(message.content, str):
        return message.content
    return "".join(part.text for part in message.content or () if isinstance(part, TextPart))


def _is_normal(message: Message) -> bool:
    needs_call_id = message.role == "tool"
    return (
        isinstance(message.content, str)
        and message.role != "developer"
        and message.name is not None
        and message.tool_calls is message.reasoning is message.reasoning_content is UNSET
        and (bool(message.tool_call_id) if needs_call_id else message.tool_call_id is UNSET)
    )


def _normalise(message: Message, param: str, may_fetch: bool) -> None:
    if message.content is None and message.role != "assistant":
        raise invalid(f"{param}.content", "This field is required.")
    if message.role == "tool" and not message.tool_call_id:
        raise invalid(f"{param}.tool_call_id", "This field is required.")
    if message.role == "developer":
        message.role = "system"
    if not isinstance(message.content, str):
        parts = enumerate(message.content or ())
        message.content = simplest(
            [_checked(part, f"{param}.content[{index}]", may_fetch) for index, part in parts]
        )
    for call in message.tool_calls or ():
        call.function.arguments = call.function.arguments or "{}"
    message.name = message.name or UNSET
    message.tool_calls = message.tool_calls or UNSET
    message.tool_call_id = message.tool_call_id or UNSET
    message.reasoning = message.reasoning_content or message.reasoning or UNSET
    message.reasoning_content = message.reasoning


def _with_unknown_fields(message: Message, source: Raw) -> dict[str, object]:
    unknown = {
        name: value
        for name, value in decode(dict[str, Raw], source).items()
        if name not in Message.__struct_fields__ and value != Raw(b"null")
    }
    known: dict[str, object] = msgspec.to_builtins(message)
    return known | unknown


def _take_prefix(messages: list[Message]) -> str:
    last = messages[-1]
    if len(messages) == 1 or last.role != "assistant" or last.tool_calls:
        raise invalid(
            "messages", "Only an assistant's text that follows another message can be continued."
        )
    return _text(messages.pop())


def check_url(url: str, param: str, may_fetch: bool) -> str:
    """An engine opens any URL that it is given, with the rights and network of this machine."""
    if url.startswith("data:"):
        return url
    if not url[:8].lower().startswith(("http://", "https://")):
        raise invalid(param, "Expected a data: URL. Files and other schemes are never opened.")
    if not may_fetch:
        raise invalid(
            param, "URLs are not fetched. Send a data: URL, or set `server.fetch_images: true`."
        )
    return url


def check_base64(data: str, param: str) -> str:
    """Some engines take a URL where the format has base64."""
    if not _BASE64.fullmatch(data):
        raise invalid(param, "Expected base64.")
    return data
