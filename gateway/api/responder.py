"""Sends one response over ASGI, as JSON or as server-sent events, and notices a disconnect."""

import asyncio
from collections.abc import Awaitable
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


class Responder:
    """Inside `with`, a disconnect cancels the block and ends it quietly. Read the body first."""

    def __init__(self, receive: Receive, send: Send) -> None:
        self.headers: list[Header] = []
        """Changing these does nothing once the response has started."""
        self.started = False
        self.send = send
        self._receive = receive
        self._disconnected = False

    def __enter__(self) -> Self:
        task = asyncio.current_task()
        assert task is not None
        self._task = task
        self._watcher = asyncio.create_task(self._cancel_on_disconnect())
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: object) -> bool:
        self._watcher.cancel()
        # Only a disconnect is swallowed, not the cancellation of a server that is shutting down.
        return self._disconnected and self._task.uncancel() == 0 and kind is asyncio.CancelledError

    def start(self, headers: list[Header]) -> Awaitable[None]:
        self.started = True
        headers = headers + self.headers
        return self.send({"type": "http.response.start", "status": 200, "headers": headers})

    async def json(self, reply: msgspec.Struct) -> None:
        body = msgspec.json.encode(reply)
        await self.start(
            [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        )
        await self.send({"type": "http.response.body", "body": body})

    async def _cancel_on_disconnect(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._disconnected = True
        self._task.cancel()


class EventStream:
    """Sends events in order, whichever task writes them. Inside `with`, comments fill a silence."""

    _keep_alive: asyncio.TimerHandle | asyncio.Task[None]

    def __init__(self, responder: Responder) -> None:
        self._responder = responder
        self._unsent = b""
        self._sending = asyncio.Lock()
        self._silent = True

    def __enter__(self) -> Self:
        # Most streams end before the first comment is due, and a timer is cheaper than a task.
        self._keep_alive = asyncio.get_running_loop().call_later(KEEP_ALIVE_SECONDS, self._wake)
        return self

    def __exit__(self, *_: object) -> None:
        self._keep_alive.cancel()

    def buffer(self, events: bytes) -> None:
        """Keep these for the next write, to save a system call."""
        self._unsent += events

    def send(self, events: bytes) -> Awaitable[None]:
        """A cheaper `flush` for a stream with only one writer, which needs no lock."""
        if self._unsent or not (events and self._responder.started):
            return self.flush(events)
        self._silent = False
        return self._responder.send(
            {"type": "http.response.body", "body": events, "more_body": True}
        )

    async def flush(self, events: bytes = b"", *, last: bool = False) -> None:
        """Send, and wait while the client is behind. If cancelled, the next call sends it."""
        self._unsent += events
        async with self._sending:
            if last:
                self._keep_alive.cancel()
            elif not self._unsent:
                return
            responder, body, self._silent = self._responder, self._unsent, False
            if not responder.started:
                await responder.start(_STREAM_HEADERS)
            await responder.send(
                {"type": "http.response.body", "body": body, "more_body": not last}
            )
            self._unsent = self._unsent[len(body) :]

    def _wake(self) -> None:
        self._keep_alive = asyncio.create_task(self._fill_silences())

    async def _fill_silences(self) -> None:
        while True:
            if self._silent:
                await self.flush(b": keep-alive\n\n")
            self._silent = True
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
