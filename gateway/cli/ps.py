"""`gearshift ps`."""

from collections.abc import Iterator
from typing import Annotated

import httpx
import msgspec
from cyclopts import Parameter
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from engines.sizing import counted, format_bytes
from gateway.cli.client import USUAL_URL, Key, Url, address_of, client_for
from gateway.cli.tables import cell, new_table, print_parts
from gateway.errors import Code, GatewayError
from gateway.library.details import ModelOrigin
from gateway.runtime.status import DeviceStatus, ModelStatus, Status, VariantStatus
from gateway.scheduling.types import State
from gateway.telemetry.gauges import LOCAL_NODE
from gateway.telemetry.logs import duration, printable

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
    url: Url = USUAL_URL,
    key: Key = None,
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
    print_parts(report(status))


def fetch_status(address: str, key: str | None) -> Status:
    try:
        with client_for(address, key) as client:
            url = address_of(client)
            response = client.get("/admin/status")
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
    yield cell(f"Gearshift {status.version}, up {duration(status.uptime_seconds)}, {readiness}")
    for problem in status.problems:
        yield cell(problem, "red")
    yield ""
    yield _devices(status.devices)
    shown = [model for model in status.models if not _rests_in_library(model)]
    for model in shown:
        yield ""
        yield from _model(model)
    if resting := len(status.models) - len(shown):
        yield ""
        yield cell(f"Not loaded: {counted(resting, 'model')} of the library.", "dim")


def _rests_in_library(model: ModelStatus) -> bool:
    configured = model.details is None or model.details.origin is ModelOrigin.CONFIGURATION
    at_rest = all(each.state in (State.STOPPED, State.UNAVAILABLE) for each in model.variants)
    return at_rest and not (configured or model.queued)


def _devices(devices: list[DeviceStatus]) -> Table:
    has_nodes = any(device.node for device in devices)
    table = new_table(["NODE"] * has_nodes + ["DEVICE", ""], ["OURS", "OTHERS", "FREE", "TOTAL"])
    for device in devices:
        unclaimed_bytes = device.total_bytes - device.promised_bytes - device.others_bytes
        sizes = (device.promised_bytes, device.others_bytes, unclaimed_bytes, device.total_bytes)
        table.add_row(
            *[cell(device.node or LOCAL_NODE)] * has_nodes,
            cell(device.name),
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
    yield Text.assemble(cell(model.name, "bold"), cell(load))
    if not model.variants:
        yield cell("Its weights are being read.", "dim")
        return
    replicated = {variant.name for variant in model.variants if variant.replica}
    table = new_table(["VARIANT", "ENGINE", "STATE", "DEVICE"], ["MEMORY", "LOAD", "TOKENS/S"])
    notes = []
    for variant in model.variants:
        name = variant.name + (f"#{variant.replica}" if variant.name in replicated else "")
        held_bytes = sum(variant.memory_bytes.values())
        table.add_row(
            cell(name, "bold" if variant.chosen else ""),
            cell(variant.engine),
            cell(variant.state.replace("_", " "), _STATE_STYLES.get(variant.state, "yellow")),
            cell(",".join(variant.devices) or "-"),
            format_bytes(held_bytes) if held_bytes else "-",
            f"{variant.running}/{variant.slots or '-'}",
            _speeds(variant),
        )
        if variant.build and variant.pid:
            notes.append(cell(f"  {name}: served by {variant.build}", "dim"))
        notes += [cell(f"  {name}: {note}", "yellow") for note in _notes(variant)]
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
