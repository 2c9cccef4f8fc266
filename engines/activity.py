"""Follows the processes of one piece of slow work, so that it can be judged and ended from outside.

A start or a download passes through many layers that have no interest in this, so the work in hand
is found through a context variable.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from time import monotonic
from typing import NamedTuple

# Answering twenty health checks a second takes a hundredth of a core.
_BUSY_CORES = 0.08
# Each second, weights load faster than this from any disk, and an idle program's heap grows less.
_BUSY_BYTES = 2**18
# A thread that waits for a stuck GPU spins, so CPU time alone counts as work for only this long.
# A compiler that is at work also takes memory, writes files or starts processes.
SPIN_SECONDS = 30.0


class _Usage(NamedTuple):
    cpu_seconds: float
    resident_bytes: int
    disk_bytes: int

    def has_loaded_since(self, before: "_Usage", seconds: float) -> bool:
        grown_bytes = abs(self.resident_bytes - before.resident_bytes)
        return grown_bytes >= _BUSY_BYTES * seconds or self.disk_bytes != before.disk_bytes

    def has_computed_since(self, before: "_Usage", seconds: float) -> bool:
        return self.cpu_seconds - before.cpu_seconds >= _BUSY_CORES * seconds


class Aborted(BaseException):
    """Raised in a thread whose work is no longer wanted. It is no error for a caller to handle."""


class Activity:
    """Safe from any thread."""

    def __init__(self) -> None:
        self._processes: dict[int, Callable[[], int]] = {}
        self._enders: set[Callable[[], object]] = set()
        self._aborted = threading.Event()
        self._used: dict[int, _Usage] = {}
        self._printed = 0
        self._sampled_at = self._active_at = self._progressed_at = monotonic()

    def watch(self, pid: int, printed: Callable[[], int] = lambda: 0) -> None:
        """`printed` counts the lines of its output."""
        self._processes[pid] = printed

    def inactive_seconds(self) -> float:
        """How long its processes have done nothing; 0 if it has none to judge by. Blocks."""
        watched, now = self._processes.copy(), monotonic()
        before, self._used = self._used, dict(_usage(watched))
        printed = sum(count() for count in watched.values())
        seconds, self._sampled_at = now - self._sampled_at, now
        if (
            not before
            or before.keys() != self._used.keys()
            or printed != self._printed
            or any(used.has_loaded_since(before[pid], seconds) for pid, used in self._used.items())
        ):
            self._active_at, self._progressed_at, self._printed = now, now, printed
        elif now - self._progressed_at < SPIN_SECONDS and any(
            used.has_computed_since(before[pid], seconds) for pid, used in self._used.items()
        ):
            self._active_at = now
        return now - self._active_at

    def abort(self) -> None:
        self._aborted.set()
        for end in self._enders.copy():
            end()

    def check(self) -> None:
        """For work that blocks, to call between its steps."""
        if self._aborted.is_set():
            raise Aborted

    @contextmanager
    def ended_by(self, end: Callable[[], object]) -> Iterator[None]:
        """For work that blocks in one call, which `end` cuts short."""
        self._enders.add(end)
        try:
            self.check()
            yield
            self.check()
        finally:
            self._enders.discard(end)


_current: ContextVar[Activity | None] = ContextVar("activity", default=None)


def current() -> Activity:
    """Work that nobody follows gets one of its own."""
    return _current.get() or Activity()


def follow(activity: Activity) -> None:
    """From now on it is `current` in this task, and in the tasks that this one creates."""
    _current.set(activity)


def _usage(pids: Iterable[int]) -> Iterator[tuple[int, _Usage]]:
    """Of these processes and their descendants."""
    import psutil

    for pid in pids:
        with suppress(psutil.Error):
            parent = psutil.Process(pid)
            for process in [parent, *parent.children(recursive=True)]:
                with suppress(psutil.Error):
                    times, memory, disk_bytes = process.cpu_times(), process.memory_info(), 0
                    with suppress(AttributeError, psutil.AccessDenied):  # macOS has no counters.
                        io = process.io_counters()
                        disk_bytes = io.read_bytes + io.write_bytes
                    yield process.pid, _Usage(times.user + times.system, memory.rss, disk_bytes)
