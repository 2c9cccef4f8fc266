"""Weights on the Hugging Face hub, kept in the cache that its other clients share."""

import io
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import BinaryIO

from msgspec import structs

from engines.atomic import locked, write_atomically
from engines.errors import BadWeights
from engines.progress import Progress
from engines.weights.base import Weights, fingerprint, require_space
from engines.weights.choice import is_gguf_name
from engines.weights.listing import (
    HubFile,
    Patience,
    RateLimited,
    RepoListing,
    cache_listing,
    cached_listing,
    fetch_listing,
)
from engines.weights.local import locate_on_disk
from engines.weights.reference import Reference
from engines.weights.transfer import RangeReader, RemoteFile, partial_of

# A GGUF header is up to 10 MB of vocabulary, read a few bytes at a time.
_READ_AHEAD_BYTES = 2 << 20


@dataclass(frozen=True, kw_only=True)
class HubWeights(Weights):
    reference: Reference
    listing: RepoListing

    @property
    def paths(self) -> list[Path]:
        return [self._snapshot / name for name in self.files]

    @property
    def cache_paths(self) -> list[Path]:
        """Everything that downloading `files` makes, even if it is interrupted."""
        stores = list(map(self._store, self.files))
        return [*self.paths, *stores, *map(partial_of, stores)]

    def open(self, name: str) -> BinaryIO:
        if name not in self.files:
            raise BadWeights(f"{self.source} has no file {name}.")
        if self.has(name):
            return (self._snapshot / name).open("rb")
        return io.BufferedReader(RangeReader(self._remote(name)), _READ_AHEAD_BYTES)

    def fetch(self, progress: Progress, *, tensors: bool = True) -> Path:
        wanted = [name for name in self.files if tensors or not name.endswith(".safetensors")]
        if missing := [name for name in wanted if not self.has(name)]:
            try:
                self._download(missing, progress)
            except OSError as error:
                raise BadWeights(
                    f"Could not save {self.source}: {error}. HF_HOME can name another folder for "
                    "downloads."
                ) from error
        return self._entry_point(self._snapshot)

    def ggufs_nearby(self) -> Collection[str]:
        return self._ggufs.keys()

    def nearby(self, shards: list[str]) -> "HubWeights":
        listing = structs.replace(self.listing, files={name: self._ggufs[name] for name in shards})
        return _weights(replace(self.reference, quant=shards[0]), listing)

    def digest(self, name: str) -> str:
        return self.listing.files[name].sha256 or super().digest(name)

    def has(self, name: str) -> bool:
        return _size(self._snapshot / name) == self.files[name]

    def pin(self) -> str:
        """A reference that means these very files, whatever is published later."""
        pinned = replace(self.reference, revision=self.listing.commit)
        cache_listing(pinned, False, self.listing)
        return str(pinned)

    def remember(self) -> None:
        """From now on, the reference means these files. Other clients keep a revision they have.

        Offline they find theirs by its ref, which would go when these files are removed.
        """
        cache_listing(self.reference, False, self.listing)
        if not (self._folder / "refs" / (self.reference.revision or "main")).exists():
            self._write_ref()

    @property
    def _ggufs(self) -> Mapping[str, HubFile]:
        known = self.listing.ggufs
        return _complete_record(self.reference, self.listing.commit) if known is None else known

    @property
    def _folder(self) -> Path:
        return _repo_folder(self.reference)

    @property
    def _snapshot(self) -> Path:
        return self._folder / "snapshots" / self.listing.commit

    def _remote(self, name: str) -> RemoteFile:
        return RemoteFile(self.reference, self.listing.commit, name, self.listing.files[name])

    def _store(self, name: str) -> Path:
        """A large file is stored by its digest, so that revisions share it."""
        digest = self.listing.files[name].sha256
        return self._folder / "blobs" / digest if digest else self._snapshot / name

    def _download(self, names: list[str], progress: Progress) -> None:
        total_bytes = sum(self.files[name] for name in names)
        held_bytes = sum(
            max(0, _size(path), _size(partial_of(path))) for path in map(self._store, names)
        )
        require_space(
            self._folder, total_bytes - held_bytes, f"Downloading {self.source}", "HF_HOME"
        )
        title = Path(names[0]).name if self.is_gguf else self.source
        with progress.step(f"Downloading {title}", total_bytes) as advance:
            for name in names:
                self._download_file(name, advance, progress)
        self._write_ref()

    def _write_ref(self) -> None:
        revision = self.reference.revision or "main"
        if revision != self.listing.commit:
            write_atomically(self._folder / "refs" / revision, self.listing.commit.encode())

    def _download_file(self, name: str, advance: Callable[[int], None], progress: Progress) -> None:
        file, store, entry = self.listing.files[name], self._store(name), self._snapshot / name
        locks = self._folder.parent / ".locks" / self._folder.name
        with locked(locks / f"{file.sha256 or fingerprint(name)}.lock", progress):
            store.parent.mkdir(parents=True, exist_ok=True)
            if _size(store) == file.size:
                advance(file.size)
            else:
                self._remote(name).download(store, advance)
            if not self.has(name):
                entry.parent.mkdir(parents=True, exist_ok=True)
                entry.unlink(missing_ok=True)
                entry.symlink_to(os.path.relpath(store, entry.parent))


