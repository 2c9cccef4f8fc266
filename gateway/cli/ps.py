"""`gearshift ps`."""

from collections.abc import Iterator
from typing import Annotated

import httpx
import msgspec
from cyclopts import Parameter
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from engines.sizing import format_bytes
from gateway.errors import Code, GatewayError
from gateway.runtime.status import DeviceStatus, ModelStatus, Status, VariantStatus
from gateway.scheduling.types import State
from gateway.telemetry.gauges import LOCAL_NODE
from gateway.telemetry.logs import duration, printable

TIMEOUT_SECONDS = 10

_ELSEWHERE = "give its address with --url or GEARSHIFT_URL"

_BAR_CELLS = 16
_STATE_STYLES = {
    State.READY: "green",
    State.STOPPED: "dim",
    State.ASLEEP: "dim",
    State.FAILED: "red",
    State.UNAVAILABLE: "red",
}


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


def report(status: Status) -> Iterator[RenderableType]:
    readiness = "ready" if status.ready else "not ready"
    yield _text(f"Gearshift {status.version}, up {duration(status.uptime_seconds)}, {readiness}")
    for problem in status.problems:
        yield _text(problem, "red")
    yield ""
    yield _devices(status.devices)
    for model in status.models:
        yield ""
        yield from _model(model)


def _devices(devices: list[DeviceStatus]) -> Table:
    has_nodes = any(device.node for device in devices)
    table = _table(["NODE"] * has_nodes + ["DEVICE", ""], ["OURS", "OTHERS", "FREE", "TOTAL"])
    for device in devices:
        unclaimed_bytes = device.total_bytes - device.promised_bytes - device.others_bytes
        sizes = (device.promised_bytes, device.others_bytes, unclaimed_bytes, device.total_bytes)
        table.add_row(
            *[_text(device.node or LOCAL_NODE)] * has_nodes,
            _text(device.name),
            _bar(device),
            *(format_bytes(max(size, 0)) for size in sizes),
        )
    return table


def _bar(device: DeviceStatus) -> Text:
    def cells(size: int) -> int:
        return min(_BAR_CELLS, round(_BAR_CELLS * size / max(device.total_bytes, 1)))

    ours, used = cells(device.promised_bytes), cells(device.promised_bytes + device.others_bytes)
    free = _BAR_CELLS - used
    return Text.assemble(("█" * ours, "cyan"), "▒" * (used - ours), ("·" * free, "dim"))


def _model(model: ModelStatus) -> Iterator[RenderableType]:
    running = sum(variant.running for variant in model.variants)
    chosen = next((f" on {variant.name}" for variant in model.variants if variant.chosen), "")
    load = f"{chosen}: {running} running, {model.queued} queued"
    yield Text.assemble(_text(model.name, "bold"), _text(load))
    if not model.variants:
        yield _text("Its weights are being read.", "dim")
        return
    replicated = {variant.name for variant in model.variants if variant.replica}
    table = _table(["VARIANT", "ENGINE", "STATE", "DEVICE"], ["MEMORY", "LOAD", "TOKENS/S"])
    notes = []
    for variant in model.variants:
        name = variant.name + (f"#{variant.replica}" if variant.name in replicated else "")
        held_bytes = sum(variant.memory_bytes.values())
        table.add_row(
            _text(name, "bold" if variant.chosen else ""),
            _text(variant.engine),
            _text(variant.state.replace("_", " "), _STATE_STYLES.get(variant.state, "yellow")),
            _text(",".join(variant.devices) or "-"),
            format_bytes(held_bytes) if held_bytes else "-",
            f"{variant.running}/{variant.slots or '-'}",
            _speeds(variant),
        )
        if variant.build and variant.pid:
            notes.append(_text(f"  {name}: served by {variant.build}", "dim"))
        notes += [_text(f"  {name}: {note}", "yellow") for note in _notes(variant)]
    yield table
    yield from notes


def _speeds(variant: VariantStatus) -> str:
    """For one request and at the top of its curve. A tilde marks what has not been measured."""
    if not variant.speed:
        return "-"
    alone, best = min(variant.speed), max(variant.speed, key=variant.speed.__getitem__)
    speeds = {load: variant.speed[load] for load in (alone, best)}
    figures = " ".join(f"{speed:.{int(speed < 10)}f}@{load}" for load, speed in speeds.items())
    return figures if variant.samples else f"~{figures}"


def _notes(variant: VariantStatus) -> Iterator[str]:
    cannot_fit = variant.slots is None
    if cannot_fit or variant.state not in (State.READY, State.STOPPED):
        yield from variant.detail.splitlines()
    if variant.spilled_bytes:
        yield f"{format_bytes(variant.spilled_bytes)} of weights in RAM"
    yield from variant.compromises


def _table(names: list[str], figures: list[str]) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for title in names:
        table.add_column(title, overflow="fold")
    for title in figures:
        table.add_column(title, justify="right", no_wrap=True)
    return table


def _text(text: str, style: str = "") -> Text:
    """Text from the server is never read as markup or as a terminal's control codes."""
    return Text(printable(text), style)
