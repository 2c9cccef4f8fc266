"""One reply, turned into deltas in the socket's own callback, so that a token wakes no task."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from engines.errors import EngineError
from engines.http.answer import StreamParser
from engines.http.channel import HttpResponse
from engines.http.client import HttpClient
from engines.http.sse import EventFramer
from engines.messages import Delta, Finish

# The HTTP body ends just after [DONE], and a connection can be reused only once it has.
_LINGER_SECONDS = 0.1


class Reading:
    """Gives each delta to `take`, which answers as a `Sink`'s does. Close the response after."""

    def __init__(
        self,
        client: HttpClient,
        response: HttpResponse,
        answer: StreamParser,
        take: Callable[[Delta], bool | None],
    ) -> None:
        self._client, self._response = client, response
        self._answer, self._take = answer, take
        self._framer = EventFramer()
        self._paused = self._over = False
        self._error: EngineError | None = None
        self._finish: Finish | None = None

    async def advance(self) -> Finish | None:
        """Return `None` when `take` wants a pause. That comes before an end or an error."""
        self._paused = False
        if not self._over:
            try:
                await self._read()
            except OSError as error:
                self._over = True
                if self._answer.reason is None:
                    raise self._client.lost(error) from None
        if not self._paused and self._finish is None:
            await self._conclude()
        return None if self._paused else self._finish

    def _read(self) -> Awaitable[object]:
        if self._response.content_type.startswith(b"application/json"):
            return self._read_whole()  # A server that cannot stream.
        return self._response.pour(self._feed)

    async def _read_whole(self) -> None:
        self._over = True
        self._give(self._answer.take(await self._response.read()))

    def _feed(self, data: bytes) -> bool | None:
        """Returns `None` to be given more."""
        try:
            self._over = self._scan(data or b"\n\n") or not data
        except EngineError as error:
            self._over, self._error = True, error
        return self._over or self._paused or None

    def _scan(self, data: bytes) -> bool:
        """Returns whether the answer ends in it."""
        for event in self._framer.feed(data):
            if event == b"[DONE]":
                return True
            self._give(self._answer.take(event))
            if self._answer.cut_short:
                return True
        return False

    def _give(self, delta: Delta | None) -> None:
        if delta and not self._take(delta):
            self._paused = True

    async def _conclude(self) -> None:
        if self._error:
            raise self._error
        if not (self._response.ended or self._answer.cut_short):
            with suppress(OSError):
                async with asyncio.timeout(_LINGER_SECONDS):
                    while await self._response.readany():
                        pass
        self._response.close()
        for last in self._answer.ending():
            if isinstance(last, Delta):
                self._give(last)
            else:
                self._finish = last
