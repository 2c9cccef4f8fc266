"""What the rest of Gearshift knows of a set of weights."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from engines.progress import Progress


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
