"""The way back to one client, and news of its leaving."""

import asyncio
from collections.abc import Awaitable
from typing import Self

import msgspec
from starlette.types import Message, Send

from gateway.api.headers import Header
from gateway.api.line import Line


class Outlet:
    """Inside `with`, a disconnect cancels the block and ends it quietly."""

    def __init__(self, line: Line, send: Send) -> None:
        self.headers: list[Header] = []
        """Those known so far. Once the reply has started, changing them does nothing."""
        self.started = False
        self.line = line
        self.send = send
        self._left = False

    def __enter__(self) -> Self:
        task = asyncio.current_task()
        assert task is not None
        self._task = task
        self.line.on_hangup = self._leave
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: object) -> bool:
        self.line.on_hangup = None  # Still ours: nothing is awaited after a reply's last write.
        # Only the client's leaving is swallowed, not the cancellation of a server shutting down.
        return self._left and self._task.uncancel() == 0 and kind is asyncio.CancelledError

    def json(self, reply: msgspec.Struct) -> Awaitable[None]:
        body = msgspec.json.encode(reply)
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        return self.start(headers, {"type": "http.response.body", "body": body})

    async def start(self, headers: list[Header], first: Message) -> None:
        self.started = True
        self.line.hold_head()
        await self.send(
            {"type": "http.response.start", "status": 200, "headers": headers + self.headers}
        )
        await self.send(first)

    def _leave(self) -> None:
        self._left = True
        self._task.cancel()
