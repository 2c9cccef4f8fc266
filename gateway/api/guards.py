"""The access rules that a request must pass before any route sees it: keys, hosts and origins."""

import time
from collections.abc import Awaitable, Callable, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gateway.api.errors import error_response, record_refusal
from gateway.config.schema import Config, Server
from gateway.errors import Code, GatewayError
from gateway.runtime.events import EventBus
from gateway.runtime.keys import ApiClient, Keyring

# Whatever is not named here needs a key, so a new route is closed until somebody opens it.
_OPEN_PATHS = frozenset({"/health", "/ready", "/", "/docs", "/openapi.json", "/favicon.ico"})
_OPEN_FOLDER = "/static/"
_ADMIN_PATHS = ("/admin/", "/api/pull", "/api/delete")
# Watching the server neither uses up a key's limits nor counts as a request.
_UNMETERED = ("/admin/", "/metrics", _OPEN_FOLDER)

# What Docker and Podman call the machine that runs a container.
_CONTAINER_HOSTS = ("host.docker.internal", "host.containers.internal")
_PROXY_HEADERS = (b"forwarded", b"via", b"x-forwarded-for", b"x-forwarded-host", b"x-real-ip")


class Guard:
    """ASGI middleware. It reads `settings` for each request, so a reload applies at once."""

    def __init__(
        self, app: ASGIApp, settings: Callable[[], Config], keyring: Keyring, events: EventBus
    ) -> None:
        self._app = app
        self._settings = settings
        self._events = events
        self._keyring = keyring

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope["type"] == "lifespan":
            return self._app(scope, receive, send)
        server = self._settings().server
        self._keyring.update(server.api_keys)

        headers = dict(scope["headers"])
        for_api = not (scope["path"] in _OPEN_PATHS or scope["path"].startswith(_UNMETERED))
        try:
            if not server.api_keys:
                _check_host(headers, server)
            if (origin := _foreign_origin(headers)) is not None:
                preflight = _is_preflight(scope.get("method", ""), headers)
                if _is_listed(origin, server):
                    send = _with_cors_headers(origin, send)
                elif preflight or not server.api_keys:
                    raise _origin_refused(origin)
                if preflight:
                    return _preflight_response(headers)(scope, receive, send)
            client = self._authorise(scope, headers, server)
            metered = client if for_api else None
            if metered:
                metered.enter(time.time())
        except GatewayError as error:
            if for_api:
                record_refusal(self._events, scope, error)
            return error_response(error, scope)(scope, receive, send)

        if metered:
            return self._serve_metered(metered, scope, receive, send)
        return self._app(scope, receive, send)

    def _authorise(
        self, scope: Scope, headers: Mapping[bytes, bytes], server: Server
    ) -> ApiClient | None:
        path: str = scope["path"]
        scope["gearshift.key"] = ""
        if not server.api_keys:
            if path.startswith(_ADMIN_PATHS) and not is_admin(scope):
                raise GatewayError(
                    Code.FORBIDDEN,
                    f"Without API keys, {_route(path)} answers only this machine, and no proxy or "
                    "other site. Add a key with `admin: true` to server.api_keys.",
                )
            return None
        if path in _OPEN_PATHS or path.startswith(_OPEN_FOLDER):
            return None
        if path == "/metrics" and server.open_metrics:
            return None
        client = scope["gearshift.client"] = identify(self._keyring, headers)
        scope["gearshift.key"] = client.key.key
        if path.startswith(_ADMIN_PATHS) and not client.key.admin:
            raise _not_for(client, path, "Use a key that has `admin: true`")
        if path == "/metrics" and client.key.models is not None:
            raise _not_for(client, path, "They name every model, so use a key that has no `models`")
        return client

    async def _serve_metered(
        self, client: ApiClient, scope: Scope, receive: Receive, send: Send
    ) -> None:
        running = True

        async def send_then_leave(message: Message) -> None:
            # The caller may send its next request on seeing this one's last byte, while the route
            # is still tidying up. That request must not count as concurrent.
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


def identify(keyring: Keyring, headers: Mapping[bytes, bytes]) -> ApiClient:
    # Some Anthropic clients send both headers, one of them a placeholder: either may match.
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    bearer = token if scheme.lower() == b"bearer" else b""
    offered = [text for text in (bearer, headers.get(b"x-api-key", b"")) if text.strip()]
    for text in offered:
        if client := keyring.holder(text):
            return client
    raise GatewayError(
        Code.INVALID_API_KEY,
        "The API key is not one of this server's. Check it against server.api_keys."
        if offered
        else "An API key is needed. Send 'Authorization: Bearer KEY' or 'x-api-key: KEY'.",
    )


def client_of(scope: Scope) -> ApiClient | None:
    """Who sent a request that needs a key. `None` on a server without keys."""
    return scope.get("gearshift.client")


def names_for(scope: Scope, config: Config) -> Mapping[str, str]:
    """The names that the caller may use, each with its model. To it, no others exist."""
    client = client_of(scope)
    return client.names(config) if client else config.names


