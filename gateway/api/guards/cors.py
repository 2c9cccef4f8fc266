"""Which web pages may call the API, and the headers that tell a browser so."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

from starlette.responses import Response
from starlette.types import Message, Send

from gateway.config.schema import Server
from gateway.errors import Code, GatewayError


def foreign_origin(headers: Mapping[bytes, bytes]) -> str | None:
    """The origin of the page that sent a request, unless that page is the gateway's own."""
    origin = headers.get(b"origin")
    if origin is None or origin.lower().partition(b"://")[2] == headers.get(b"host", b"?").lower():
        return None
    return origin.decode("latin-1")


def is_listed(origin: str, server: Server) -> bool:
    origin = origin.lower()
    listed = (entry.lower().rstrip("/") for entry in server.cors_origins)
    # Only `*` is a wildcard. The brackets of an IPv6 address would read as a set of characters.
    return any(fnmatchcase(origin, entry.replace("[", "[[]")) for entry in listed)


def refusal(origin: str) -> GatewayError:
    return GatewayError(
        Code.FORBIDDEN,
        f"Pages from {origin!r} may not call this server. Add that origin to server.cors_origins.",
    )


def is_preflight(method: str, headers: Mapping[bytes, bytes]) -> bool:
    return method == "OPTIONS" and b"access-control-request-method" in headers


def preflight(headers: Mapping[bytes, bytes]) -> Response:
    # The wildcard would not cover Authorization, so the headers asked for are named back.
    asked = headers.get(b"access-control-request-headers", b"").decode("latin-1")
    return Response(
        status_code=204,
        headers={
            "access-control-allow-methods": "GET, POST",
            "access-control-allow-headers": asked,
            "access-control-allow-private-network": "true",
            "access-control-max-age": "600",
        },
    )


def sharing_with(origin: str, send: Send) -> Send:
    """Lets the page read the reply, be it an answer or an error."""
    shared = [
        (b"access-control-allow-origin", origin.encode("latin-1")),
        (b"access-control-expose-headers", b"*"),
        (b"vary", b"origin"),
    ]

    async def send_shared(message: Message) -> None:
        if message["type"] == "http.response.start":
            message = {**message, "headers": [*message.get("headers", ()), *shared]}
        await send(message)

    return send_shared
