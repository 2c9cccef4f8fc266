"""What a set of weights takes on this machine's disk, and how to delete that. All offline."""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from engines.atomic import unseal
from engines.errors import BadWeights
from engines.llamacpp.conversions import conversions_of
from engines.weights import Weights, locate
from engines.weights.choice import projectors_among
from engines.weights.hub import HubWeights, remembered
from engines.weights.reference import Reference

# Gearshift fetches none of these. `hf download` of a whole repository does.
_FETCHED_BY_OTHERS = (".gitattributes", "README.md")


@dataclass(frozen=True)
class Stored:
    """Paths where files are, or would be once the weights had been served."""

    in_place: frozenset[Path] = frozenset()
    downloads: frozenset[Path] = frozenset()
    conversions: frozenset[Path] = frozenset()

    @property
    def paths(self) -> frozenset[Path]:
        return self.in_place | self.downloads | self.conversions


def stored_for(source: str) -> Stored:
    """Empty for weights that cannot be found."""
    with suppress(BadWeights):
        if Path(source).is_absolute():
            weights = locate(source)
            return Stored(in_place=frozenset(weights.paths), conversions=_conversions(weights))
        if reference := Reference.parse(source):
            found = filter(None, (remembered(reference, projector) for projector in (False, True)))
            if parts := list(found):
                downloads = frozenset(path for part in parts for path in _downloads(part))
                return Stored(downloads=downloads, conversions=_conversions(parts[0]))
    return Stored()


def _conversions(weights: Weights) -> frozenset[Path]:
    return frozenset(conversions_of(weights))


def _downloads(weights: HubWeights) -> list[Path]:
    projectors = projectors_among(weights.listing.ggufs or {}) if weights.is_gguf else []
    parts = [weights, *(weights.nearby([name]) for name in projectors)]
    return [path for part in parts for path in part.cache_paths]


def bytes_in(path: Path) -> int:
    """Of a file, or of the files in a folder. A link counts for nothing."""
    with suppress(OSError):
        if not path.is_symlink():
            return sum(map(bytes_in, path.iterdir())) if path.is_dir() else path.stat().st_size
    return 0


def taken_by_another_client(path: Path) -> bool:
    """True if, since this was downloaded, another client of the hub has asked for its revision."""
    if (repo := _repo_of(path)) is None:
        return False
    for link in _links_to(path.resolve(), repo):
        commit = link.relative_to(repo / "snapshots").parts[0]
        # transformers and vLLM leave the last, for each file that they looked for in vain.
        signs = [repo / "snapshots" / commit / name for name in _FETCHED_BY_OTHERS]
        for sign in filter(os.path.lexists, [*signs, repo / ".no_exist" / commit]):
            if sign.lstat().st_mtime_ns >= link.lstat().st_mtime_ns:
                return True
    return False


def delete(path: Path) -> bool:
    """False, and it stays, unless it is a conversion or a download that no snapshot links to."""
    if path.parent.name == "converted" and not path.is_symlink():
        unseal(path)
        shutil.rmtree(path)
        return True
    repo = _repo_of(path)
    if not repo or (path.parent == repo / "blobs" and _links_to(path.resolve(), repo)):
        return False
    path.unlink(missing_ok=True)
    return True


def tidy_after(deleted: Iterable[Path]) -> None:
    for repo in filter(None, set(map(_repo_of, deleted))):
        if not any(repo.glob("blobs/*.incomplete")):  # A download has made its folders already.
            _tidy(repo)


def _repo_of(path: Path) -> Path | None:
    return next((folder for folder in path.parents if folder.name.startswith("models--")), None)


def _links_to(file: Path, repo: Path) -> list[Path]:
    return [entry for entry in (repo / "snapshots").rglob("*") if entry.resolve() == file]


def _tidy(repo: Path) -> None:
    """The hub's own tools call a cache damaged if it has a ref to no snapshot."""
    for folder in sorted((repo / "snapshots").rglob("*"), reverse=True):
        with suppress(OSError):
            folder.rmdir()
    for ref in filter(Path.is_file, list((repo / "refs").rglob("*"))):
        if not (repo / "snapshots" / ref.read_text(errors="replace").strip()).exists():
            ref.unlink()
    if all(path.is_dir() for path in repo.rglob("*")):
        shutil.rmtree(repo, ignore_errors=True)
