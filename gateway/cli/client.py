"""How the commands reach a running server."""

from typing import Annotated

import httpx
from cyclopts import Parameter

from gateway.errors import Code, GatewayError

USUAL_URL = "http://127.0.0.1:8000"
TIMEOUT_SECONDS = 10

Url = Annotated[str, Parameter(env_var="GEARSHIFT_URL")]
Key = Annotated[str | None, Parameter(env_var="GEARSHIFT_KEY")]


def client_for(address: str, key: str | None) -> httpx.Client:
    """`address` may be what an OpenAI client is given, or just a host and a port."""
    base = address.strip().rstrip("/").removesuffix("/v1")
    key = (key or "").strip()
    if not (key.isascii() and key.isprintable()):
        raise GatewayError(Code.INVALID_API_KEY, "The key has characters that no header can carry.")
    try:
        url = httpx.URL(base if "://" in base else f"http://{base}").copy_with(userinfo=b"")
        if url.scheme not in ("http", "https") or not url.host.encode("idna"):
            raise httpx.InvalidURL(address)
    except (httpx.InvalidURL, UnicodeError):
        message = f"That is not an address. Write it like {USUAL_URL}."
        raise GatewayError(Code.INVALID_REQUEST, message) from None
    return httpx.Client(
        base_url=url,
        headers={"authorization": f"Bearer {key}"} if key else {},
        timeout=TIMEOUT_SECONDS,
        # A proxy would be sent the key, and could not reach this machine's loopback anyway.
        trust_env=not is_local(url),
    )


def is_local(url: httpx.URL) -> bool:
    return url.host in ("127.0.0.1", "::1", "localhost")


def address_of(client: httpx.Client) -> str:
    return str(client.base_url).rstrip("/")


def error_in(response: httpx.Response) -> GatewayError | None:
    """The error that a Gearshift has answered with, if that is what this is."""
    try:
        error = response.json()["error"]
        return GatewayError(Code(error["code"]), str(error["message"]))
    except (ValueError, LookupError, TypeError):
        return None
