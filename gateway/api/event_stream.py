"""A reply of server-sent events: in order, whoever writes them, and never silent for long."""

import asyncio
from typing import Self

from gateway.api.outlet import Outlet

KEEP_ALIVE_SECONDS = 10.0  # Well under the 60 s after which nginx and most proxies hang up.

_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold the tokens back.
]


class EventStream:
    """Inside `with`, a silence is filled with comments."""

    _filler: asyncio.TimerHandle | asyncio.Task[None]

    def __init__(self, outlet: Outlet) -> None:
        self._outlet, self._line = outlet, outlet.line
        self._held = bytearray()
        """Events stay here until they have been sent, so that no later ones overtake them."""
        self._writing = asyncio.Lock()
        self._silent = True

    def __enter__(self) -> Self:
        loop = asyncio.get_running_loop()
        self._filler = loop.call_later(KEEP_ALIVE_SECONDS, self._begin_filling)
        return self

    def __exit__(self, *_: object) -> None:
        self._filler.cancel()

    def push(self, events: bytes) -> bool:
        """Send them if that needs no waiting. If not, they are held, and a `flush` must follow."""
        if not events:
            return not self._held
        self._silent = False
        if self._held or not self._line.push(events):
            self._held += events
            return False
        return True

    def hold(self, events: bytes) -> None:
        """Have them share a system call with what comes next."""
        self._held += events

    async def flush(self, *, last: bool = False) -> None:
        async with self._writing:
            if last:
                self._filler.cancel()
            elif not self._held:
                return
            body, outlet = bytes(self._held), self._outlet
            message = {"type": "http.response.body", "body": body, "more_body": not last}
            await (outlet.send(message) if outlet.started else outlet.start(_HEADERS, message))
            del self._held[: len(body)]

    def _begin_filling(self) -> None:
        self._filler = asyncio.create_task(self._fill_silences())

    async def _fill_silences(self) -> None:
        while True:
            if self._silent:
                self.hold(b": keep-alive\n\n")
                await self.flush()
            self._silent = True
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
