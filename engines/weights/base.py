"""The interface to a set of weights, and the check for disk space before writing any."""

import hashlib
import shutil
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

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

    @abstractmethod
    def open(self, name: str) -> BinaryIO:
        """One of `files`, seekable. While it is on the hub, only what is read is fetched."""

    @abstractmethod
    def fetch(self, progress: Progress, *, tensors: bool = True) -> Path:
        """The first GGUF shard or else the folder, downloaded if need be. Blocks.

        Without `tensors`, only the configuration and tokenizer are sure to be there.
        """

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
