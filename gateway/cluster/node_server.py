"""The one thing that Gearshift listens with on a node's network address.

Engines stay on their private sockets, so none of their own routes can be reached through it.
"""

import asyncio
import hmac
import socket
from collections.abc import Awaitable, Callable, Mapping
from contextlib import aclosing
from typing import TypeVar

import msgspec
from aiohttp import web

from engines.base import Instance
from engines.errors import EngineError, Fault, Refused
from engines.messages import Generation
from gateway.cluster.wire import Documents, Failure, Inputs, Reply
from gateway.listener import BACKLOG, allow_many_connections, url_of

T = TypeVar("T")

_encode = msgspec.json.Encoder().encode


class NodeServer:
    def __init__(
        self, instances: Mapping[str, Instance], secret: str, on_disconnect: Callable[[], object]
    ) -> None:
        self._instances = instances
        self._authorization = f"Bearer {secret}".encode()
        self._on_disconnect = on_disconnect
        # No limit on size: the gateway has applied its own, and a stranger's body is never read.
        app = web.Application(middlewares=[self._require_secret], client_max_size=0)
        app.router.add_get("/session", self._session)
        app.router.add_post("/{engine}/generate", self._generate)
        app.router.add_post("/{engine}/{question:embed|rerank|count}", self._answer)
        self._runner = web.AppRunner(
            app, handler_cancellation=True, access_log=None, shutdown_timeout=0.1
        )

    async def open(self, host: str, port: int) -> str:
        allow_many_connections()
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            listener = socket.create_server((host, port), family=family)
        except OSError as error:
            raise Fault(f"It cannot listen: {error.strerror}. See `cluster.node_port`.") from None
        await self._runner.setup()
        await web.SockSite(self._runner, listener, backlog=BACKLOG).start()
        return url_of(listener)

    async def close(self) -> None:
        await self._runner.cleanup()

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

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse()
        try:
            generation = await _body(request, Generation)
            async with aclosing(self._instance(request).generate(generation)) as events:
                await response.prepare(request)
                async for event in events:
                    await response.write(_encode(event) + b"\n")
        except EngineError as error:
            await response.prepare(request)
            await response.write(_encode(Failure.of(error)) + b"\n")
        except ConnectionError:
            pass  # the gateway has cancelled the request
        return response

    async def _answer(self, request: web.Request) -> web.Response:
        reply: Reply[object]
        try:
            instance = self._instance(request)
            match request.match_info["question"]:
                case "embed":
                    reply = Reply(await instance.embed(await _body(request, Inputs)))
                case "rerank":
                    asked = await _body(request, Documents)
                    reply = Reply(await instance.rerank(asked.query, asked.documents))
                case _:
                    reply = Reply(await instance.count_tokens(await _body(request, Generation)))
        except EngineError as error:
            reply = Reply(failure=Failure.of(error))
        return web.Response(body=_encode(reply), content_type="application/json")

    def _instance(self, request: web.Request) -> Instance:
        if (instance := self._instances.get(request.match_info["engine"])) is None:
            raise Fault("The engine has stopped.")
        return instance


async def _body(request: web.Request, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(await request.read(), type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Refused(f"The request cannot be read: {error}") from None
