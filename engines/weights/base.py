"""The interface to a set of weights, and the check for disk space before writing any."""

import hashlib
import shutil
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO, Self, cast

from engines.errors import BadWeights
from engines.progress import Progress
from engines.sizing import format_bytes


@dataclass(frozen=True, kw_only=True)
class Weights(ABC):
    source: str
    """As the user gave it."""
    identity: str
    """Changes whenever the files do, and not when they are downloaded."""
    files: Mapping[str, int]
    """Bytes by relative name. For GGUF, just the chosen file's shards, in order."""
    is_gguf: bool
    quantise: str | None = None
    """The GGUF quantisation to make of these safetensors, as `:Q4_K_M` asks."""

    @property
    def original(self) -> Self:
        """The same files, as they are."""
        return replace(self, quantise=None)

    @property
    @abstractmethod
    def paths(self) -> list[Path]:
        """Where each of `files` is, or will be once it is downloaded."""

    @abstractmethod
    def open(self, name: str) -> BinaryIO:
        """One of `files`, seekable. While it is on the hub, only what is read is fetched."""

    @abstractmethod
    def fetch(self, progress: Progress, *, tensors: bool = True) -> Path:
        """The first GGUF shard or else the folder, downloaded if need be. Blocks.

        Without `tensors`, only the configuration and tokenizer are sure to be there.
        """

    @abstractmethod
    def ggufs_nearby(self) -> Collection[str]:
        """The GGUF files in the same folder or repository, these included. Blocks."""

    @abstractmethod
    def nearby(self, shards: list[str]) -> "Weights":
        """Other weights among `ggufs_nearby`."""

    def digest(self, name: str) -> str:
        """The SHA-256 of one of `files`. Blocks for as long as it takes to read."""
        with self.open(name) as file:
            return hashlib.file_digest(cast("BufferedReader", file), "sha256").hexdigest()

    def _entry_point(self, folder: Path) -> Path:
        return folder / next(iter(self.files)) if self.is_gguf else folder


def fingerprint(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def require_space(folder: Path, needed_bytes: int, work: str, variable: str) -> None:
    """`variable` is the one with which the user can move `folder`, which may not exist yet."""
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if (free_bytes := shutil.disk_usage(nearest).free) < needed_bytes:
        raise BadWeights(
            f"{work} needs {format_bytes(needed_bytes)}, and {nearest} has "
            f"{format_bytes(free_bytes)} free. Make room, or set {variable} to a folder on "
            "another disk."
        )