def locate_on_hub(reference: Reference, projector: bool) -> Weights:
    """A reference that is fully downloaded is resolved offline, and never updated unasked."""
    # A commit's files never change, so the hub has nothing to add about those.
    if (weights := remembered(reference, projector)) and (
        reference.revision == weights.listing.commit or all(map(weights.has, weights.files))
    ):
        return weights
    ask = partial(fetch_listing, reference, projector)
    try:
        listing = ask()
    except BadWeights as error:
        if found := _left_by_another_client(reference, projector):
            return found
        if not isinstance(error, RateLimited):
            raise
        (patience := Patience()).wait(error)
        listing = patience.call(ask)
    cache_listing(reference, projector, listing)
    return _weights(reference, listing)


def latest_on_hub(reference: Reference, *, or_downloaded: bool) -> HubWeights:
    """What the reference means today. This changes nothing, so `locate` still gives the old."""
    try:
        return _weights(reference, Patience().call(partial(fetch_listing, reference, False)))
    except BadWeights:
        weights = remembered(reference, projector=False)
        if or_downloaded and weights and all(map(weights.has, weights.files)):
            return weights
        raise


def remembered(reference: Reference, projector: bool) -> HubWeights | None:
    """What the reference meant when the hub was last asked, downloaded or not."""
    listing = cached_listing(reference, projector)
    return _weights(reference, listing) if listing else None


@cache
def _complete_record(reference: Reference, commit: str) -> Mapping[str, HubFile]:
    """Add the repository's GGUF files to an older record. Offline, that waits for the next run."""
    try:
        listing = fetch_listing(replace(reference, revision=commit), projector=False)
    except BadWeights:
        return {}
    if record := cached_listing(reference, projector=False):
        cache_listing(reference, False, structs.replace(record, ggufs=listing.ggufs))
    return listing.ggufs or {}


def _weights(reference: Reference, listing: RepoListing) -> HubWeights:
    is_gguf = is_gguf_name(next(iter(listing.files)))
    is_pinned = reference.revision == listing.commit
    return HubWeights(
        source=str(replace(reference, revision=listing.commit[:8]) if is_pinned else reference),
        identity=fingerprint(listing.files),
        files={name: file.size for name, file in listing.files.items()},
        is_gguf=is_gguf,
        quantise=reference.quant.upper() if reference.quant and not is_gguf else None,
        reference=reference,
        listing=listing,
    )


def _left_by_another_client(reference: Reference, projector: bool) -> Weights | None:
    """What `hf download` or vLLM has saved can serve while the hub does not answer."""
    folder, revision = _repo_folder(reference), reference.revision or "main"
    try:
        ref = folder / "refs" / revision
        snapshot = folder / "snapshots" / (ref.read_text().strip() if ref.exists() else revision)
        if snapshot.is_dir():
            return locate_on_disk(str(reference), snapshot, projector, reference.quant)
    except (OSError, BadWeights):
        pass
    return None


def _repo_folder(reference: Reference) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).absolute() / f"models--{reference.repo.replace('/', '--')}"


def _size(path: Path) -> int:
    """-1 for a file that is absent, which an empty one is not."""
    return path.stat().st_size if path.is_file() else -1
