"""Another node, from when its agent answers until it is lost. One that returns is a new `Node`."""

import asyncio
import secrets
from collections.abc import Mapping
from contextlib import suppress
from time import monotonic
from typing import Any

from engines.base import Launch
from engines.errors import Fault
from engines.fit import Device
from engines.http import CONTROL_SECONDS, Endpoint, HttpClient, HttpResponse
from gateway.cluster import driver
from gateway.cluster.remote import RemoteInstance
from gateway.cluster.reservations import Reservations
from gateway.runtime.tasks import Tasks
from gateway.scheduling.types import MemoryReading

# A reading takes milliseconds. Ray's own check of a node gives up after about twice this.
SILENT_SECONDS = 10.0
# A node that has owed a reading for this long is not waited for: its last one stands.
FRESH_SECONDS = 0.5


class Node:
    def __init__(self, name: str, member: driver.Member, agent: Any) -> None:
        self.name, self.member = name, member
        self.devices: Mapping[str, Device] = {}
        self.readings: Mapping[str, MemoryReading] = {}
        self.problems: list[str] = []
        self.reservations = Reservations(member)
        self.lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        """Resolves to the cause."""
        self._agent = agent
        self._connection: HttpClient | None = None
        self._tasks = Tasks()
        self._reading: asyncio.Task[None] | None = None
        self._asked_at = 0.0

    async def connect(self, port: int) -> None:
        secret = secrets.token_urlsafe()
        url = await self.ask("listen", self.member.address, port, secret)
        self._connection = HttpClient(Endpoint(url, api_key=secret))
        try:
            async with asyncio.timeout(CONTROL_SECONDS):
                lifeline = await self._connection.open("GET", "/lifeline")
        except (Fault, TimeoutError):
            raise Fault(
                f"{url} cannot be reached. Open that port, or set `cluster.node_port` to one "
                "that is open."
            ) from None
        self._tasks.spawn(self._hold(lifeline))
        # A gateway that is stopping reads no devices, and must still give up on a hung node.
        self._tasks.every(SILENT_SECONDS, self.refresh)

    async def find_devices(self, declared: Mapping[str, int]) -> None:
        async with asyncio.timeout(SILENT_SECONDS):
            found = await self.ask("find_devices", declared, self.name, self.member.gpus)
        self.devices, self.reservations.names = found

    async def ask(self, method: str, *args: object) -> Any:
        """Ray may take half a minute to fail a call to a node that we know to be lost."""
        if not self.lost.done():
            answer = asyncio.ensure_future(driver.call(getattr(self._agent, method), *args))
            try:
                await asyncio.wait([answer, self.lost], return_when=asyncio.FIRST_COMPLETED)
                if answer.done():
                    return answer.result()
            finally:
                answer.cancel()
        raise Fault(f"The node {self.name} was lost: {self.lost.result()}.")

    async def refresh(self, patience_seconds: float = FRESH_SECONDS) -> None:
        """Bring `readings` up to date, if the node is prompt."""
        if self._reading is None or self._reading.done():
            self._reading, self._asked_at = self._tasks.spawn(self._read()), monotonic()
        await asyncio.wait([self._reading], timeout=self._asked_at + patience_seconds - monotonic())

    async def start(self, launch: Launch, ray_address: str) -> RemoteInstance:
        assert self._connection is not None
        key = secrets.token_hex(8)
        try:
            started = await self.ask("start", key, launch, ray_address)
        except asyncio.CancelledError:
            with suppress(Fault, TimeoutError):
                await asyncio.wait_for(self.ask("stop", key), SILENT_SECONDS)
            raise
        return RemoteInstance(key, started, self._connection, self.ask)

    def lose(self, cause: str) -> None:
        if not self.lost.done():
            self.lost.set_result(cause)

    async def close(self) -> None:
        """Its engines stop now or, if it cannot hear, as soon as it can."""
        self.lose("it has left the cluster")
        await self._tasks.cancel()
        if self._connection:
            await self._connection.close()
        await self.reservations.close()

    async def _hold(self, lifeline: HttpResponse) -> None:
        with suppress(OSError):
            await lifeline.read()
        self.lose("its connection closed")

    async def _read(self) -> None:
        try:
            self.readings, self.problems = await asyncio.wait_for(self.ask("read"), SILENT_SECONDS)
        except TimeoutError:
            self.lose(f"it has not answered for {SILENT_SECONDS:g} s")
        except Fault as error:
            self.lose(str(error).rstrip("."))
