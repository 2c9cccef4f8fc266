"""The two ways to carry HTTP to a server. Every failure here is an `OSError`.

`NetworkTransport` is aiohttp, which brings name lookup, TLS and proxies. `LocalTransport` is plain
HTTP/1.1 on a socket of this machine, where aiohttp would be a large share of a request's cost.
"""

import asyncio
import errno
import io
import ssl
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Mapping
from functools import cache
from importlib import import_module
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

import httptools
from yarl import URL

if TYPE_CHECKING:
    import aiohttp

CONNECT_SECONDS = 10.0
IDLE_SECONDS = 4.0  # uvicorn and llama-server hang up after 5.
MAX_UNREAD_BYTES = 2**16  # Beyond this the socket is left unread, which slows the server down.
MAX_HEAD_BYTES = 2**16  # Far above any real head; bounds memory if a server misbehaves.

_COPIED_BYTES = 2**20  # Joining a smaller body to its head costs less than a second write.
_STOPPED = "It has been stopped."


class BadReply(OSError):
    """What came back is not HTTP."""


class CannotConnect(OSError):
    """No connection was made, so nothing was sent."""


class HttpResponse(ABC):
    """A response whose head has arrived. Whoever asked for it closes it."""

    status = 0
    content_type = b""
    ended = False
    """True once nothing more will arrive."""

    @abstractmethod
    def readany(self) -> Awaitable[bytes]:
        """What has arrived of the body, as soon as anything has. Empty at its end."""

    @abstractmethod
    def close(self) -> None:
        """Hang up, which cancels the server's work. After a whole body, does nothing."""

    async def read(self) -> bytes:
        """The rest of the body."""
        pieces = []
        while data := await self.readany():
            pieces.append(data)
        return b"".join(pieces)


class NetworkTransport:
    def __init__(self, headers: Mapping[str, str], proxy: URL | None) -> None:
        self._headers, self._proxy = headers, proxy
        self._session: aiohttp.ClientSession | None = None
        self._open: set[HttpResponse] = set()
        self._closed = False

    async def request(self, method: str, url: URL, body: bytes) -> HttpResponse:
        session = await self._ready_session()
        import aiohttp

        data = io.BytesIO(body) if body else None
        try:
            response = await session.request(
                method,
                url,
                data=data,
                headers=self._headers,
                proxy=self._proxy,
                allow_redirects=False,
            )
        except TimeoutError:
            raise
        except aiohttp.ClientHttpProxyError as error:
            proxy = error.request_info.url.origin()
            raise CannotConnect(f"The proxy {proxy} answers {error.status}.") from None
        except (aiohttp.ClientConnectorError, aiohttp.InvalidURL, UnicodeError) as error:
            cause = getattr(error, "os_error", error)
            raise CannotConnect(str(cause)) from cause
        except aiohttp.ClientResponseError:
            raise BadReply from None
        except aiohttp.ClientError:
            raise ConnectionResetError from None
        return _NetworkResponse(response, self._open)

    async def close(self) -> None:
        self._closed = True
        for response in list(self._open):  # Closing the session alone would not wake its reader.
            response.close()
        if self._session:
            await self._session.close()

    async def _ready_session(self) -> "aiohttp.ClientSession":
        if self._proxy and self._proxy.scheme not in ("http", "https"):
            raise CannotConnect("A proxy's URL must begin with http:// or https://.")
        if self._session is None:
            await asyncio.to_thread(_load_tls)
        if self._closed:
            raise CannotConnect(_STOPPED)
        if self._session is None:  # Unless another request has made it meanwhile.
            import aiohttp

            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(
                    limit=0, keepalive_timeout=IDLE_SECONDS, ssl=_load_tls(), use_dns_cache=False
                ),
                timeout=aiohttp.ClientTimeout(connect=CONNECT_SECONDS),
                cookie_jar=aiohttp.DummyCookieJar(),
                max_field_size=MAX_HEAD_BYTES,
                read_bufsize=MAX_UNREAD_BYTES // 2,  # It pauses at twice this.
            )
        return self._session


