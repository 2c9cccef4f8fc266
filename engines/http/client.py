"""HTTP to one server, with every failure turned into an `EngineError`."""

from base64 import b64encode
from dataclasses import dataclass, field
from functools import cache, partial
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path
from typing import Any, TypeVar, cast

import msgspec
from yarl import URL

from engines.errors import EngineError, Fault, Outage, Refused, Shortage
from engines.http.failures import failure_of_reply
from engines.http.transport import CannotConnect, HttpResponse, LocalTransport, NetworkTransport
from engines.offload import decode, if_large, large_bytes, offload
from engines.own_trouble import as_shortage, despite_shortage, fair_timeout

T = TypeVar("T")

CONTROL_SECONDS = 10.0  # For a question that costs the server nothing, however busy it is.
_ERROR_BYTES = 2**16
_QUICK_REPLY_BYTES = 2**20  # Decoded in a few milliseconds.
_LONG_REPLY_BYTES = 2**23  # More than a part of a batch of embeddings has.
_HEADERS = {
    "User-Agent": "gearshift",
    "Accept": "*/*",
    "Accept-Encoding": "identity",  # A compressor would hold tokens back.
    "Content-Type": "application/json",
}
_encode = msgspec.json.Encoder().encode


@dataclass(frozen=True)
class Endpoint:
    url: str
    """The base of the API, such as http://127.0.0.1:11434/v1."""
    socket: Path | None = None
    api_key: str | None = field(default=None, repr=False)


class HttpClient:
    """A path such as `models` is below the API's base; `/health` is below the server's root."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._key, base = endpoint.api_key or "", URL(endpoint.url)
        self._url = cache(partial(_resolve, base.with_user(None)))
        self.address = str(endpoint.socket or base.origin())
        host = base.host or ""
        ip = _ip(host)
        self.is_local = not ip.is_global if ip else _is_local_name(host)
        """True for a server on this machine or a private network. No proxy applies to it."""
        headers = _HEADERS | _authorization(base, self._key)
        self._transport = (
            LocalTransport(headers, endpoint.socket)
            if endpoint.socket or (base.scheme == "http" and ip and ip.is_loopback)
            else NetworkTransport(headers, None if self.is_local else _proxy_for(base))
        )

    async def open(self, method: str, path: str, body: Any = None) -> HttpResponse:
        """Send a request, and return at its headers, whatever the status. The caller closes it."""
        if not self._key.isprintable():
            raise Fault("The variant's `api_key` has a line break or a control character in it.")
        try:
            if body is None:
                data = b""
            else:
                data = await if_large(_encode, body) if large_bytes.get() else _encode(body)
        except (UnicodeEncodeError, RecursionError, OverflowError) as error:
            raise Refused(f"The request cannot be written as JSON: {error}") from None
        try:
            try:
                return await self._transport.request(method, self._url(path), data)
            except OSError as error:
                # The server may have closed an idle connection just as we took it from the pool.
                if not (isinstance(error, ConnectionError) or as_shortage(error)):
                    raise
            return await despite_shortage(
                partial(self._transport.request, method, self._url(path), data)
            )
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
        whole = await self._whole(await self.post(path, body))
        if len(whole) > _QUICK_REPLY_BYTES:
            return await offload(self._decoded, path, whole, reply)
        return self._decoded(path, whole, reply)

    async def get(self, path: str) -> tuple[int, bytes]:
        try:
            async with fair_timeout(CONTROL_SECONDS):
                response = await self.open("GET", path)
                return response.status, await self._whole(response)
        except TimeoutError as error:
            raise self.lost(error) from None

    async def answers(self, path: str) -> bool:
        """True if a GET has any answer at all."""
        try:
            await self.get(path)
        except Shortage:
            raise
        except Fault:
            return False
        return True

    async def look_up(self, path: str) -> dict[str, Any]:
        """GET an object that not every server has. Empty if this one does not."""
        status, body = await self.get(path)
        try:
            return self._decoded(path, body, dict) if status == 200 else {}
        except Fault:
            return {}

    async def close(self) -> None:
        """Requests that are under way fail, and so do later ones."""
        await self._transport.close()

    def lost(self, error: BaseException) -> Outage:
        if shortage := as_shortage(error):
            return shortage
        if isinstance(error, CannotConnect):
            return Outage(f"The engine is out of reach. Cannot connect to {self.address}: {error}")
        if isinstance(error, TimeoutError):
            return Outage(f"The engine at {self.address} did not answer in time.")
        return Outage(f"The connection to the engine broke ({type(error).__name__}).")

    async def _failure(self, response: HttpResponse) -> EngineError:
        body = b""
        try:
            while len(body) < _ERROR_BYTES and (data := await response.readany()):
                body += data
        except OSError as error:
            return self.lost(error)
        finally:
            response.close()
        if self._key and response.status in (401, 403):  # Some servers quote a key they reject.
            body = body.replace(self._key.encode(), b"***")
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
            # An engine's reply is mostly numbers, which are quick to decode.
            many = len(body) > _LONG_REPLY_BYTES
            return cast(T, decode(body, reply)) if many else msgspec.json.decode(body, type=reply)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise Fault(f"The engine's reply to {path} cannot be read: {error}") from None


def _resolve(base: URL, path: str) -> URL:
    root, (path, _, query) = base.path.rstrip("/"), path.partition("?")
    path = root.removesuffix("/v1") + path if path.startswith("/") else f"{root}/{path}"
    return base.with_path(path).with_query(base.query).update_query(query)


def _authorization(url: URL, key: str) -> dict[str, str]:
    if key:
        return {"Authorization": f"Bearer {key}"}
    pair = f"{url.user or ''}:{url.password or ''}"
    return {} if pair == ":" else {"Authorization": f"Basic {b64encode(pair.encode()).decode()}"}


def _ip(host: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(host)
    except ValueError:
        return None


def _is_local_name(host: str) -> bool:
    return "." not in host or host.endswith((".localhost", ".local", ".internal"))


def _proxy_for(url: URL) -> URL | None:
    from urllib.request import getproxies, proxy_bypass

    proxy = None if proxy_bypass(url.host or "") else getproxies().get(url.scheme)
    return URL(proxy) if proxy else None
