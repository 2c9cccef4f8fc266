"""The gateway's own trouble, which looks like an engine's from where a request stands.

The gateway may run out of open files or memory, be suspended, or have its event loop held. Then
connections fail and timeouts expire although the engine is well, so that time is not counted.
"""

import asyncio
import errno
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from math import inf
from time import monotonic
from typing import TypeVar

from engines.errors import Shortage

T = TypeVar("T")

PATIENCE_SECONDS = 10.0  # Requests end all the time, and each frees two sockets.

_RETRY_SECONDS = 0.1
_BEAT_SECONDS = 0.25
_LATE_SECONDS = 0.5  # A beat that comes later than this after the last was held up.
_SHORTAGES = {
    errno.EMFILE: "open files. Raise its limit (`ulimit -n`, or systemd's LimitNOFILE)",
    errno.ENFILE: "open files. Raise the system's limit (fs.file-max)",
    errno.ENOMEM: "memory. Free some, or lower limits.max_queued_bytes",
    errno.ENOBUFS: "memory for sockets. Free some",
    errno.ENOSPC: "disk space. Free some",
}

_last_shortage = -inf
own_work: set[asyncio.Task[object] | None] = set()
"""The tasks that are waiting for the gateway itself, and not for their engine."""


def as_shortage(error: BaseException | None) -> Shortage | None:
    """The shortage that this error comes from, if it does."""
    global _last_shortage
    while error:
        code = errno.ENOMEM if isinstance(error, MemoryError) else getattr(error, "errno", None)
        if code in _SHORTAGES:
            _last_shortage = monotonic()
            return Shortage(f"The gateway has run out of {_SHORTAGES[code]}.")
        error = error.__cause__
    return None


async def despite_shortage(attempt: Callable[[], Awaitable[T]]) -> T:
    """Try until a shortage has passed. Raises `Shortage` if it lasts, and other errors at once."""
    deadline = monotonic() + PATIENCE_SECONDS
    while True:
        try:
            return await attempt()
        except (OSError, MemoryError) as error:
            if (shortage := as_shortage(error)) is None:
                raise
            if monotonic() > deadline:
                raise shortage from None
        await asyncio.sleep(_RETRY_SECONDS)


@contextmanager
def doing_own_work() -> Iterator[None]:
    own_work.add(task := asyncio.current_task())
    try:
        yield
    finally:
        own_work.discard(task)


class Pulse:
    """Finds the time that the gateway has lost. It must be read several times a second."""

    def __init__(self) -> None:
        self._read_at = monotonic()

    def lost_seconds(self) -> float:
        """Since the last reading."""
        before, self._read_at = self._read_at, monotonic()
        seconds = self._read_at - before
        return seconds if _last_shortage >= before else max(0.0, seconds - _LATE_SECONDS)


@asynccontextmanager
async def fair_timeout(seconds: float) -> AsyncIterator[None]:
    """Like `asyncio.timeout`, but the time that the gateway loses is given back."""
    async with asyncio.timeout(None) as timeout:
        clock = asyncio.create_task(_expire(timeout, seconds))
        try:
            yield
        finally:
            clock.cancel()


async def _expire(scope: asyncio.Timeout, seconds: float) -> None:
    pulse, deadline = Pulse(), monotonic() + seconds
    while (left := deadline - monotonic()) > 0:
        await asyncio.sleep(min(left, _BEAT_SECONDS))
        deadline += pulse.lost_seconds()
    scope.reschedule(0)
