"""The HTTP headers that Gearshift reads and writes."""

import re
from collections.abc import Awaitable, Mapping
from functools import lru_cache
from random import getrandbits
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gateway.runtime.request import Route

REQUEST_ID = b"x-request-id"
TRACEPARENT = b"traceparent"
VARIANT = b"x-gearshift-variant"
CONVERSATION = b"x-gearshift-conversation"
TASK = b"x-gearshift-task"
PRIORITY = b"x-gearshift-priority"
REASON = b"x-gearshift-reason"
TOOLS_DROPPED = b"x-gearshift-tools-dropped"
REPLACED = b"x-gearshift-replaced"
IGNORED = b"x-gearshift-ignored"
ESTIMATED = b"x-gearshift-estimated"

Header = tuple[bytes, bytes]

_MAX_VALUE_CHARACTERS = 256  # Escaped, still within the 4 kB that nginx gives a reply's headers.
_PRINTABLE = "".join(chr(code) for code in range(0x20, 0x7F) if chr(code) != "%")
_USABLE_ID = re.compile(rb"[\w.:/=+@-]{1,128}")  # It goes into log lines unquoted.
# W3C Trace Context: version, trace, parent and flags. A later version may add fields.
_TRACEPARENT = re.compile(rb"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}\b")


@lru_cache(maxsize=256)
def _escaped(text: str) -> bytes:
    return quote(text.strip(), _PRINTABLE, errors="replace").encode()


def as_value(text: str) -> bytes:
    """Anything but printable ASCII is percent-encoded, so that no text can end a header."""
    return _escaped(text[:_MAX_VALUE_CHARACTERS])


def of_route(route: Route) -> list[Header]:
    found = [(VARIANT, as_value(route.variant)), (REASON, as_value(route.reason.text))]
    return found + of_replaced(route.replaced) if route.replaced else found


def of_replaced(kinds: frozenset[str]) -> list[Header]:
    return [(REPLACED, as_value(", ".join(sorted(kinds))))] if kinds else []


def new_id(prefix: str) -> str:
    return f"{prefix}{getrandbits(96):024x}"


def request_id(scope: Scope) -> str:
    """The client's own id if it sent a usable one, else a new one. The same on every call."""
    known: str | None = scope.get("gearshift.request_id")
    if known is None:
        sent = dict(scope["headers"]).get(REQUEST_ID, b"")
        known = sent.decode() if _USABLE_ID.fullmatch(sent) else new_id("req_")
        scope["gearshift.request_id"] = known
    return known


def trace_id(sent: Mapping[bytes, bytes]) -> str:
    """Empty if there is no `traceparent`, or it is malformed, which the standard says to ignore."""
    match = TRACEPARENT in sent and _TRACEPARENT.match(sent[TRACEPARENT].lower())
    return match[1].decode() if match else ""


def with_request_id(app: ASGIApp) -> ASGIApp:
    """Put `x-request-id` on every reply."""

    def identified(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope["type"] != "http":
            return app(scope, receive, send)
        header = (REQUEST_ID, request_id(scope).encode())

        def send_with_id(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), header]
            return send(message)

        return app(scope, receive, send_with_id)

    return identified
