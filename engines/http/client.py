"""HTTP to one server, with every failure turned into an `EngineError`."""

import asyncio
from functools import cache
from typing import Any, TypeVar

import msgspec

from engines.errors import EngineError, Fault, Refused
from engines.http.channel import Channel, HttpResponse
from engines.http.dialer import Dialer, Endpoint
from engines.http.failures import failure_of_reply
from engines.http.pool import Pool

T = TypeVar("T")

CONTROL_SECONDS = 10.0  # For a question that costs the server nothing, however busy it is.
_ERROR_BYTES = 2**16
_encode = msgspec.json.Encoder().encode


class HttpClient:
    """A path such as `models` is below the API's base; `/health` is below the server's root."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        dialer = Dialer(endpoint)
        self.address, self.is_local = dialer.address, dialer.is_local
        self._head = cache(dialer.head)
        self._pool = Pool(dialer)

    async def open(self, method: str, path: str, body: Any = None) -> HttpResponse:
        """Send a request, and return at its headers, whatever the status. The caller closes it."""
        try:
            data = b"" if body is None else _encode(body)
        except (UnicodeEncodeError, RecursionError, OverflowError) as error:
            raise Refused(f"The request cannot be written as JSON: {error}") from None
        length = b"" if method == "GET" else b"Content-Length: %d\r\n" % len(data)
        try:
            head = b"%b%b\r\n" % (self._head(method, path), length)
            try:
                return await _exchange(self._pool.take() or await self._dial(), head, data)
            except ConnectionError:
                # The server may have closed an idle connection just as we took it from the pool.
                return await _exchange(await self._dial(), head, data)
        except OSError as error:
            raise self.lost(error) from None

    async def post(self, path: str, body: Any) -> HttpResponse:
        """Like `open`, but raises the error that a status other than 200 stands for."""
        response = await self.open("POST", path, body)
        if response.status != 200:
            raise await self._failure(response)
        return response

    async def call(self, path: str, body: Any, reply: type[T]) -> T:
        """POST, and wait for the whole reply for as long as it takes."""
        return self._decoded(path, await self._whole(await self.post(path, body)), reply)

    async def get(self, path: str) -> tuple[int, bytes]:
        try:
            async with asyncio.timeout(CONTROL_SECONDS):
                response = await self.open("GET", path)
                return response.status, await self._whole(response)
        except TimeoutError as error:
            raise self.lost(error) from None

    async def look_up(self, path: str) -> dict[str, Any]:
        """GET an object that not every server has. Empty if this one does not."""
        status, body = await self.get(path)
        try:
            return self._decoded(path, body, dict) if status == 200 else {}
        except Fault:
            return {}

    async def close(self) -> None:
        await self._pool.close()

    def lost(self, error: BaseException) -> Fault:
        if isinstance(error, TimeoutError):
            return Fault(f"The engine at {self.address} did not answer in time.")
        return Fault(f"The connection to the engine broke ({type(error).__name__}).")

    async def _dial(self) -> Channel:
        try:
            async with asyncio.timeout(CONTROL_SECONDS):
                return await self._pool.dial()
        except TimeoutError:
            raise
        except (OSError, UnicodeError) as error:
            message = f"The engine is out of reach. Cannot connect to {self.address}: {error}"
            raise Fault(message) from None

    async def _failure(self, response: HttpResponse) -> EngineError:
        body = b""
        try:
            while len(body) < _ERROR_BYTES and (data := await response.readany()):
                body += data
        except OSError as error:
            return self.lost(error)
        finally:
            response.close()
        if key := self._endpoint.api_key:  # Some servers quote a key that they reject.
            body = body.replace(key.encode(), b"***") if response.status in (401, 403) else body
        return failure_of_reply(response.status, body)

    async def _whole(self, response: HttpResponse) -> bytes:
        try:
            return await response.read()
        except OSError as error:
            raise self.lost(error) from None
        finally:
            response.close()

    @staticmethod
    def _decoded(path: str, body: bytes, reply: type[T]) -> T:
        try:
            return msgspec.json.decode(body, type=reply)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise Fault(f"The engine's reply to {path} cannot be read: {error}") from None


async def _exchange(channel: Channel, head: bytes, body: bytes) -> HttpResponse:
    response = channel.ask(head, body)
    try:
        await response.head
    except BaseException:
        response.close()
        raise
    return response
