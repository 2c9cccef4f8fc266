"""Bodies that are not plain JSON in UTF-8: compressed ones, and those with broken characters."""

import asyncio
import re
import sys
import zlib
from collections.abc import AsyncIterator, Callable
from typing import Protocol

from starlette.types import Message, Receive

from gateway.errors import Code, GatewayError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_PIECE_BYTES = 2**16  # Well under a millisecond's work, after which other requests get their turn.
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS

_NEVER_DECODED = "\ud800"  # No UTF-8 gives this character.
_HIGH, _LOW = "[89abAB][0-9a-fA-F]{2}", "[c-fC-F][0-9a-fA-F]{2}"
_HALF_PAIR = re.compile(rf"\\u[dD](?:{_HIGH}(?!\\u[dD]{_LOW})|(?<!\\u[dD]{_HIGH}\\u[dD]){_LOW})")


def with_whole_characters(body: bytes) -> bytes:
    """JSON with U+FFFD for each byte that is not UTF-8, and each half of a surrogate pair."""
    # Escaped backslashes are set aside, lest one be taken for the start of an escape.
    text = body.decode(errors="replace").replace(r"\\", _NEVER_DECODED)
    return _HALF_PAIR.sub("\ufffd", text).replace(_NEVER_DECODED, r"\\").encode()


class _Decompressor(Protocol):
    @property
    def eof(self) -> bool: ...
    @property
    def unused_data(self) -> bytes: ...
    def decompress(self, data: bytes, /, max_length: int) -> bytes: ...


class _Inflater:
    """zlib's decompressor, made to keep the input that it has not reached, as zstd's does."""

    def __init__(self) -> None:
        self._zlib = zlib.decompressobj(_GZIP_OR_ZLIB)
        self.eof, self.unused_data = False, b""

    def decompress(self, data: bytes, /, max_length: int) -> bytes:
        piece = self._zlib.decompress(self._zlib.unconsumed_tail + data, max_length)
        self.eof, self.unused_data = self._zlib.eof, self._zlib.unused_data
        return piece


_DECOMPRESSORS: dict[str, Callable[[], _Decompressor]] = {
    "gzip": _Inflater,
    "x-gzip": _Inflater,
    "deflate": _Inflater,
    "zstd": zstd.ZstdDecompressor,
}


def unpacking(receive: Receive, encoding: str) -> Receive:
    """Gives the body unpacked, in small pieces, so that its reader's limits hold as they are."""
    if encoding not in _DECOMPRESSORS:
        raise GatewayError(
            Code.INVALID_REQUEST,
            f"A body encoded as `{encoding[:100]}` cannot be read. "
            "Send plain JSON, or compress it once with gzip, deflate or zstd.",
        )
    return _unpacked(receive, encoding).__anext__


async def _unpacked(receive: Receive, encoding: str) -> AsyncIterator[Message]:
    stream = _DECOMPRESSORS[encoding]()
    while (message := await receive())["type"] == "http.request":
        packed, more = message.get("body", b""), False
        while packed or more:
            if stream.eof:  # Both formats allow one stream after another.
                stream = _DECOMPRESSORS[encoding]()
            try:
                piece = stream.decompress(packed, _PIECE_BYTES)
            except (zlib.error, zstd.ZstdError) as error:
                raise _damaged(encoding, str(error)) from None
            packed, more = stream.unused_data, len(piece) == _PIECE_BYTES and not stream.eof
            yield {"type": "http.request", "body": piece, "more_body": True}
            await asyncio.sleep(0)
        if not message.get("more_body"):
            if not stream.eof:
                raise _damaged(encoding, "it ends early")
            message = {"type": "http.request"}
            break
    yield message


def _damaged(encoding: str, cause: str) -> GatewayError:
    return GatewayError(
        Code.INVALID_REQUEST,
        f"The request body is not valid {encoding}, which its Content-Encoding says: {cause}.",
    )
