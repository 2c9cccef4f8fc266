"""`gearshift ps`."""

from typing import Annotated

import httpx
import msgspec
from cyclopts import Parameter
from rich.console import Console

from gateway.cli.ps_table import report
from gateway.errors import Code, GatewayError
from gateway.runtime.status import Status
from gateway.telemetry.wording import printable

TIMEOUT_SECONDS = 10

_ELSEWHERE = "give its address with --url or GEARSHIFT_URL"


def ps(
    *,
    url: Annotated[str, Parameter(env_var="GEARSHIFT_URL")] = "http://127.0.0.1:8000",
    key: Annotated[str | None, Parameter(env_var="GEARSHIFT_KEY")] = None,
    json: Annotated[bool, Parameter(negative=())] = False,
) -> None:
    """Show the devices, variants, queues and speeds of a running server.

    Parameters
    ----------
    url
        Where the server listens.
    key
        An admin key, if the server has keys.
    json
        Print the server's /admin/status in place of tables.
    """
    status = fetch_status(url, key)
    if json:
        print(msgspec.json.format(msgspec.json.encode(status)).decode())
        return
    console = Console()
    if not console.is_terminal:
        console.width = 1000  # one row a line, for grep
    for part in report(status):
        console.print(part)


def fetch_status(address: str, key: str | None) -> Status:
    """`address` may be what an OpenAI client is given, or just a host and a port."""
    base = address.strip().rstrip("/").removesuffix("/v1")
    key = (key or "").strip()
    if not (key.isascii() and key.isprintable()):
        raise GatewayError(Code.INVALID_API_KEY, "The key has characters that no header can carry.")
    try:
        url = httpx.URL(base if "://" in base else f"http://{base}").copy_with(userinfo=b"")
        response = httpx.get(
            f"{url}/admin/status",
            headers={"authorization": f"Bearer {key}"} if key else {},
            timeout=TIMEOUT_SECONDS,
            # A proxy would be sent the key, and could not reach this machine's loopback anyway.
            trust_env=url.host not in ("127.0.0.1", "::1", "localhost"),
        )
    except (httpx.InvalidURL, httpx.UnsupportedProtocol, UnicodeError):
        raise GatewayError(
            Code.INVALID_REQUEST, "That is not an address. Write it like http://127.0.0.1:8000."
        ) from None
    except httpx.HTTPError as error:
        raise GatewayError(
            Code.NOT_FOUND,
            f"No server answers at {url} ({error}). "
            f"Start one with `gearshift serve`, or {_ELSEWHERE}.",
        ) from None
    try:
        if response.status_code in (401, 403):
            raise GatewayError(
                Code.FORBIDDEN,
                f"{url} refused: {printable(str(response.json()['error']['message']))} "
                "`ps` takes its key from --key or GEARSHIFT_KEY.",
            )
        return msgspec.json.decode(response.content, type=Status)
    except (msgspec.DecodeError, ValueError, LookupError, TypeError):
        raise GatewayError(
            Code.NOT_FOUND,
            f"What answers at {url} (HTTP {response.status_code}) is not this version of "
            f"Gearshift. If yours is elsewhere, {_ELSEWHERE}.",
        ) from None
