"""The parts that a message's content may have."""

from typing import Annotated, TypeAlias

import msgspec
from msgspec import Meta, Struct

from gateway.api.media import check_base64, check_url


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


def checked(part: Part, param: str, may_fetch: bool) -> Part:
    """A part is rebuilt from its known fields, so that no URL can ride along in another."""
    match part:
        case RefusalPart():
            return TextPart(part.text)
        case SoundPart():
            check_base64(part.input_audio.data, f"{param}.input_audio.data")
        case ImagePart() | VideoPart() | AudioPart():
            part.link = Link(part.link) if isinstance(part.link, str) else part.link
            check_url(part.link.url, f"{param}.{part.__struct_config__.tag}.url", may_fetch)
    return part
