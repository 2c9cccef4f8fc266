"""Tells whether the files on this machine that a variant loads have changed. All of it blocks."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from engines.errors import BadWeights
from engines.spec import Spec
from engines.weights import locate


@dataclass(frozen=True)
class Stamp:
    size: int
    modified_ns: int
    changed_ns: int
    """A copy can preserve the time of modification, but not this."""
    inode: int = field(compare=False, repr=False)  # Some network file systems make them up.

    def overwrites(self, old: "Stamp | None") -> bool:
        """True if that file was written to in place, so that a program which maps it sees this."""
        return old is not None and old.inode == self.inode and old.modified_ns != self.modified_ns


Stamps: TypeAlias = Mapping[Path, Stamp | None]
"""`None` for a file that is missing."""


def stamps_of(spec: Spec) -> Stamps:
    """The hub's files are left out, since one of those never changes under its path."""
    paths = [*_paths(spec.mmproj, projector=True)]
    for source in (spec.weights, spec.draft, *spec.lora.values()):
        paths += _paths(source)
    return stamp([*paths, *([Path(spec.chat_template)] if spec.chat_template else [])])


def stamp(paths: Iterable[Path]) -> Stamps:
    return {path: _stamp(path) for path in paths}


def _stamp(path: Path) -> Stamp | None:
    try:
        stat = path.stat()
    except OSError:
        return None
    return Stamp(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)


def _paths(source: str | None, *, projector: bool = False) -> Iterator[Path]:
    if source and Path(source).is_absolute():
        try:
            yield from locate(source, projector=projector).paths
        except BadWeights:
            yield Path(source)
