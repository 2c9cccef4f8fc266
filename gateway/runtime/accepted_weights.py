"""Remembers which weights each embedding model has served, so that others need a reload.

Vectors from different weights cannot be compared, and a client that mixes them in an index gets
no error, only bad matches. The record is kept on disk, since a gateway may restart unattended.
"""

import logging
from contextlib import suppress
from pathlib import Path

import msgspec

from engines.atomic import write_atomically
from engines.folders import state_dir
from engines.spec import Spec
from engines.weights import locate
from engines.weights.base import fingerprint
from engines.weights.stamps import stamps_of

log = logging.getLogger(__name__)


class _Record(msgspec.Struct, frozen=True):
    stamp: str
    """Changes when a file is so much as touched."""
    digest: str
    """Changes only with the files' contents."""


class AcceptedWeights:
    """Every method blocks, and raises `BadWeights` if the weights cannot be read."""

    def __init__(self) -> None:
        self._records: dict[Path, _Record] = {}
        """The files' contents, which a full disk must not lose."""
        self._digests: dict[str, str] = {}
        """By stamp, since each takes a read of all the weights."""

    def differ(self, spec: Spec) -> bool:
        """True if the model has served other weights from the same path or hub reference."""
        accepted = self._load(spec)
        return accepted is not None and accepted.digest != self._present(spec).digest

    def accept(self, spec: Spec, *, replacing: bool) -> None:
        accepted = self._load(spec)
        present = self._present(spec)
        if present != accepted and (replacing or not self.differ(spec)):
            self._records[file := _file(spec)] = present
            try:
                write_atomically(file, msgspec.json.encode(present))
            except OSError as error:
                log.warning("Cannot store %s: %s", file, error.strerror)

    def _load(self, spec: Spec) -> _Record | None:
        if (file := _file(spec)) not in self._records:
            with suppress(OSError, msgspec.DecodeError):
                self._records[file] = stored = msgspec.json.decode(file.read_bytes(), type=_Record)
                self._digests[stored.stamp] = stored.digest
        return self._records.get(file)

    def _present(self, spec: Spec) -> _Record:
        parts = list(map(locate, _sources(spec)))
        stamp = fingerprint([weights.identity for weights in parts], stamps_of(spec))
        if stamp not in self._digests:
            digests = [weights.digest(name) for weights in parts for name in weights.files]
            self._digests[stamp] = fingerprint(digests)
        return _Record(stamp, self._digests[stamp])


def _sources(spec: Spec) -> list[str]:
    return [*filter(None, [spec.weights]), *spec.lora.values()]


def _file(spec: Spec) -> Path:
    return state_dir() / "embeddings" / f"{fingerprint(spec.model, _sources(spec))}.v1.json"
