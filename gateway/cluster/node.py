"""Another node, from when its agent answers until it is lost. One that returns is a new `Node`."""

import asyncio
import secrets
from collections.abc import Mapping
from contextlib import suppress
from time import monotonic
from typing import Any

from engines.base import Launch
from engines.errors import Fault, Outage
from engines.fit import Device
from engines.http import CONTROL_SECONDS, Endpoint, HttpClient, HttpResponse
from gateway.cluster import ray_api
from gateway.cluster.remote import RemoteInstance
from gateway.cluster.reservations import Reservations
from gateway.runtime.tasks import Tasks
from gateway.scheduling.types import MemoryReading

# A reading takes milliseconds. Ray's own check of a node gives up after about twice this.
SILENT_SECONDS = 10.0
# A reading that takes longer than this is not waited for, and the last one is used.
FRESH_SECONDS = 0.5


class Node:
    def __init__(self, name: str, member: ray_api.Member, agent: Any) -> None:
        self.name, self.member = name, member
        self.devices: Mapping[str, Device] = {}
        self.readings: Mapping[str, MemoryReading] = {}
        self.problems: list[str] = []
        self.reservations = Reservations(member)
        self.lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        """Resolves to the cause."""
        self._agent = agent
        self._client: HttpClient | None = None
        self._tasks = Tasks()
        self._reading: asyncio.Task[None] | None = None
        self._read_since = 0.0

    async def connect(self, port: int) -> None:
        secret = secrets.token_urlsafe()
        url = await self.call("listen", self.member.address, port, secret)
        self._client = HttpClient(Endpoint(url, api_key=secret))
        try:
            async with asyncio.timeout(CONTROL_SECONDS):
                session = await self._client.open("GET", "/session")
        except (Fault, TimeoutError):
            raise Fault(
                f"{url} cannot be reached. Open that port, or set `cluster.node_port` to one "
                "that is open."
            ) from None
        self._tasks.spawn(self._watch(session))
        # A gateway that is stopping reads no devices, and must still give up on a hung node.
        self._tasks.every(SILENT_SECONDS, self.refresh)

    async def find_devices(self, declared: Mapping[str, int]) -> None:
        async with asyncio.timeout(SILENT_SECONDS):
            found = await self.call("find_devices", declared, self.name, self.member.gpus)
        self.devices, self.reservations.names = found

    async def call(self, method: str, *args: object) -> Any:
        """Call the agent. This fails once the node is lost; Ray may take half a minute more."""
        if not self.lost.done():
            answer = asyncio.ensure_future(ray_api.call(getattr(self._agent, method), *args))
            try:
                await asyncio.wait([answer, self.lost], return_when=asyncio.FIRST_COMPLETED)
                if answer.done():
                    return answer.result()
            finally:
                answer.cancel()
        raise Outage(f"The node {self.name} was lost: {self.lost.result()}.")

    async def refresh(self, timeout_seconds: float = FRESH_SECONDS) -> None:
        """Bring `readings` up to date, if the node answers in time."""
        if self._reading is None or self._reading.done():
            self._reading, self._read_since = self._tasks.spawn(self._read()), monotonic()
        await asyncio.wait(
            [self._reading], timeout=self._read_since + timeout_seconds - monotonic()
        )

    async def start(self, launch: Launch, ray_address: str) -> RemoteInstance:
        assert self._client is not None
        key = secrets.token_hex(8)
        try:
            started = await self.call("start", key, launch, ray_address)
        except asyncio.CancelledError:
            with suppress(Fault, TimeoutError):
                await asyncio.wait_for(self.call("stop", key), SILENT_SECONDS)
            raise
        return RemoteInstance(key, started, self._client, self.call)

    def mark_lost(self, cause: str) -> None:
        if not self.lost.done():
            self.lost.set_result(cause)

    async def close(self) -> None:
        """The node stops its engines when it sees the connection close."""
        self.mark_lost("it has left the cluster")
        await self._tasks.cancel()
        if self._client:
            await self._client.close()
        await self.reservations.close()

    async def _watch(self, session: HttpResponse) -> None:
        with suppress(OSError):
            await session.read()
        self.mark_lost("its connection closed")

    async def _read(self) -> None:
        try:
            self.readings, self.problems = await asyncio.wait_for(self.call("read"), SILENT_SECONDS)
        except TimeoutError:
            self.mark_lost(f"it has not answered for {SILENT_SECONDS:g} s")
        except Fault as error:
            self.mark_lost(str(error).rstrip("."))
