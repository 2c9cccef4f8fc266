"""The open sockets to one server. There is no limit on them, since the scheduler sets one."""

import asyncio
from time import monotonic

from engines.http.channel import Channel
from engines.http.dialer import Dialer

IDLE_SECONDS = 4.0  # uvicorn and llama-server hang up after 5.


class Pool:
    def __init__(self, dialer: Dialer) -> None:
        self._dialer = dialer
        self._open: set[Channel] = set()
        self._idle_until: dict[Channel, float] = {}  # the oldest first
        self._timer: asyncio.TimerHandle | None = None
        self._closed = False

    def take(self) -> Channel | None:
        """The socket that was used last, so that those not needed run out."""
        return self._idle_until.popitem()[0] if self._idle_until else None

    async def dial(self) -> Channel:
        if not self._closed:
            await self._dialer.connect(channel := Channel(self._keep))
            self._open.add(channel)
            channel.closed.add_done_callback(lambda _: self._forget(channel))
            if not self._closed:
                return channel
            channel.transport.abort()
        raise OSError("It has been stopped.")

    async def close(self) -> None:
        """Replies that are under way fail."""
        self._closed = True
        if self._timer:
            self._timer.cancel()
        for channel in self._open:
            channel.abort()
        if self._open:
            await asyncio.wait([channel.closed for channel in self._open])

    def _keep(self, channel: Channel) -> None:
        self._idle_until[channel] = monotonic() + IDLE_SECONDS
        if self._timer is None:
            self._expire()

    def _forget(self, channel: Channel) -> None:
        self._open.discard(channel)
        self._idle_until.pop(channel, None)

    def _expire(self) -> None:
        """One timer serves them all, so that no request pays for one."""
        self._timer, now = None, monotonic()
        for channel, until in list(self._idle_until.items()):
            if until > now:
                self._timer = asyncio.get_running_loop().call_later(until - now, self._expire)
                return
            del self._idle_until[channel]
            channel.abort()
