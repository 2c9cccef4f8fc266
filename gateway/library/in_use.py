"""Which files running servers and other programs need, so that a removal leaves those alone."""

import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil
from filelock import FileLock, Timeout

from engines.atomic import write_atomically
from engines.stored import stored_for
from gateway.library.records import library_dir


class _Leased(msgspec.Struct):
    pid: int
    sources: list[str]
    format: int = 1


class Lease:
    """A running server's list of the weights that it may load. It lapses when the server dies."""

    def __init__(self) -> None:
        self._file = library_dir() / "servers" / f"{secrets.token_hex(8)}.json"
        self._lock = FileLock(self._file.with_suffix(".lock"), thread_local=False)
        self._held: list[str] | None = None

    def hold(self, sources: Iterable[str]) -> None:
        """Blocks. Even with no sources, it tells the server's engines from other programs.

        Where the library cannot be written, nothing can be removed from it either.
        """
        if (wanted := sorted(sources)) == self._held:
            return
        with suppress(OSError):
            self._file.parent.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
            write_atomically(self._file, msgspec.json.encode(_Leased(os.getpid(), wanted)))
            self._held = wanted

    def release(self) -> None:
        _discard(self._file)
        self._lock.release(force=True)


def files_in_use() -> dict[Path, str]:
    """Who needs each, by its real path."""
    leases = list(_leases())
    users: dict[Path, str] = {}
    # A server's engines have their models open, and outlive the deletion of those files.
    ours = {pid for lease in leases for pid in _family(lease.pid)}
    for process in psutil.process_iter():
        if process.pid not in ours:
            with suppress(psutil.Error):
                user = f"{process.name()} (process {process.pid}) has them open"
                users |= dict.fromkeys(_open_in(process), user)
    for lease in leases:
        user = f"a running server (process {lease.pid}) is set to use them"
        paths = (path for source in lease.sources for path in stored_for(source).paths)
        users |= dict.fromkeys((path.resolve() for path in paths), user)
    return users


def _leases() -> Iterator[_Leased]:
    for file in (library_dir() / "servers").glob("*.json"):
        try:
            with FileLock(file.with_suffix(".lock"), blocking=False):
                _discard(file)
        except Timeout:
            with suppress(OSError, msgspec.DecodeError):
                yield msgspec.json.decode(file.read_bytes(), type=_Leased)


def _discard(lease: Path) -> None:
    for file in (lease, lease.with_suffix(".lock")):
        with suppress(OSError):
            file.unlink()


def _family(pid: int) -> list[int]:
    with suppress(psutil.Error):
        return [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]
    return []


def _open_in(process: psutil.Process) -> list[Path]:
    """llama.cpp maps a file and then closes it. psutil's list of mappings takes seconds."""
    names = {file.path for file in process.open_files()}
    with suppress(OSError):
        lines = os.fsdecode(Path(f"/proc/{process.pid}/maps").read_bytes()).splitlines()
        names |= {line[line.index("/") :] for line in lines if "/" in line}
    return list(map(Path, names))
