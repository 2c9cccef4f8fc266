"""The header of one GGUF file, read in bounded time and memory.

The `gguf` package needs numpy and a whole file on disk, and builds an object for each of a
vocabulary's 400,000 strings. This reads any stream, and steps over them.
"""

import math
import struct
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

from engines.headers.fields import MOST_LAYERS, Damaged
from engines.infill_formats import SIGNS

# Each is several times what the largest published model needs.
_MOST_HEADER_BYTES = 128 * 2**20
_MOST_STRINGS = 4_000_000
_MOST_ENTRIES = 65_536
_MOST_KEPT_NUMBERS = 2**20

# Over the network a read is a round trip, and a header with a large vocabulary is 6 to 12 MiB.
_FIRST_READ_BYTES = 2**18
_READ_BYTES = 8 * 2**20

# As they stand in the file, each after its length.
_INFILL_SIGNS = [struct.pack("<Q", len(sign)) + sign for sign in map(str.encode, SIGNS)]
_MARGIN_BYTES = max(map(len, _INFILL_SIGNS))

_STRING, _ARRAY = 8, 9
_SCALARS = dict(zip([0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12], "BbHhIif?Qqd", strict=True))

# ggml's types: name, weights in a block, bytes in a block.
_TYPES = {
    0: ("F32", 1, 4), 1: ("F16", 1, 2), 2: ("Q4_0", 32, 18), 3: ("Q4_1", 32, 20),
    6: ("Q5_0", 32, 22), 7: ("Q5_1", 32, 24), 8: ("Q8_0", 32, 34), 10: ("Q2_K", 256, 84),
    11: ("Q3_K", 256, 110), 12: ("Q4_K", 256, 144), 13: ("Q5_K", 256, 176),
    14: ("Q6_K", 256, 210), 16: ("IQ2_XXS", 256, 66), 17: ("IQ2_XS", 256, 74),
    18: ("IQ3_XXS", 256, 98), 19: ("IQ1_S", 256, 50), 20: ("IQ4_NL", 32, 18),
    21: ("IQ3_S", 256, 110), 22: ("IQ2_S", 256, 82), 23: ("IQ4_XS", 256, 136),
    24: ("I8", 1, 1), 25: ("I16", 1, 2), 26: ("I32", 1, 4), 27: ("I64", 1, 8), 28: ("F64", 1, 8),
    29: ("IQ1_M", 256, 56), 30: ("BF16", 1, 2), 34: ("TQ1_0", 256, 54), 35: ("TQ2_0", 256, 66),
    39: ("MXFP4", 32, 17),
}  # fmt: skip


class GgufTensor(NamedTuple):
    name: str
    type: str
    size_bytes: int
    shape: tuple[int, ...] = ()
    offset: int = 0
    """From the start of its file."""


class Skipped(NamedTuple):
    """Stands for an array that was too long to be worth keeping."""

    length: int
    infill: bool = False
    """One of its strings is a token that marks a gap to fill."""


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: list[GgufTensor]


def read_header(file: BinaryIO, file_bytes: int, keep: tuple[str, ...] = ()) -> Header:
    """Raises `Damaged`, also if the file is shorter than its tensors.

    Arrays whose keys begin with one of `keep` are read whatever their length: strings as a list,
    and numbers as a `memoryview`.
    """
    cursor = _Cursor(file, file_bytes)
    if (magic := cursor.take(4)) != b"GGUF":
        pointer = magic == b"vers"
        raise Damaged("it is a Git LFS pointer" if pointer else "it is not a GGUF file")
    version, tensor_count, field_count = cursor.unpack("IQQ")
    if version not in (2, 3):
        raise Damaged(f"it is GGUF version {version}, and only little-endian 2 and 3 are known")
    if max(tensor_count, field_count) > _MOST_ENTRIES:
        raise Damaged(f"it claims {tensor_count:,} tensors and {field_count:,} fields")

    keys = (cursor.text() for _ in range(field_count))
    metadata = {key: cursor.value(whole=key.startswith(keep)) for key in keys}
    entries = sorted(_tensor_entry(cursor) for _ in range(tensor_count))
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1:
        raise Damaged("`general.alignment` is not a count")
    data_start = cursor.position + -cursor.position % alignment

    tensors = []
    ends = [*(entry[0] for entry in entries[1:]), file_bytes - data_start]
    for (offset, name, type_id, shape), end in zip(entries, ends, strict=False):
        # A type newer than the table takes up the space before the next tensor.
        type_name, block, block_bytes = _TYPES.get(type_id, (f"type {type_id}", 1, 0))
        size = math.prod(shape) // block * block_bytes or max(0, end - offset)
        if data_start + offset + size > file_bytes:
            raise Damaged(f"it is cut off at {file_bytes:,} bytes, before its tensors end")
        tensors.append(GgufTensor(name, type_name, size, shape, data_start + offset))
    return Header(metadata, tensors)


