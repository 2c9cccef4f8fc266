"""Weights that are on this machine already."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from engines.errors import BadWeights
from engines.progress import Progress
from engines.weights.base import Weights, fingerprint
from engines.weights.choice import (
    choose,
    is_gguf_name,
    model_name,
    quant_of,
    require_one_model,
    require_shards,
    shards_of,
)


@dataclass(frozen=True, kw_only=True)
class LocalWeights(Weights):
    folder: Path

    @property
    def paths(self) -> list[Path]:
        return [self.folder / name for name in self.files]

    def open(self, name: str) -> BinaryIO:
        try:
            return (self.folder / name).open("rb")
        except OSError as error:
            raise BadWeights(f"{self.folder / name} cannot be read: {error.strerror}.") from error

    def fetch(self, progress: Progress, *, tensors: bool = True) -> Path:
        return self._entry_point(self.folder)

    def ggufs_nearby(self) -> Collection[str]:
        place = self._entry_point(self.folder).parent
        # A large model's shards are published in a folder such as Q4_K_M, below its projector.
        places = [
            place,
            *([place.parent] if quant_of(place.name) and not model_name(place.name) else []),
        ]
        paths = (path for each in places for path in each.glob("*") if is_gguf_name(path.name))
        return [os.path.relpath(path, self.folder) for path in paths if path.is_file()]

    def nearby(self, shards: list[str]) -> Weights:
        return locate_on_disk(path := os.path.normpath(self.folder / shards[0]), Path(path), False)


def locate_on_disk(source: str, path: Path, projector: bool, quant: str | None = None) -> Weights:
    folder = path if path.is_dir() else path.parent
    if path.is_dir() or path.suffix == ".safetensors" or path.name == "config.json":
        sizes = _sizes(folder)
        files = choose(source, sizes, quant, projector)
        is_gguf = is_gguf_name(next(iter(files)))
        if is_gguf and not quant:
            require_one_model(source, list(filter(is_gguf_name, sizes)))
    elif path.is_file() and (is_gguf_name(path.name) or _begins_as_gguf(path)):
        shards = shards_of(path.name)
        require_shards(source, shards, {name for name in shards if (folder / name).is_file()})
        files = {name: (folder / name).stat().st_size for name in shards}
        is_gguf = True
    else:
        raise BadWeights(f"{source} is not a GGUF file. For safetensors, name the model's folder.")
    stamps = [(folder / name).stat().st_mtime_ns for name in files]
    return LocalWeights(
        source=source,
        identity=fingerprint(str(folder.resolve()), files, stamps),
        files=files,
        is_gguf=is_gguf,
        quantise=quant.upper() if quant and not is_gguf else None,
        folder=folder,
    )


def _sizes(folder: Path) -> dict[str, int]:
    """Two levels are all that any layout uses, and the folder may be somebody's whole home."""
    paths = [*folder.iterdir(), *folder.glob("[!.]*/*")]
    return {str(path.relative_to(folder)): path.stat().st_size for path in paths if path.is_file()}


def _begins_as_gguf(path: Path) -> bool:
    """Ollama's files have a digest for a name."""
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"
