"""The way to one server: a Unix socket or TCP, with or without TLS and a proxy."""

import asyncio
import ipaddress
import socket
import ssl
from base64 import b64encode
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from aiohappyeyeballs import start_connection
from yarl import URL

from engines.errors import Fault
from engines.http.channel import Channel

_NEXT_ADDRESS_SECONDS = 0.25  # RFC 8305's wait before another of a host's addresses is tried.


@dataclass(frozen=True)
class Endpoint:
    url: str
    """The base of the API, such as http://127.0.0.1:11434/v1."""
    socket: Path | None = None
    api_key: str | None = field(default=None, repr=False)


class Dialer:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._base = URL(endpoint.url)
        self.address = str(endpoint.socket or self._base.origin())
        self.is_local = _is_local(self._base.host or "")
        self._proxy = None if self.is_local else _proxy_for(self._base)

    def head(self, method: str, path: str) -> bytes:
        """A request's head, up to the length of its body and the blank line."""
        url, key = self._resolve(path), self._endpoint.api_key
        if key and not key.isprintable():
            raise Fault("The variant's `api_key` has a line break or a control character in it.")
        target, credentials = url.raw_path_qs, _basic("Authorization", url)
        if key:
            credentials = [f"Authorization: Bearer {key}"]
        if self._proxy and url.scheme == "http":
            target = str(url.with_user(None))
            credentials += _basic("Proxy-Authorization", self._proxy)
        return _lines(
            f"{method} {target} HTTP/1.1",
            f"Host: {url.host_port_subcomponent}",
            "User-Agent: gearshift",
            "Accept: */*",
            "Accept-Encoding: identity",  # A compressor would hold tokens back.
            "Content-Type: application/json",
            *credentials,
        )

    async def connect(self, channel: Channel) -> None:
        if path := self._endpoint.socket:
            await asyncio.get_running_loop().create_unix_connection(lambda: channel, str(path))
        elif self._proxy and self._base.scheme == "https":
            await self._tunnel(self._proxy, channel)
        else:
            await _reach(self._proxy or self._base, channel)

    async def _tunnel(self, proxy: URL, channel: Channel) -> None:
        """The proxy is told the host alone: the key and the prompt travel inside TLS."""
        place = f"{self._base.host_subcomponent}:{self._base.port}"
        credentials = _basic("Proxy-Authorization", proxy)
        trust = await asyncio.to_thread(_trust)
        await _reach(proxy, outer := Channel())
        try:
            reply = outer.ask(
                _lines(f"CONNECT {place} HTTP/1.1", f"Host: {place}", *credentials, "")
            )
            await reply.head
            if reply.status != 200:
                raise OSError(f"The proxy {proxy.origin()} answers {reply.status}.")
            secured = await asyncio.get_running_loop().start_tls(
                outer.transport, channel, trust, server_hostname=self._base.raw_host
            )
        except BaseException:
            outer.transport.abort()
            raise
        channel.connection_made(secured)

    def _resolve(self, path: str) -> URL:
        base, (path, _, query) = self._base.path.rstrip("/"), path.partition("?")
        path = base.removesuffix("/v1") + path if path.startswith("/") else f"{base}/{path}"
        return self._base.with_path(path).with_query(self._base.query).update_query(query)


async def _reach(url: URL, channel: Channel) -> None:
    if url.scheme not in ("http", "https"):
        raise OSError("A server's or a proxy's URL must begin with http:// or https://.")
    loop, secure = asyncio.get_running_loop(), url.scheme == "https"
    trust = await asyncio.to_thread(_trust) if secure else None
    addresses = await loop.getaddrinfo(url.raw_host, url.port, type=socket.SOCK_STREAM)
    connected = await start_connection(addresses, happy_eyeballs_delay=_NEXT_ADDRESS_SECONDS)
    name = url.raw_host if secure else None
    await loop.create_connection(lambda: channel, sock=connected, ssl=trust, server_hostname=name)


@cache
def _trust() -> ssl.SSLContext:
    """The system's authorities, or those of SSL_CERT_FILE. Reading them blocks."""
    return ssl.create_default_context()


def _lines(*lines: str) -> bytes:
    return "".join(f"{line}\r\n" for line in lines).encode()


def _basic(header: str, url: URL) -> list[str]:
    if not (url.user or url.password):
        return []
    pair = f"{url.user or ''}:{url.password or ''}"
    return [f"{header}: Basic {b64encode(pair.encode()).decode()}"]


def _is_local(host: str) -> bool:
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return "." not in host or host.endswith((".localhost", ".local", ".internal"))


def _proxy_for(url: URL) -> URL | None:
    from urllib.request import getproxies, proxy_bypass

    proxy = None if proxy_bypass(url.host or "") else getproxies().get(url.scheme)
    return URL(proxy) if proxy else None