def _tensor_entry(cursor: "_Cursor") -> tuple[int, str, int, tuple[int, ...]]:
    name = cursor.text()
    (rank,) = cursor.unpack("I")
    if rank > 4:
        raise Damaged(f"a tensor claims {rank:,} dimensions")
    *dimensions, type_id, offset = cursor.unpack(f"{rank}QIQ")
    return offset, name, type_id, tuple(dimensions)


class _Cursor:
    def __init__(self, file: BinaryIO, file_bytes: int) -> None:
        self._file, self._file_bytes = file, file_bytes
        self._buffer, self._start, self._at = b"", 0, 0
        self._strings = self._numbers = 0

    @property
    def position(self) -> int:
        return self._start + self._at

    def take(self, size: int) -> bytes:
        if self._at + size > len(self._buffer):
            self._refill(size)
        self._at += size
        return self._buffer[self._at - size : self._at]

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self.take(struct.calcsize(f"<{layout}")))

    def text(self) -> str:
        return self.take(*self.unpack("Q")).decode(errors="replace")

    def value(self, *, whole: bool) -> Any:
        (kind,) = self.unpack("I")
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY:
            return self.unpack(_scalar(kind))[0]
        (kind, length), infill = self.unpack("IQ"), False
        if kind == _STRING:
            self._strings += length
            if self._strings > _MOST_STRINGS:
                raise Damaged(f"it claims {self._strings:,} strings")
            if whole:
                return [self.text() for _ in range(length)]
            infill = self._skip_strings(length)
        elif whole:
            layout: Any = _scalar(kind)
            return memoryview(self.take(length * struct.calcsize(layout))).cast(layout)
        elif length > MOST_LAYERS or self._numbers > _MOST_KEPT_NUMBERS:
            self._at += length * struct.calcsize(_scalar(kind))
        else:
            self._numbers += length
            return list(self.unpack(f"{length}{_scalar(kind)}"))
        self.take(0)  # checks that the array ended within the file
        return Skipped(length, infill)

    def _skip_strings(self, count: int) -> bool:
        """True if one is a sign of infilling. The margin keeps each whole within one buffer."""
        length_at, found = struct.Struct("<Q").unpack_from, False
        buffer, start, last = self._buffer, self._at, len(self._buffer) - _MARGIN_BYTES
        at = start
        for _ in range(count):
            if at > last:
                found = found or any(buffer.find(sign, start) >= 0 for sign in _INFILL_SIGNS)
                self._at = at
                self._refill(8)
                buffer, start, at, last = self._buffer, 0, 0, len(self._buffer) - _MARGIN_BYTES
            at += 8 + length_at(buffer, at)[0]
        self._at = at
        return found or any(buffer.find(sign, start, at) >= 0 for sign in _INFILL_SIGNS)

    def _refill(self, size: int) -> None:
        start = self.position
        if start + size > self._file_bytes:
            raise Damaged(f"it is cut off at {self._file_bytes:,} bytes, within its header")
        if start + size > _MOST_HEADER_BYTES:
            raise Damaged(f"its header is over the limit of {_MOST_HEADER_BYTES >> 20} MiB")
        self._file.seek(start)
        wanted = max(size, _READ_BYTES if start else _FIRST_READ_BYTES)
        self._buffer = self._file.read(min(wanted, self._file_bytes - start))
        self._start, self._at = start, 0
        if len(self._buffer) < size:
            raise Damaged("it is shorter than it was a moment ago")


def _scalar(kind: int) -> str:
    if kind not in _SCALARS:
        raise Damaged(f"it has a field of the unknown type {kind}")
    return _SCALARS[kind]
