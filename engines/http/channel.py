"""HTTP/1.1 replies on one socket. A general client would cost a third of the whole relay.

Every failure here is an `OSError`.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import httptools

T = TypeVar("T")

MAX_UNREAD_BYTES = 2**16  # Beyond this the socket is left unread, which slows the server down.
MAX_HEAD_BYTES = 2**16  # Far above any real head; it bounds memory if a server goes astray.


class BadReply(OSError):
    """What came back is not HTTP."""


class HttpResponse:
    """A reply, filled by its channel as it arrives. Whoever asked for it closes it."""

    def __init__(self, transport: asyncio.Transport, loop: asyncio.AbstractEventLoop) -> None:
        self.status = 0
        self.content_type = b""
        self.head: asyncio.Future[None] = loop.create_future()
        """Done once the status and the headers are in."""
        self.unread = b""
        self.ended = False
        """Nothing more will arrive, and the socket is no longer this reply's."""
        self._transport = transport
        self._loop = loop
        self._error: OSError | None = None
        self._reader: asyncio.Future[Any] | None = None
        self._take: Callable[[bytes], object] = bytes

    def pour(self, take: Callable[[bytes], T | None]) -> Awaitable[T]:
        """Give `take` the body as it arrives, until it returns something or raises.

        At the body's end it is given no bytes, and must do one or the other.
        """
        self._reader = reader = self._loop.create_future()
        self._take = take
        if self.unread or self.ended:
            if len(self.unread) > MAX_UNREAD_BYTES and not self.ended:
                self._transport.resume_reading()
            self.announce()
        return reader

    def readany(self) -> Awaitable[bytes]:
        """What has arrived of the body, as soon as anything has. Empty at its end."""
        return self.pour(bytes)

    async def read(self) -> bytes:
        """The rest of the body."""
        pieces = []
        while data := await self.readany():
            pieces.append(data)
        return b"".join(pieces)

    def close(self) -> None:
        """Hang up, which is what cancels the work. A whole reply's socket is in the pool."""
        if not self.ended:
            self.end(ConnectionAbortedError())
            self._transport.abort()
        # Each of these refers back to the reader, and so would keep its request in memory.
        self._take = bytes
        if self._error:
            self._error.__traceback__ = None

    def end(self, error: OSError | None = None) -> None:
        if not self.ended:
            self.ended, self._error = True, error
            if error and not self.head.done():
                self.head.set_exception(error)
            self.announce()

    def announce(self) -> None:
        """Give the reader what there is, or hold the server back if nobody is reading."""
        reader = self._reader
        if reader is None or reader.done():
            if len(self.unread) > MAX_UNREAD_BYTES and not self.ended:
                self._transport.pause_reading()
            return
        data, self.unread = self.unread, b""
        try:
            result = self._take(data) if data else None
            if result is None and self.ended:
                if self._error:
                    raise self._error
                result = self._take(b"")
        except Exception as error:
            reader.set_exception(error)
        else:
            if result is not None:
                reader.set_result(result)


class Channel(asyncio.Protocol):
    """Carries one request at a time. The `on_` methods are called by the parser."""

    transport: asyncio.Transport
    _response: HttpResponse

    def __init__(self, freed: Callable[["Channel"], None] = lambda _: None) -> None:
        """`freed` is called whenever a reply has ended and the socket could carry another."""
        self._freed = freed
        self._loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self._parser = httptools.HttpResponseParser(self)
        # A reply is never passed on as it came, so forgiving a sloppy one smuggles nothing.
        self._parser.set_dangerous_leniencies(
            lenient_headers=True,
            lenient_optional_cr_before_lf=True,
            lenient_spaces_after_chunk_size=True,
        )
        self._asked = False
        self._delimited = False  # If not, the body ends when the connection does.
        self._head_bytes = 0  # Received since the last of a body, so trailers count too.

    def ask(self, head: bytes, body: bytes = b"") -> HttpResponse:
        self._response = response = HttpResponse(self.transport, self._loop)
        self._asked, self._head_bytes = True, 0
        if self.transport.is_closing():
            response.end(ConnectionResetError())
        else:
            self.transport.write(head + body)
        return response

    def abort(self, error: type[OSError] = ConnectionAbortedError) -> None:
        if self._asked:
            self._response.end(error())
        self.transport.abort()

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.abort(BadReply)
        if self._head_bytes > MAX_HEAD_BYTES:
            self.abort(BadReply)
        elif self._asked:
            self._response.announce()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._asked:
            whole = self._response.status and not self._delimited and exc is None
            self._response.end(None if whole else ConnectionResetError())
        self.closed.set_result(None)
        del self._parser  # It refers back to this object.

    def on_message_begin(self) -> None:
        if not self._asked:
            raise BadReply  # It must not pass for the answer to the next request.
        self._delimited = False

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name == b"content-type":
            self._response.content_type = value
        elif name in (b"content-length", b"transfer-encoding"):
            self._delimited = True

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:  # The real reply follows a 1xx.
            self._response.status = status
            if not self._response.head.done():
                self._response.head.set_result(None)

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        self._response.unread += body

    def on_message_complete(self) -> None:
        if not self._response.status:
            return
        self._asked = False
        self._response.end()
        # A server may refuse a request before it has read all of it.
        if self._parser.should_keep_alive() and not self.transport.get_write_buffer_size():
            self._freed(self)
        else:
            self.transport.abort()