def is_admin(scope: Scope) -> bool:
    """For a request that needs a key. On a server without keys, this machine is the admin."""
    if client := client_of(scope):
        return client.key.admin
    headers = dict(scope["headers"])
    return _foreign_origin(headers) is None and _is_local(scope, headers)


def _not_for(client: ApiClient, path: str, advice: str) -> GatewayError:
    message = f"The key '{client.name}' may not use {_route(path)}. {advice} in server.api_keys."
    return GatewayError(Code.FORBIDDEN, message)


def _route(path: str) -> str:
    return "/admin/*" if path.startswith("/admin/") else path[:100]


def check_bind(server: Server) -> None:
    """Refuses to listen beyond loopback without API keys."""
    if not (server.api_keys or server.allow_unauthenticated or _is_loopback(server.host)):
        raise GatewayError(
            Code.FORBIDDEN,
            f"Listening on {server.host or 'every address'} with no API key would let anyone on "
            "the network in. Set server.api_keys, or server.allow_unauthenticated if you mean it.",
        )


def _check_host(headers: Mapping[bytes, bytes], server: Server) -> None:
    """Stops DNS rebinding: a page whose own name has been pointed at this machine.

    An address cannot be rebound, so any is accepted.
    """
    name = _requested_host(headers)
    if _address(name) or _is_loopback(name) or name in ("", server.host.lower(), *_CONTAINER_HOSTS):
        return
    if not any(fnmatchcase(name, _host_name(allowed)) for allowed in server.allowed_hosts):
        raise GatewayError(
            Code.FORBIDDEN,
            f"This server has no API keys, so it does not answer to the name {name!r}. "
            "Add the name to server.allowed_hosts, or set server.api_keys.",
        )


def _is_local(scope: Scope, headers: Mapping[bytes, bytes]) -> bool:
    """Whether a request began on this machine.

    A reverse proxy connects from loopback for anybody. It shows in the headers that it adds, or in
    the public name that it passes on.
    """
    peer = scope.get("client")
    return (
        peer is not None
        and _is_loopback(peer[0])
        and not any(name in headers for name in _PROXY_HEADERS)
        and (_is_loopback(name := _requested_host(headers)) or name in ("0.0.0.0", "::"))
    )


def _requested_host(headers: Mapping[bytes, bytes]) -> str:
    return _host_name(headers.get(b"host", b"").decode("latin-1"))


def _host_name(authority: str) -> str:
    if authority.startswith("["):
        return authority[1:].partition("]")[0].lower()
    return authority.partition(":")[0].lower().removesuffix(".")


def _is_loopback(name: str) -> bool:
    if address := _address(name):
        return address.is_loopback
    return name.lower().rpartition(".")[2] == "localhost"  # reserved, with subdomains: RFC 6761


@lru_cache(maxsize=32)  # the same few names come with every request, and parsing one takes 3 µs
def _address(name: str) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(name)
    except ValueError:
        return None
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address


def _foreign_origin(headers: Mapping[bytes, bytes]) -> str | None:
    """The origin of the page that sent a request, unless that page is the gateway's own."""
    origin = headers.get(b"origin")
    if origin is None or origin.lower().partition(b"://")[2] == headers.get(b"host", b"?").lower():
        return None
    return origin.decode("latin-1")


def _is_listed(origin: str, server: Server) -> bool:
    origin = origin.lower()
    listed = (entry.lower().rstrip("/") for entry in server.cors_origins)
    # Only `*` is a wildcard. The brackets of an IPv6 address would read as a set of characters.
    return any(fnmatchcase(origin, entry.replace("[", "[[]")) for entry in listed)


def _origin_refused(origin: str) -> GatewayError:
    return GatewayError(
        Code.FORBIDDEN,
        f"Pages from {origin!r} may not call this server. Add that origin to server.cors_origins.",
    )


def _is_preflight(method: str, headers: Mapping[bytes, bytes]) -> bool:
    return method == "OPTIONS" and b"access-control-request-method" in headers


def _preflight_response(headers: Mapping[bytes, bytes]) -> Response:
    # The wildcard would not cover Authorization, so the headers asked for are named back.
    asked = headers.get(b"access-control-request-headers", b"").decode("latin-1")
    return Response(
        status_code=204,
        headers={
            "access-control-allow-methods": "GET, POST, DELETE",
            "access-control-allow-headers": asked,
            "access-control-allow-private-network": "true",
            "access-control-max-age": "600",
        },
    )


def _with_cors_headers(origin: str, send: Send) -> Send:
    """Lets the page read the reply, be it an answer or an error."""
    shared = [
        (b"access-control-allow-origin", origin.encode("latin-1")),
        (b"access-control-expose-headers", b"*"),
        (b"vary", b"origin"),
    ]

    async def send_with_headers(message: Message) -> None:
        if message["type"] == "http.response.start":
            message = {**message, "headers": [*message.get("headers", ()), *shared]}
        await send(message)

    return send_with_headers
