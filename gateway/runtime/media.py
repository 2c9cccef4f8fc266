"""Makes a history's images fit for any engine, and puts notes where media cannot be read."""

import asyncio
import base64
import hashlib
import io
from collections import OrderedDict
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from string import ascii_letters, digits
from typing import Any

from engines.errors import Refused
from engines.offload import if_large
from engines.own_trouble import doing_own_work
from engines.templates.history import MEDIA, Messages, content_of, note_for, parts_of

MAX_PIXELS = 64 * 2**20  # More than a 50-megapixel camera gives. Decoded, it is 256 MiB.
MAX_REQUEST_PIXELS = 8 * MAX_PIXELS  # A few seconds of work; 250 screenshots fill any context.

# Pillow knows many more, and opens some of those by running other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "GIF", "BMP", "TIFF")
_READ_BY_ALL = {"PNG": "data:image/png;base64,", "JPEG": "data:image/jpeg;base64,"}
_MOST_PNG_PIXELS = 4 * 2**20  # A 1440p screenshot. A photograph would take seconds, and 20 MB.
_ORIENTATION = 0x0112  # The EXIF tag, which llama.cpp ignores.
_REMEMBERED = 4096
_SLICE_BYTES = 3 * 2**18  # Base64 takes bytes in threes.
_NOT_DIGITS = bytes(set(range(256)) - set(f"{ascii_letters}{digits}+/".encode()))

_decoders = ThreadPoolExecutor(2, thread_name_prefix="images")  # This bounds their memory.
_unchanged: OrderedDict[bytes, None] = OrderedDict()
"""Digests of images that need no change, since a client sends each again on every turn."""


class _Unreadable(Exception):
    pass


class Media:
    """The media of one history. What the user has just sent may be refused; the rest gives way."""

    def __init__(self, messages: Messages, *, refusable: bool) -> None:
        """`refusable` is true if the last message that is not a system's is the user's newest."""
        self.messages = list(messages)
        self.replaced: set[str] = set()
        spoken = [at for at, message in enumerate(messages) if message["role"] != "system"]
        self._newest = spoken[-1] if refusable and spoken else None
        self._pixels = 0

    def leave_out(self, kinds: Collection[str]) -> None:
        """Put notes in place of these kinds of media, except in the newest message."""
        for at, message in enumerate(self.messages):
            if at != self._newest and not isinstance(message["content"], str):
                parts = [
                    self._note(kind) if (kind := MEDIA.get(p["type"], "")) in kinds else p
                    for p in message["content"]
                ]
                self.messages[at] = message | {"content": content_of(parts)}

    async def convert_images(self) -> None:
        for at, places in await if_large(self._inline_images):
            parts = list(self.messages[at]["content"])
            for place in places:
                parts[place] = await self._converted(parts[place], at)
            self.messages[at] = self.messages[at] | {"content": await if_large(content_of, parts)}

    def shown_by_user(self) -> Messages:
        """Templates show media only in a user's message, so the rest move to one that follows."""
        messages: Messages = []
        held: list[dict[str, Any]] = []
        for message in self.messages:
            if held and message["role"] == "user":
                message, held = message | {"content": held + parts_of(message)}, []
            elif held and message["role"] == "assistant":
                messages.append({"role": "user", "content": held})
                held = []
            if message["role"] != "user" and not isinstance(message["content"], str):
                held += [part for part in message["content"] if part["type"] != "text"]
                texts = [part for part in message["content"] if part["type"] == "text"]
                message = message | {"content": content_of(texts)}
            messages.append(message)
        return [*messages, {"role": "user", "content": held}] if held else messages

    def _note(self, kind: str) -> dict[str, Any]:
        self.replaced.add(kind)
        return {"type": "text", "text": note_for(kind)}

    def _inline_images(self) -> list[tuple[int, list[int]]]:
        """Each message that has parts, with the places among them of images that are not links."""
        return [
            (at, [place for place, part in enumerate(message["content"]) if _is_inline(part)])
            for at, message in enumerate(self.messages)
            if not isinstance(message["content"], str)
        ]

    async def _converted(self, part: dict[str, Any], at: int) -> dict[str, Any]:
        loop, url = asyncio.get_running_loop(), part["image_url"]["url"]
        try:
            with doing_own_work():
                url = await loop.run_in_executor(_decoders, self._readable, url)
        except _Unreadable as problem:
            if at == self._newest:
                raise Refused(f"An image in the last message cannot be read: {problem}.") from None
            return self._note("image")
        return part | {"image_url": part["image_url"] | {"url": url}}

    def _readable(self, url: str) -> str:
        """The same image as an upright PNG or JPEG, under its true type. Blocks."""
        digest = hashlib.sha256(url.encode()).digest()
        if digest in _unchanged:
            return url
        try:
            readable = self._decode(_from_base64(url))
        except _Unreadable:
            raise
        except Exception:  # A decoder can fail in any way.
            formats = ", ".join(_FORMATS)
            raise _Unreadable(f"it is damaged, or is not base64 of one of {formats}") from None
        if readable == url:
            _unchanged[digest] = None
            if len(_unchanged) > _REMEMBERED:
                _unchanged.popitem(last=False)
        return readable

    def _decode(self, data: bytes) -> str:
        from PIL import Image, ImageOps

        Image.MAX_IMAGE_PIXELS = None  # Its own limit only warns at first, and ours is lower.
        image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
        pixels, format = image.width * image.height, image.format or ""
        if pixels > MAX_PIXELS:
            raise _Unreadable(f"it has over {MAX_PIXELS:,} pixels. Scale it down")
        if self._pixels + pixels > MAX_REQUEST_PIXELS:
            raise _Unreadable(f"the images have over {MAX_REQUEST_PIXELS:,} pixels in all")
        self._pixels += pixels
        image.load()
        if format not in _READ_BY_ALL or image.getexif().get(_ORIENTATION, 1) != 1:
            image = ImageOps.exif_transpose(image)
            if image.has_transparency_data:  # Engines would show what lies under clear pixels.
                image = Image.alpha_composite(
                    Image.new("RGBA", image.size, "white"), image.convert("RGBA")
                )
            format, file = "PNG" if pixels <= _MOST_PNG_PIXELS else "JPEG", io.BytesIO()
            image.convert("RGB").save(file, format, compress_level=1, quality=95)
            data = file.getvalue()
        return _READ_BY_ALL[format] + _to_base64(data)


def _is_inline(part: dict[str, Any]) -> bool:
    return bool(part["type"] == "image_url" and part["image_url"]["url"].startswith("data:"))


def _from_base64(url: str) -> bytes:
    """A slice at a time, since a call holds the GIL. It may have line breaks, or no padding."""
    pieces, held = [], b""
    for start in range(url.find(",") + 1 or len(url), len(url), _SLICE_BYTES):
        text = held + url[start : start + _SLICE_BYTES].encode("ascii").translate(None, _NOT_DIGITS)
        whole = len(text) - len(text) % 4
        pieces.append(base64.b64decode(text[:whole]))
        held = text[whole:]
    return b"".join([*pieces, base64.b64decode(held + b"==")])


def _to_base64(data: bytes) -> str:
    starts = range(0, len(data), _SLICE_BYTES)
    return "".join(base64.b64encode(data[at : at + _SLICE_BYTES]).decode() for at in starts)
