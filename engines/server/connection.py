"""HTTP to one server, with every failure turned into an `EngineError`."""

import asyncio
import ipaddress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import aiohttp
import msgspec
from yarl import URL

from engines.errors import Fault, Refused
from engines.server.failures import failure_of_reply

T = TypeVar("T")

CONTROL_SECONDS = 10.0  # For a question that costs the server nothing, however busy it is.
_KEEPALIVE_SECONDS = 4.0  # uvicorn and llama-server hang up after 5.
_ERROR_BYTES = 2**16
_encode = msgspec.json.Encoder().encode


@dataclass(frozen=True)
class Endpoint:
    url: str
    """The base of the API, such as http://127.0.0.1:11434/v1."""
    socket: Path | None = None
    api_key: str | None = field(default=None, repr=False)


class Connection:
    """A path such as `models` is below the API's base; `/health` is below the server's root."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._base = URL(endpoint.url)
        self.address = str(endpoint.socket or self._base.origin())
        self.is_local = _is_local(self._base.host or "")
        self._url = cache(self._resolve)
        self._pooled = self._session(keepalive_timeout=_KEEPALIVE_SECONDS)
        self._fresh = self._session(force_close=True)

    async def open(self, method: str, path: str, body: Any = None) -> aiohttp.ClientResponse:
        """Send a request, and return at its headers, whatever the status. The caller closes it."""
        try:
            data = None if body is None else _encode(body)
        except (UnicodeEncodeError, RecursionError, OverflowError) as error:
            raise Refused(f"The request cannot be written as JSON: {error}") from None
        url = self._url(path)
        try:
            try:
                return await self._pooled.request(method, url, data=data, allow_redirects=False)
            except (aiohttp.ClientConnectorError, TimeoutError):
                raise
            except aiohttp.ClientConnectionError:
                # The server may have closed an idle connection just as we took it from the pool.
                return await self._fresh.request(method, url, data=data, allow_redirects=False)
        except (aiohttp.ClientError, OSError, RuntimeError) as error:  # The last, once closed.
            raise self.lost(error) from None

    async def post(self, path: str, body: Any) -> aiohttp.ClientResponse:
        """Like `open`, but raises the error that a status other than 200 stands for."""
        return await self._checked(await self.open("POST", path, body))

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
        await self._pooled.close()
        await self._fresh.close()

    def lost(self, error: BaseException) -> Fault:
        if isinstance(error, TimeoutError):
            return Fault(f"The engine at {self.address} did not answer in time.")
        if isinstance(error, aiohttp.ClientConnectorError):
            return Fault(f"The engine is out of reach. {error}")
        return Fault(f"The connection to the engine broke ({type(error).__name__}).")

    async def _checked(self, response: aiohttp.ClientResponse) -> aiohttp.ClientResponse:
        if response.status == 200:
            return response
        body = b""
        try:
            while len(body) < _ERROR_BYTES and (data := await response.content.readany()):
                body += data
        except (aiohttp.ClientError, OSError) as error:
            raise self.lost(error) from None
        finally:
            response.release()
        if key := self._endpoint.api_key:  # Some servers quote a key that they reject.
            body = body.replace(key.encode(), b"***") if response.status in (401, 403) else body
        raise failure_of_reply(response.status, body)

    async def _whole(self, response: aiohttp.ClientResponse) -> bytes:
        try:
            return await response.read()
        except (aiohttp.ClientError, OSError) as error:
            raise self.lost(error) from None
        finally:
            response.release()

    @staticmethod
    def _decoded(path: str, body: bytes, reply: type[T]) -> T:
        try:
            return msgspec.json.decode(body, type=reply)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise Fault(f"The engine's reply to {path} cannot be read: {error}") from None

    def _resolve(self, path: str) -> URL:
        base, (path, _, query) = self._base.path.rstrip("/"), path.partition("?")
        path = base.removesuffix("/v1") + path if path.startswith("/") else f"{base}/{path}"
        return self._base.with_path(path).with_query(self._base.query).update_query(query)

    def _session(self, **pooling: Any) -> aiohttp.ClientSession:
        socket, key = self._endpoint.socket, self._endpoint.api_key
        headers = {"Content-Type": "application/json"}
        return aiohttp.ClientSession(
            # The scheduler limits concurrency, and the runtime times stalls.
            connector=aiohttp.UnixConnector(str(socket), limit=0, **pooling)
            if socket
            else aiohttp.TCPConnector(limit=0, **pooling),
            timeout=aiohttp.ClientTimeout(sock_connect=CONTROL_SECONDS),
            headers=headers | ({"Authorization": f"Bearer {key}"} if key else {}),
            skip_auto_headers=("Accept-Encoding",),  # A compressor would hold tokens back.
            cookie_jar=aiohttp.DummyCookieJar(),
            proxy=None if self.is_local else _proxy_for(self._base),
        )


def _is_local(host: str) -> bool:
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return "." not in host or host.endswith((".localhost", ".local", ".internal"))


def _proxy_for(url: URL) -> str | None:
    """Read once: aiohttp's `trust_env` would ask a thread for every request."""
    from urllib.request import getproxies, proxy_bypass

    return None if proxy_bypass(url.host or "") else getproxies().get(url.scheme)
