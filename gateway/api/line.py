"""What a route can learn from its connection, and ask of it, beyond ASGI.

In ASGI alone, each request would pay for a task to notice a disconnect, a timer in case its body
is slow, and a system call to send its headers by themselves; and each token for a message that
every middleware looks at.
"""

import asyncio
from collections.abc import Callable
from typing import cast

from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

LINE = "gearshift.line"
"""Its key in a request's scope."""


class Line:
    """One for each connection, which carries one request at a time."""

    cycle: RequestResponseCycle
    on_hangup: Callable[[], None] | None = None
    """Called if the connection ends."""

    @property
    def body_arrived(self) -> bool:
        """All of it, so that reading it cannot wait."""
        return not self.cycle.more_body

    def hold_head(self) -> None:
        """Send the reply's head with the first of its body, which must follow at once."""
        self.cycle.transport = cast(asyncio.Transport, _Holder(self.cycle))

    def push(self, data: bytes) -> bool:
        """Send more of a chunked reply at once. If that cannot be done, use ASGI's `send`."""
        cycle = self.cycle
        if not cycle.chunked_encoding or cycle.flow.write_paused or cycle.disconnected:
            return False
        if data:  # An empty chunk would end the reply.
            cycle.transport.write(b"%x\r\n%b\r\n" % (len(data), data))
        return True


class _Holder:
    """Takes the transport's place for two writes, and joins them into one."""

    def __init__(self, cycle: RequestResponseCycle) -> None:
        self._cycle, self._transport, self._head = cycle, cycle.transport, b""

    def write(self, data: bytes) -> None:
        if self._head:
            self._cycle.transport = self._transport
            self._transport.write(self._head + data)
        else:
            self._head = data

    def close(self) -> None:
        self._transport.close()
