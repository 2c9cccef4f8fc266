"""An engine on another node: the instance that the gateway holds, and the server on the node."""

import asyncio
import hmac
import socket
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from aiohttp import web

from engines.base import Instance, Loaded
from engines.errors import Fault
from engines.http import HttpClient
from engines.rpc.client import RpcInstance
from engines.rpc.server import RpcServer
from gateway.listener import BACKLOG, allow_many_connections, url_of


@dataclass(frozen=True)
class InstanceInfo:
    loaded: Loaded
    pid: int | None
    can_sleep: bool


class AgentCall(Protocol):
    """Calls a method of the node's agent. Raises `Fault` once the node is lost."""

    async def __call__(self, method: str, *args: object) -> Any: ...


class RemoteInstance(RpcInstance):
    """Requests go to the node's server. Sleeping, waking and stopping go through Ray."""

    def __init__(
        self, key: str, started: InstanceInfo, client: HttpClient, call_agent: AgentCall
    ) -> None:
        super().__init__(client, key)
        self.loaded, self.pid, self.can_sleep = started.loaded, started.pid, started.can_sleep
        self._call_agent = call_agent

    async def usage(self) -> dict[str, int]:
        return dict(await self._call_agent("usage", self._key))

    async def sleep(self) -> None:
        await self._call_agent("sleep", self._key)

    async def wake(self) -> None:
        await self._call_agent("wake", self._key)

    async def wait(self) -> str:
        try:
            return str(await self._call_agent("wait", self._key))
        except Fault as error:
            return str(error)

    async def stop(self) -> None:
        with suppress(Fault):  # a node that is lost stops its engines by itself
            await self._call_agent("stop", self._key)


class NodeServer(RpcServer):
    """All that Gearshift listens with on a node's network address.

    Engines stay on their private sockets, so none of their own routes can be reached through it.
    """

    def __init__(
        self, instances: Mapping[str, Instance], secret: str, on_disconnect: Callable[[], object]
    ) -> None:
        super().__init__(instances, self._require_secret)
        self.runner.app.router.add_get("/session", self._session)
        self._authorization = f"Bearer {secret}".encode()
        self._on_disconnect = on_disconnect

    async def open(self, host: str, port: int) -> str:
        allow_many_connections()
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            listener = socket.create_server((host, port), family=family)
        except OSError as error:
            raise Fault(f"It cannot listen: {error.strerror}. See `cluster.node_port`.") from None
        await self.runner.setup()
        await web.SockSite(self.runner, listener, backlog=BACKLOG).start()
        return url_of(listener)

    @web.middleware
    async def _require_secret(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if not hmac.compare_digest(given, self._authorization):
            raise web.HTTPUnauthorized
        return await handler(request)

    async def _session(self, request: web.Request) -> web.StreamResponse:
        """A reply that never ends. When the connection does, each side knows the other is gone."""
        response = web.StreamResponse()
        try:
            await response.prepare(request)
            await asyncio.Event().wait()
        finally:
            self._on_disconnect()
        return response
