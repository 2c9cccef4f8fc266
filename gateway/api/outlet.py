"""The way back to one client: a JSON reply or an event stream, and news of its leaving."""

import asyncio
from collections.abc import Awaitable
from typing import Self

import msgspec
from starlette.types import Message, Send

from gateway.api.headers import Header
from gateway.api.line import Line

KEEP_ALIVE_SECONDS = 10.0  # Well under the 60 s after which nginx and most proxies hang up.

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold the tokens back.
]


class Outlet:
    """Inside `with`, a disconnect cancels the block and ends it quietly."""

    def __init__(self, line: Line, send: Send) -> None:
        self.headers: list[Header] = []
        """Those known so far. Once the reply has started, changing them does nothing."""
        self.started = False
        self._line = line
        self._send = send
        self._filler: asyncio.TimerHandle | asyncio.Task[None] | None = None
        self._silent = True
        self._left = False

    def __enter__(self) -> Self:
        task = asyncio.current_task()
        assert task is not None
        self._task = task
        self._line.on_hangup = self._leave
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: object) -> bool:
        self._line.on_hangup = None  # Still ours: nothing is awaited after a reply's last write.
        if self._filler:
            self._filler.cancel()
        # Only the client's leaving is swallowed, not the cancellation of a server shutting down.
        return self._left and self._task.uncancel() == 0 and kind is asyncio.CancelledError

    def json(self, reply: msgspec.Struct) -> Awaitable[None]:
        body = msgspec.json.encode(reply)
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        return self._start(headers, {"type": "http.response.body", "body": body})

    def keep_alive(self) -> None:
        """The reply will be an event stream, so from now on fill a silence with comments."""
        self._filler = self._task.get_loop().call_later(KEEP_ALIVE_SECONDS, self._begin_filling)

    def push(self, events: bytes) -> bool:
        """`write`, if that needs no waiting."""
        self._silent = False
        return self._line.push(events)

    def write(self, events: bytes, *, last: bool = False) -> Awaitable[None]:
        self._silent = False
        if last and self._filler:
            self._filler.cancel()
        message = {"type": "http.response.body", "body": events, "more_body": not last}
        return self._send(message) if self.started else self._start(_STREAM_HEADERS, message)

    async def _start(self, headers: list[Header], first: Message) -> None:
        self.started = True
        self._line.hold_head()
        await self._send(
            {"type": "http.response.start", "status": 200, "headers": headers + self.headers}
        )
        await self._send(first)

    def _leave(self) -> None:
        self._left = True
        self._task.cancel()

    def _begin_filling(self) -> None:
        self._filler = asyncio.create_task(self._fill_silences())

    async def _fill_silences(self) -> None:
        while True:
            if self._silent:
                await self.write(b": keep-alive\n\n")
            self._silent = True
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
