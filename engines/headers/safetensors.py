"""The header of one safetensors file, read in bounded time and memory."""

from typing import Annotated, BinaryIO, NamedTuple

import msgspec

from engines.headers.fields import Damaged

_MOST_HEADER_BYTES = 32 * 2**20  # room for 250,000 tensors, more than any whole model has


class Tensor(NamedTuple):
    dtype: str
    size_bytes: int
    offset: int
    """From the start of the file."""
    shape: tuple[int, ...] = ()


class _Entry(msgspec.Struct):
    dtype: str
    data_offsets: tuple[int, int]
    shape: tuple[Annotated[int, msgspec.Meta(ge=0, lt=2**48)], ...] = ()


_ENTRIES = msgspec.json.Decoder(dict[str, msgspec.Raw])
_ENTRY = msgspec.json.Decoder(_Entry)


def read_header(file: BinaryIO, file_bytes: int) -> dict[str, Tensor]:
    """Raises `Damaged`, also if the file is shorter than its tensors."""
    start = file.read(8)
    if start == b"version ":
        raise Damaged("it is a Git LFS pointer")
    header_bytes = int.from_bytes(start, "little")
    if header_bytes > _MOST_HEADER_BYTES:
        raise Damaged(
            "it is not a safetensors file, or its header is over the limit of "
            f"{_MOST_HEADER_BYTES >> 20} MiB"
        )
    data_bytes = file_bytes - 8 - header_bytes
    if data_bytes < 0:
        raise Damaged(f"it is cut off at {file_bytes:,} bytes, within its header")
    try:
        raw = _ENTRIES.decode(file.read(header_bytes))
        entries = {name: _ENTRY.decode(raw[name]) for name in raw if name != "__metadata__"}
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Damaged(f"its header is not a list of tensors ({error})") from None

    tensors = {}
    for name, entry in entries.items():
        begin, end = entry.data_offsets
        if not 0 <= begin <= end:
            raise Damaged("a tensor ends before it begins")
        if end > data_bytes:
            raise Damaged(f"it is cut off at {file_bytes:,} bytes, before its tensors end")
        tensors[name] = Tensor(entry.dtype, end - begin, 8 + header_bytes + begin, entry.shape)
    return tensors
