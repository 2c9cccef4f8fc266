"""The files in which stopped engines' prompt caches wait for them. They hold users' prompts.

Each gateway has a private folder, locked for as long as it runs. So one that starts can tell the
folders of dead gateways from those of its live neighbours.
"""

import asyncio
import itertools
import secrets
import shutil
import threading
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import Any

from engines.folders import cache_dir

# A cache can be made again, so it never takes the last of a disk.
SPARE_DISK_BYTES = 2 * 2**30

_LOCK = "lock"


@dataclass(frozen=True)
class SavedFile:
    path: Path
    size_bytes: int
    tokens: int
    saved_at: float = field(default_factory=monotonic)


class SavedPrompts:
    """One replica's share of the store. It outlives each run of the replica's engine."""

    def __init__(self, store: "PromptStore", folder: Path) -> None:
        self.folder = folder
        self.files: list[SavedFile] = []
        """The most useful first."""
        self.history: Any = None
        """Whatever else the engine's adapter keeps from one run to the next."""
        self._store = store

    async def make_folder(self) -> None:
        """Raises `OSError`."""
        await asyncio.to_thread(self._store.make_folder, self.folder)

    async def has_room(self, size_bytes: int) -> bool:
        """Other replicas' files do not count against the limit, since they will give way."""
        disk = await asyncio.to_thread(shutil.disk_usage, self.folder)
        room_bytes = self._store.limit_bytes() - sum(file.size_bytes for file in self.files)
        return size_bytes <= min(room_bytes, disk.free - SPARE_DISK_BYTES)

    async def keep(self, file: SavedFile) -> None:
        self.files.append(file)
        await self._store.trim()

    async def clear(self) -> None:
        """Delete all that is in its folder, including what a failure has left."""
        self.files = []
        await self.sweep()

    async def sweep(self) -> None:
        """Delete what is in its folder and not among its files."""
        kept = {file.path for file in self.files}
        await asyncio.to_thread(lambda: _delete(set(self.folder.glob("*")) - kept))


class PromptStore:
    def __init__(self, limit_bytes: Callable[[], int]) -> None:
        self.limit_bytes = limit_bytes
        self._folder = cache_dir() / "prompts" / secrets.token_hex(8)
        self._shares: list[SavedPrompts] = []
        self._numbers = itertools.count()
        self._making = threading.Lock()
        self._held = ExitStack()

    def share_for(self, earlier: SavedPrompts | None) -> SavedPrompts:
        """The earlier share if it is still kept, else a new one. Nothing is written yet."""
        if earlier and earlier in self._shares:
            return earlier
        self._shares.append(share := SavedPrompts(self, self._folder / str(next(self._numbers))))
        return share

    async def keep_only(self, wanted: Collection[SavedPrompts | None]) -> None:
        gone = [share for share in self._shares if share not in wanted]
        self._shares = [share for share in self._shares if share in wanted]
        for share in gone:
            share.files, share.history = [], None
            await asyncio.to_thread(shutil.rmtree, share.folder, ignore_errors=True)
        await self.trim()

    def make_folder(self, folder: Path) -> None:
        """Blocks. The user may have emptied the cache since the last time."""
        from filelock import FileLock

        with self._making:
            if not (self._folder / _LOCK).exists():
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._held.enter_context(FileLock(self._folder / _LOCK, thread_local=False))
            folder.mkdir(mode=0o700, exist_ok=True)

    async def trim(self) -> None:
        """Come within the limit, at the cost of the replica that saved longest ago."""
        shares = sorted((s for s in self._shares if s.files), key=lambda s: s.files[0].saved_at)
        excess = sum(f.size_bytes for share in shares for f in share.files) - self.limit_bytes()
        dropped = []
        for share in shares:
            while excess > 0 and share.files:
                dropped.append(file := share.files.pop())
                excess -= file.size_bytes
        if dropped:
            await asyncio.to_thread(_delete, [file.path for file in dropped])

    def remove_abandoned(self) -> None:
        """Delete what gateways that were killed have left. Blocks."""
        # A folder is locked before anything is put in it.
        for folder in {share.parent for share in self._folder.parent.glob("*/[0-9]*")}:
            from filelock import FileLock

            with suppress(OSError), FileLock(folder / _LOCK, blocking=False):
                shutil.rmtree(folder)

    def close(self) -> None:
        """Call once every engine has stopped. Blocks."""
        with self._making, self._held:
            shutil.rmtree(self._folder, ignore_errors=True)


def _delete(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()
