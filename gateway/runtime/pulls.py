"""A pull that a server runs in the background, which anyone may follow or cancel."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from time import monotonic

from msgspec import structs

from engines import activity
from engines.errors import EngineError
from engines.progress import Progress
from gateway.errors import Code, GatewayError
from gateway.runtime.status import PullState, PullStatus

REPORT_SECONDS = 0.1


class Pull(Progress):
    def __init__(self, name: str, sources: Sequence[str]) -> None:
        self.status = PullStatus(name=name, weights=list(sources), step="Asking the hub")
        """Only ever replaced whole, so the pull's thread needs no lock."""
        self.ended_at: float | None = None
        self._ended = asyncio.Event()
        self._error: GatewayError | None = None
        self._activity = activity.Activity()

    async def run(self, work: Callable[[], Awaitable[object]]) -> None:
        state, code, cause = PullState.FAILED, Code.INTERNAL_ERROR, "The log has the traceback."
        activity.follow(self._activity)
        try:
            await work()
            state, cause = PullState.DONE, ""
        except activity.Aborted:
            state, code = PullState.CANCELLED, Code.INVALID_REQUEST
            cause = "The pull was cancelled. Pulling again resumes it."
        except asyncio.CancelledError:
            self.cancel()
            code, cause = Code.ENGINE_UNAVAILABLE, "The server is stopping."
            raise
        except (EngineError, GatewayError, OSError) as error:
            code, cause = Code.INVALID_REQUEST, str(error)
        finally:
            self._error = GatewayError(code, cause) if cause else None
            self.status = structs.replace(self.status, state=state, error=cause)
            self.ended_at = monotonic()
            self._ended.set()

    async def follow(self) -> AsyncIterator[PullStatus]:
        """Its status at each change, until the model is served. Raises if the pull fails."""
        shown = None
        while not self._ended.is_set():
            if self.status is not shown:
                yield (shown := self.status)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._ended.wait(), REPORT_SECONDS)
        if self._error:
            raise self._error
        yield self.status

    def cancel(self) -> None:
        self._activity.abort()

    async def ended(self) -> None:
        await self._ended.wait()

    @contextmanager
    def step(self, title: str, total_bytes: int | None = None) -> Iterator[Callable[[int], None]]:
        def advance(count: int) -> None:
            done_bytes = min(self.status.done_bytes + count, total_bytes or 0)
            self.status = structs.replace(self.status, done_bytes=done_bytes)

        self.say(title)
        self.status = structs.replace(
            self.status, step=title, done_bytes=0, total_bytes=total_bytes
        )
        yield advance
