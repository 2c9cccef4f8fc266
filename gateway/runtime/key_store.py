"""Keeps what API keys have used, from one run to the next. The file holds no key."""

import logging
from contextlib import suppress

import msgspec
from msgspec import Struct

from engines.atomic import locked, write_atomically
from engines.folders import state_dir
from engines.progress import Progress

log = logging.getLogger(__name__)

FORMAT = 1


class Counts(Struct):
    """All that the keys of one name have ever used. Each number only grows."""

    requests: dict[str, int] = {}
    """By outcome."""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0


class Spent(Struct):
    """What counts against one key's limits. Times are in Unix seconds."""

    since: float = 0.0
    """When its quota's latest period began."""
    tokens: int = 0
    requests: list[tuple[float, int]] = []
    """Those that count against its `rate`, in runs: when the last began, and how many."""


class KeyUsage(Struct):
    counts: dict[str, Counts] = {}
    """By the name of the key, so that they go on when a key is replaced."""
    spent: dict[str, Spent] = {}
    """By a hash of the key, so that neither renaming nor reordering keys resets a limit."""


class _Header(Struct):
    format: int


class _LaterFormat(Exception):
    pass


class KeyStore:
    """Every method blocks. Limits hold in memory without the file, so problems raise nothing."""

    def __init__(self) -> None:
        self.file = state_dir() / "keys" / "usage.json"
        self.problem = ""
        """Why the file cannot be used, until it has been written again."""

    def load(self) -> KeyUsage:
        try:
            return self._read()
        except (OSError, _LaterFormat) as error:
            self._report(error)
            return KeyUsage()

    def save(self, earlier: KeyUsage, changed: KeyUsage) -> bool:
        """Other entries are kept, since another gateway may share the folder.

        The `earlier` ones fill in for any that the file has lost, by damage or deletion.
        """
        try:
            self.file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with locked(self.file.with_suffix(".lock"), Progress()):
                stored = self._read()
                counts = earlier.counts | stored.counts | changed.counts
                spent = earlier.spent | stored.spent | changed.spent
                whole = {"format": FORMAT, "counts": counts, "spent": spent}
                write_atomically(self.file, msgspec.json.encode(whole))
        except (OSError, _LaterFormat) as error:
            self._report(error)
            return False
        self.problem = ""
        return True

    def _read(self) -> KeyUsage:
        try:
            data = self.file.read_bytes()
            if msgspec.json.decode(data, type=_Header).format > FORMAT:
                raise _LaterFormat("it is from a later Gearshift")
            return msgspec.json.decode(data, type=KeyUsage)
        except FileNotFoundError:
            pass
        except (ValueError, msgspec.DecodeError) as error:
            aside = self.file.with_suffix(".damaged")
            log.warning("The keys' use is damaged (%s), and is set aside as %s", error, aside)
            with suppress(OSError):
                self.file.replace(aside)
        return KeyUsage()

    def _report(self, error: Exception) -> None:
        """Once, and not at every try."""
        cause = getattr(error, "strerror", None) or error
        problem = f"Cannot use {self.file}: {cause}. A restart will reset keys' limits."
        if problem != self.problem:
            log.warning("%s", problem)
        self.problem = problem