@cache
def _load_tls() -> ssl.SSLContext:
    """Blocks: imports aiohttp, and reads the system's certificates or those of SSL_CERT_FILE."""
    import_module("aiohttp")
    return ssl.create_default_context()


class _NetworkResponse(HttpResponse):
    def __init__(self, response: "aiohttp.ClientResponse", unclosed: set[HttpResponse]) -> None:
        self.status, self.content_type = response.status, response.content_type.encode()
        self._response, self._unclosed = response, unclosed
        unclosed.add(self)

    async def readany(self) -> bytes:
        try:
            data = await self._response.content.readany()
        except Exception as error:
            error.__traceback__ = None  # aiohttp keeps the error, which would keep the request.
            self.close()
            raise ConnectionResetError from None
        self.ended = self._response.content.is_eof()
        return data

    def close(self) -> None:
        self.ended = True
        self._unclosed.discard(self)
        self._response.close()


class LocalTransport:
    """A pool of connections. It has no limit, since the scheduler sets one."""

    def __init__(self, headers: Mapping[str, str], socket: Path | None) -> None:
        self._headers = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self._socket = socket
        self._open: set[_Connection] = set()
        self._idle_until: dict[_Connection, float] = {}  # The oldest comes first.
        self._timer: asyncio.TimerHandle | None = None
        self._closed = False

    async def request(self, method: str, url: URL, body: bytes) -> HttpResponse:
        length = "" if method == "GET" else f"Content-Length: {len(body)}\r\n"
        head = (
            f"{method} {url.raw_path_qs} HTTP/1.1\r\nHost: {url.host_port_subcomponent}\r\n"
            f"{self._headers}{length}\r\n"
        )
        # The newest idle connection is used first, so that spare ones expire.
        connection = self._idle_until.popitem()[0] if self._idle_until else await self._connect(url)
        response = connection.send(head.encode(), body)
        try:
            await response.head
            if not response.status:
                await response.readany()  # Raises the error that ended it.
        except BaseException as error:
            response.close()
            if isinstance(error, ConnectionError):  # The older ones are likely to be closed too.
                self._expire(everything=True)
            raise
        return response

    async def close(self) -> None:
        self._closed = True
        self._expire(everything=True)
        for connection in self._open:
            connection.abort()
        if self._open:
            await asyncio.wait([connection.closed for connection in self._open])

    def keep(self, connection: "_Connection") -> None:
        self._idle_until[connection] = monotonic() + IDLE_SECONDS
        if self._timer is None:
            self._expire()

    def forget(self, connection: "_Connection") -> None:
        self._open.discard(connection)
        self._idle_until.pop(connection, None)

    async def _connect(self, url: URL) -> "_Connection":
        if self._closed:
            raise CannotConnect(_STOPPED)
        loop, connection = asyncio.get_running_loop(), _Connection(self)
        async with asyncio.timeout(CONNECT_SECONDS):
            try:
                if self._socket:
                    await loop.create_unix_connection(lambda: connection, str(self._socket))
                else:
                    await loop.create_connection(lambda: connection, url.host or "", url.port or 80)
            except OSError as error:
                raise CannotConnect(str(error)) from error
        if self._closed:
            connection.abort()
        elif not connection.closed.done():
            self._open.add(connection)
        return connection

    def _expire(self, *, everything: bool = False) -> None:
        """One timer serves the whole pool, so that no request pays for one."""
        if self._timer:
            self._timer.cancel()
        self._timer, now = None, monotonic()
        for connection, until in list(self._idle_until.items()):
            if until > now and not everything:
                self._timer = asyncio.get_running_loop().call_later(until - now, self._expire)
                return
            del self._idle_until[connection]
            connection.abort()


