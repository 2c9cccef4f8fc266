"""uvicorn's HTTP protocol, with the limits on heads, idle time and slow readers that ASGI lacks."""

import asyncio
from collections.abc import Callable
from itertools import chain
from math import inf
from typing import Any, ClassVar

import httptools
import msgspec
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from gateway.config.schema import Config
from gateway.errors import Code

MAX_HEAD_BYTES = 64 * 1024  # twice nginx's default, so whatever a proxy lets through is accepted
_CHECKS_PER_TIMEOUT = 8  # a timeout is noticed at most an eighth late


def protocol(settings: Callable[[], Config]) -> type[asyncio.Protocol]:
    """The class for `uvicorn.Config(http=...)`."""
    return type("HttpProtocol", (HttpProtocol,), {"settings": staticmethod(settings)})


class HttpProtocol(HttpToolsProtocol):
    """Drops a client that is idle, or slow to send a head or to read a reply.

    One periodic timer checks the connection, so no request or chunk pays for a timer of its own.
    `read_json` refuses slow bodies.
    """

    settings: ClassVar["staticmethod[[], Config]"]

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        # A connection awaits a head, answers, then idles. A clock that is not running is at `inf`.
        self._awaited_since, self._idle_since = self.loop.time(), inf
        self._head_bytes = 0  # counted since the last piece of a body, so trailers count too
        self._read_at = self.loop.time()
        self._unread_bytes = 0
        self._pipelined = False
        self._check()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._pipelined:
            return
        if self._idle_since < inf:
            self._awaited_since, self._idle_since = self.loop.time(), inf
        self._head_bytes += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            if not self._pipelined:
                self._refuse_malformed()
        if self._head_bytes > MAX_HEAD_BYTES and not self._pipelined:
            self._refuse_head()

    def on_message_begin(self) -> None:
        # uvicorn would queue pipelined requests without bound, and tell only the last of them that
        # the client has gone. Closing after this reply has them sent again (RFC 9112, 9.3.2).
        if self._answering:
            self._pipelined = True
            self.cycle.keep_alive = False
            raise ConnectionAbortedError  # stops the parser
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        size = len(self.url) + sum(map(len, chain(*self.headers))) + 4 * len(self.headers)
        if size > MAX_HEAD_BYTES:
            self._refuse_head()
            raise ConnectionAbortedError
        self._awaited_since, self._head_bytes = inf, 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self.scope["gearshift.body_arrived"] = True  # type: ignore[typeddict-unknown-key]
        super().on_message_complete()

    def on_response_complete(self) -> None:
        """Replaces uvicorn's, which would set a timer or begin a pipelined request."""
        self._idle_since = self.loop.time()
        self.flow.resume_reading()

    def resume_writing(self) -> None:
        self._read_at = self.loop.time()
        super().resume_writing()

    def _should_upgrade(self) -> bool:
        return True  # keeps uvicorn from starting a request that `_decline_upgrade` will repeat

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client and `curl --http2` offer HTTP/2, whereupon the parser skips the body.

        So the request is parsed again, without the offer.
        """
        method = self.parser.get_method()
        if method == b"CONNECT":
            self._refuse_malformed()
            return
        lines = [b"%b %b HTTP/%b" % (method, self.url, self.parser.get_http_version().encode())]
        lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.data_received(b"\r\n".join([*lines, b"", rest]))

    @property
    def _answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _check(self) -> None:
        now, timeout = self.loop.time(), self.settings().limits.client_timeout
        self._timer: asyncio.TimerHandle = self.loop.call_later(
            min(timeout, self.timeout_keep_alive) / _CHECKS_PER_TIMEOUT, self._check
        )
        unread = self.transport.get_write_buffer_size()
        if unread < self._unread_bytes or not self._unread_bytes:
            self._read_at = now
        self._unread_bytes = unread
        if now - self._read_at >= timeout:
            self.transport.abort()  # close() would wait for the very buffer that is stuck
        elif now >= min(self._awaited_since + timeout, self._idle_since + self.timeout_keep_alive):
            self.transport.close()

    def _refuse_malformed(self) -> None:
        self._refuse(400, Code.INVALID_REQUEST, "Expected an HTTP/1.1 request, without TLS.")

    def _refuse_head(self) -> None:
        message = f"The URL and headers are over {MAX_HEAD_BYTES:,} bytes. Send fewer."
        self._refuse(431, Code.REQUEST_TOO_LARGE, message)

    def _refuse(self, status: int, code: Code, message: str) -> None:
        """Send an error for input that never became a request, and hang up."""
        if self.transport.is_closing():
            return
        if not (self._answering and self.cycle.response_started):
            error = {"message": message, "type": "invalid_request_error", "param": None}
            body = msgspec.json.encode({"error": error | {"code": code}})
            head = b"content-type: application/json\r\nconnection: close\r\ncontent-length: %d"
            self.transport.write(STATUS_LINE[status] + head % len(body) + b"\r\n\r\n" + body)
        if self._answering:
            self.cycle.disconnected = True
        self.transport.close()
