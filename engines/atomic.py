"""Files and folders that are either whole or absent, whatever interrupts their making."""

import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from engines import activity
from engines.progress import Progress

# Written last into a folder that is whole. The digit is the version of the cache's layout.
_SEAL = ".whole-1"


def write_atomically(path: Path, data: bytes) -> None:
    """Readers see the old content or the new, even after a power cut."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def is_whole(folder: Path) -> bool:
    return (folder / _SEAL).is_file()


def unseal(folder: Path) -> None:
    """Comes before deleting a folder, so that what an interruption leaves counts for nothing."""
    (folder / _SEAL).unlink(missing_ok=True)


def make_once(folder: Path, make: Callable[[], None], progress: Progress) -> Path:
    """Have `make` fill the empty `folder`, unless some thread or process has done so already.

    Environments hold their own absolute path, so they cannot be made elsewhere and renamed. The
    folder is filled in place, and counts for nothing until it is sealed.
    """
    if is_whole(folder):
        return folder
    with locked(_lock_of(folder), progress):
        if is_whole(folder):
            return folder
        shutil.rmtree(folder, ignore_errors=True)
        _clear_abandoned_neighbours(folder)
        folder.mkdir(exist_ok=True)
        try:
            make()
            write_atomically(folder / _SEAL, b"")
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
    return folder


def _clear_abandoned_neighbours(folder: Path) -> None:
    """A maker that was killed may have left gigabytes that nobody will ask for again."""
    from filelock import FileLock

    for other in folder.parent.iterdir():
        if _lock_of(other).exists() and not is_whole(other):
            with suppress(OSError), FileLock(_lock_of(other), blocking=False):
                if not is_whole(other):
                    shutil.rmtree(other)


def _lock_of(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.lock")


@contextmanager
def locked(path: Path, progress: Progress) -> Iterator[None]:
    """Exclude other threads and processes. The kernel frees the lock if its holder dies."""
    from filelock import FileLock, Timeout

    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        with progress.step("Waiting for the same work, begun elsewhere"):
            while not lock.is_locked:
                activity.current().check()
                with suppress(Timeout):
                    lock.acquire(timeout=1)
    try:
        yield
    finally:
        lock.release()
