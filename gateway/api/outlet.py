"""The way back to one client: a JSON reply or an event stream, and news of its leaving."""

import asyncio
from collections.abc import Awaitable
from types import TracebackType
from typing import Self

import msgspec
from starlette.types import Receive, Send

from gateway.api.headers import Header

KEEP_ALIVE_SECONDS = 10.0  # Well under the 60 s after which nginx and most proxies hang up.

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold the tokens back.
]


class Outlet:
    """Inside `async with`, a disconnect cancels the block and ends it quietly.

    It costs one task a request, one more a stream, and nothing a chunk.
    """

    def __init__(self, receive: Receive, send: Send) -> None:
        self.headers: list[Header] = []
        """Those known so far. Once the reply has started, changing them does nothing."""
        self.started = False
        self._receive = receive
        self._send = send
        self._silent = True
        self._left = False

    async def __aenter__(self) -> Self:
        task = asyncio.current_task()
        assert task is not None
        self._task = task
        self._background = [asyncio.create_task(self._watch())]
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> bool:
        self._stop_background()
        # Only the watcher's own cancellation is swallowed, not that of a server shutting down.
        return self._left and self._task.uncancel() == 0 and kind is asyncio.CancelledError

    async def json(self, reply: msgspec.Struct) -> None:
        body = msgspec.json.encode(reply)
        await self._start(
            [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        )
        await self.end(body)

    def keep_alive(self) -> None:
        """The reply will be an event stream, so from now on fill a silence with comments."""
        self._background.append(asyncio.create_task(self._fill_silences()))

    async def write(self, events: bytes) -> None:
        self._silent = False
        if not self.started:
            await self._start(_STREAM_HEADERS)
        await self._send({"type": "http.response.body", "body": events, "more_body": True})

    async def end(self, body: bytes) -> None:
        # A server reports a finished reply as a disconnect, so the watch must end first.
        self._stop_background()
        if not self.started:
            await self._start(_STREAM_HEADERS)
        await self._send({"type": "http.response.body", "body": body})

    def _start(self, headers: list[Header]) -> Awaitable[None]:
        self.started = True
        return self._send(
            {"type": "http.response.start", "status": 200, "headers": headers + self.headers}
        )

    def _stop_background(self) -> None:
        while self._background:
            self._background.pop().cancel()

    async def _watch(self) -> None:
        while not self._left:
            self._left = (await self._receive())["type"] == "http.disconnect"
        self._task.cancel()

    async def _fill_silences(self) -> None:
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if self._silent:
                await self.write(b": keep-alive\n\n")
            self._silent = True
