"""A server's status, for people."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from engines.sizing import format_bytes
from gateway.runtime.status import DeviceStatus, ModelStatus, Status, VariantStatus
from gateway.scheduling.types import State
from gateway.telemetry.gauges import LOCAL_NODE
from gateway.telemetry.wording import duration, printable

_BAR_CELLS = 16
_STATE_STYLES = {
    State.READY: "green",
    State.STOPPED: "dim",
    State.ASLEEP: "dim",
    State.FAILED: "red",
    State.UNAVAILABLE: "red",
}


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
    """The server's words: never markup, and never a command to the terminal."""
    return Text(printable(text), style)
