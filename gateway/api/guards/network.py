"""Where a server without keys may listen, and whom it takes for local."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address

from starlette.types import Scope

from gateway.config.schema import Server
from gateway.errors import Code, GatewayError

# What Docker and Podman call the machine that runs a container.
_CONTAINER_HOSTS = ("host.docker.internal", "host.containers.internal")
_PROXY_HEADERS = (b"forwarded", b"via", b"x-forwarded-for", b"x-forwarded-host", b"x-real-ip")


def check_bind(server: Server) -> None:
    """Refuses to offer the network a server that asks for no key."""
    if not (server.api_keys or server.allow_unauthenticated or _is_loopback(server.host)):
        raise GatewayError(
            Code.FORBIDDEN,
            f"Listening on {server.host or 'every address'} with no API key would let anyone on "
            "the network in. Set server.api_keys, or server.allow_unauthenticated if you mean it.",
        )


def check_host(headers: Mapping[bytes, bytes], server: Server) -> None:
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


def is_local(scope: Scope, headers: Mapping[bytes, bytes]) -> bool:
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