class _LocalResponse(HttpResponse):
    def __init__(self, socket: asyncio.Transport, loop: asyncio.AbstractEventLoop) -> None:
        self.head: asyncio.Future[None] = loop.create_future()
        self._socket, self._loop = socket, loop
        self._unread = b""
        self._error: type[OSError] | OSError | None = None
        self._reader: asyncio.Future[bytes] | None = None

    def readany(self) -> Awaitable[bytes]:
        self._reader = reader = self._loop.create_future()
        if self._unread or self.ended:
            if len(self._unread) > MAX_UNREAD_BYTES and not self.ended:
                self._socket.resume_reading()
            self.feed(b"")
        return reader

    def close(self) -> None:
        if not self.ended:
            self.end(ConnectionAbortedError)
            self._socket.abort()

    def feed(self, data: bytes) -> None:
        """Give the reader all that has arrived. With no reader, keep it, up to a limit."""
        reader, self._reader = self._reader, None
        self._unread += data
        if reader is None or reader.cancelled():
            if len(self._unread) > MAX_UNREAD_BYTES and not self.ended:
                self._socket.pause_reading()
        elif self._error and not self._unread:
            reader.set_exception(self._error)
        else:
            reader.set_result(self._unread)
            self._unread = b""

    def end(self, error: type[OSError] | OSError | None = None) -> None:
        """From here on the socket may carry another request, so this object leaves it alone."""
        if not self.ended:
            self.ended, self._error = True, error
            if not self.head.done():
                self.head.set_result(None)
            self.feed(b"")


class _Connection(asyncio.Protocol):
    """Carries one request at a time. The parser calls the `on_` methods."""

    _socket: asyncio.Transport
    _response: _LocalResponse

    def __init__(self, pool: LocalTransport) -> None:
        self._pool = pool
        self._loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self._parser = httptools.HttpResponseParser(self)
        # A response is never forwarded as it came, so a lenient parser allows no smuggling.
        self._parser.set_dangerous_leniencies(
            lenient_headers=True,
            lenient_optional_cr_before_lf=True,
            lenient_spaces_after_chunk_size=True,
        )
        self._busy = False
        self._delimited = False  # If not, the body ends when the connection does.
        self._head_bytes = 0  # Counted since the last piece of a body, so trailers count too.

    def send(self, head: bytes, body: bytes) -> _LocalResponse:
        self._response = response = _LocalResponse(self._socket, self._loop)
        self._busy, self._head_bytes = True, 0
        if self._socket.is_closing():
            response.end(ConnectionResetError)
        elif len(body) < _COPIED_BYTES:
            self._socket.write(head + body)
        else:
            self._socket.write(head)
            self._socket.write(body)
        return response

    def abort(self, error: type[OSError] = ConnectionAbortedError) -> None:
        if self._busy:
            self._response.end(error)
        self._socket.abort()

    def connection_made(self, transport: Any) -> None:
        self._socket = transport

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.abort(BadReply)
        if self._head_bytes > MAX_HEAD_BYTES:
            self.abort(BadReply)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._busy and isinstance(exc, MemoryError):
            self._response.end(OSError(errno.ENOMEM, "Cannot allocate memory"))
        elif self._busy:
            whole = self._response.status and not self._delimited and exc is None
            self._response.end(None if whole else ConnectionResetError)
        self._pool.forget(self)
        self.closed.set_result(None)
        del self._parser  # It refers back to this object.

    def on_message_begin(self) -> None:
        if not self._busy:
            raise BadReply  # It must not be taken for the response to the next request.
        self._delimited = False

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name == b"content-type":
            self._response.content_type = value
        elif name in (b"content-length", b"transfer-encoding"):
            self._delimited = True

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:  # The real response follows a 1xx.
            self._response.status = status
            if not self._response.head.done():
                self._response.head.set_result(None)

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        self._response.feed(body)

    def on_message_complete(self) -> None:
        if not self._response.status:
            return
        self._busy = False
        self._response.end()
        # A server may refuse a request before it has read all of it.
        if self._parser.should_keep_alive() and not self._socket.get_write_buffer_size():
            self._socket.resume_reading()  # A large body may have paused it.
            self._pool.keep(self)
        else:
            self._socket.abort()
