"""The access rules, in the order in which they apply."""

import time
from collections.abc import Awaitable, Callable, Mapping

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gateway.api.errors import error_response
from gateway.api.guards import cors, network
from gateway.api.guards.keys import Client, Keyring
from gateway.api.refusals import record_refusal
from gateway.config.schema import Config, Server
from gateway.errors import Code, GatewayError
from gateway.runtime.events import EventBus

# Whatever is not named here needs a key, so a new route is closed until somebody opens it.
_OPEN_PATHS = frozenset({"/health", "/ready", "/", "/docs", "/openapi.json", "/favicon.ico"})
_OPEN_FOLDER = "/static/"


class Gate:
    """ASGI middleware. It reads `settings` for each request, so a reload applies at once."""

    def __init__(self, app: ASGIApp, settings: Callable[[], Config], events: EventBus) -> None:
        self._app = app
        self._settings = settings
        self._events = events
        self._server: Server | None = None
        self._keyring = Keyring()

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope["type"] == "lifespan":
            return self._app(scope, receive, send)
        server = self._settings().server
        if server is not self._server:
            self._server = server
            self._keyring.update(server.api_keys)

        headers = dict(scope["headers"])
        # Watching the status page neither uses up a key's limits nor counts as a request.
        for_api = scope["path"].startswith("/v1/")
        try:
            if not server.api_keys:
                network.check_host(headers, server)
            if (origin := cors.foreign_origin(headers)) is not None:
                preflight = cors.is_preflight(scope.get("method", ""), headers)
                if cors.is_listed(origin, server):
                    send = cors.sharing_with(origin, send)
                elif preflight or not server.api_keys:
                    raise cors.refusal(origin)
                if preflight:
                    return cors.preflight(headers)(scope, receive, send)
            client = self._authorise(scope, headers, server)
            scope["gearshift.client"] = client.name if client else None
            metered = client if for_api else None
            if metered:
                metered.enter(time.monotonic())
        except GatewayError as error:
            if for_api:
                record_refusal(self._events, scope, error)
            return error_response(error, scope)(scope, receive, send)

        if metered:
            return self._serve_metered(metered, scope, receive, send)
        return self._app(scope, receive, send)

    def _authorise(
        self, scope: Scope, headers: Mapping[bytes, bytes], server: Server
    ) -> Client | None:
        path: str = scope["path"]
        for_admins = path.startswith("/admin/")
        if not server.api_keys:
            if for_admins and (
                cors.foreign_origin(headers) is not None or not network.is_local(scope, headers)
            ):
                raise GatewayError(
                    Code.FORBIDDEN,
                    "Without API keys, /admin/* answers only this machine, and no proxy or other "
                    "site. Add a key with `admin: true` to server.api_keys.",
                )
            return None
        if path in _OPEN_PATHS or path.startswith(_OPEN_FOLDER):
            return None
        if path == "/metrics" and server.open_metrics:
            return None
        client = self._keyring.identify(headers)
        if for_admins and not client.key.admin:
            raise GatewayError(
                Code.FORBIDDEN,
                f"The key '{client.name}' may not use /admin/*. "
                "Use a key that has `admin: true` in server.api_keys.",
            )
        return client

    async def _serve_metered(
        self, client: Client, scope: Scope, receive: Receive, send: Send
    ) -> None:
        running = True

        async def send_then_leave(message: Message) -> None:
            # The caller may send its next request on seeing this one's last byte, while the route
            # is still tidying up. That request must find the place free.
            nonlocal running
            await send(message)
            if message["type"] == "http.response.body" and not message.get("more_body"):
                running = False
                client.leave()

        try:
            await self._app(scope, receive, send_then_leave if client.key.concurrency else send)
        finally:
            if running:
                client.leave()
