"""Keeps what headers say from one run to the next, since a large vocabulary takes 0.1 s to pass."""

from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec

from engines import headers
from engines.atomic import write_atomically
from engines.folders import cache_dir
from engines.model_info import ModelInfo
from engines.weights import Weights
from engines.weights.base import fingerprint
from engines.weights.stamps import stamp


class _Stored(msgspec.Struct):
    parser: str
    infos: dict[str, ModelInfo]


class HeaderIndex:
    """The headers of one collection of weights. It is only a cache, so its own faults pass."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._stored: dict[str, ModelInfo] = {}
        self._read: dict[str, ModelInfo] = {}
        with suppress(OSError, msgspec.DecodeError):
            stored = msgspec.json.decode(file.read_bytes(), type=_Stored)
            self._stored = stored.infos if stored.parser == _parser() else {}

    def read(self, weights: Weights) -> ModelInfo:
        """As `read_model_info`, which afterwards knows these weights too."""
        key = fingerprint(weights.identity, list(stamp(weights.paths).values()))
        if info := self._stored.get(key) or self._read.get(key):
            headers.known[weights.identity] = info
        else:
            headers.known.pop(weights.identity, None)
        self._read[key] = headers.read_model_info(weights.original)
        return headers.read_model_info(weights)

    def save(self) -> None:
        """Keep only what has been read since the last save."""
        before, self._stored, self._read = self._stored, self._read, {}
        if before.keys() != self._stored.keys():
            with suppress(OSError):
                write_atomically(self._file, msgspec.json.encode(_Stored(_parser(), self._stored)))


def index_of(collection: Path) -> HeaderIndex:
    return _index(cache_dir() / "headers" / f"{fingerprint(str(collection))}.v1.json")


_index = cache(HeaderIndex)


@cache
def _parser() -> str:
    """Another release may understand the same header better."""
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return fingerprint([file.read_bytes() for file in sources], list(ModelInfo.__annotations__))
