"""A server that somebody else runs."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from engines.errors import Fault, Refused, Shortage, StartFailed
from engines.http.client import Endpoint, HttpClient

CHECK_SECONDS = 2.0
_DISTANT_CHECK_SECONDS = 15.0  # A public service may count each check against a limit.
_MISSES = 2  # One failed check may be transient, and giving up cuts the answers under way.


class RemoteServer:
    pid = None

    def __init__(self, endpoint: Endpoint) -> None:
        self.client = HttpClient(endpoint)
        self._stopped = False

    async def check(self) -> None:
        """Raise `Fault` unless it answers. Listing models loads none, on any server we know."""
        status, _ = await self.client.get("models")
        if status in (200, 429):
            return
        advice = {
            401: "Check the variant's `api_key`.",
            403: "Check the variant's `api_key`.",
            404: "Check the variant's `url`, which usually ends in /v1.",
        }.get(status, "Check the server, and the variant's `url`.")
        raise Fault(f"{self.client.address} answers {status} when asked for models. {advice}")

    async def wait(self) -> str:
        misses, pause = 0, CHECK_SECONDS if self.client.is_local else _DISTANT_CHECK_SECONDS
        while not self._stopped:
            await asyncio.sleep(pause / 4 if misses else pause)
            try:
                await self.check()
                misses = 0
            except Shortage:
                continue
            except Fault as fault:
                if (misses := misses + 1) == _MISSES:
                    return str(fault)
        return f"Disconnected from {self.client.address}."

    async def stop(self) -> None:
        self._stopped = True
        await self.client.close()


@asynccontextmanager
async def connected(endpoint: Endpoint) -> AsyncIterator[RemoteServer]:
    """Enter if the server answers. The connection stays open afterwards, unless the block fails."""
    server = RemoteServer(endpoint)
    try:
        await server.check()
        yield server
    except BaseException as error:
        await server.stop()
        if isinstance(error, Fault | Refused):
            raise StartFailed(str(error)) from error
        raise
