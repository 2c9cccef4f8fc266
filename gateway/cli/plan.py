"""`gearshift plan`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from json import dumps
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
from rich.console import Console
from rich.text import Text

from engines.fit import Fit
from engines.headers.outline import lone_config, outline_of
from engines.registry import ENGINES, engine_named
from engines.sizing import format_bytes
from gateway.cli.planning import DryRun, Offer, VariantPlan, dry_run
from gateway.cli.source import config_from
from gateway.config.errors import ConfigError
from gateway.config.load import parse_config
from gateway.config.schema import Config
from gateway.config.units import parse_size
from gateway.library.scan import scan
from gateway.telemetry.logs import printable

_BAR_CELLS = 32
_WEIGHTS, _CACHE, _REST = ("█", "cyan"), ("▓", "magenta"), ("▒", "yellow")
_TAKEN, _FREE = ("░", "dim"), ("·", "dim")
_HEADINGS = ("VARIANT", "ENGINE", "PRECISION", "WEIGHTS", "CONTEXT", "SLOTS", "CACHE")
_NAME_COLUMNS = 3  # the others are figures

_MARGIN = " ✓!✗"  # a wrapped line continues to the right of these


def plan(
    *weights: str,
    config: Path | None = None,
    vram: Annotated[list[str] | None, Parameter(negative=(), consume_multiple=False)] = None,
    ram: str | None = None,
    json: Annotated[bool, Parameter(negative=())] = False,
) -> None:
    """Say what fits, with which settings, and why. Starts nothing, and downloads only headers.

    Parameters
    ----------
    weights
        Files, folders or repositories, as for `serve`. A config.json with no weights will do too.
    config
        A configuration file, in place of weights.
    vram
        Ask about a card of this size, such as 24GiB, in place of this machine's. Repeat it for
        several cards; 0 means none.
    ram
        Ask about this much RAM, such as 64GiB, in place of this machine's.
    json
        Print JSON in place of tables.
    """
    cards = card_sizes(vram)
    ram_bytes = None if ram is None else _size("--ram", ram)
    result = dry_run(_config(weights, config), cards, ram_bytes)
    if json:
        print(dumps(_json(result), indent=2))
    else:
        print_lines(plan_lines(result))
    # Finding that nothing fits is a success. Being unable to read any weights is not.
    if all(each.resolved.spec_error for each in result.variants):
        raise SystemExit(1)


def _config(weights: Sequence[str], config: Path | None) -> Config:
    files = [lone_config(source) for source in weights]
    if config or not any(files):
        written = config_from(weights, config)
        return scan(written).added_to(written)
    if not all(files):
        raise ConfigError(
            "Plan a config.json that has no weights apart from models that have them."
        )
    models = {}
    for source, file in zip(weights, filter(None, files), strict=True):
        form = outline_of(file).format
        readers = (name for name in ENGINES if form in engine_named(name).traits.formats)
        variants = {name: {"engine": name, "weights": str(file.absolute())} for name in readers}
        name = file.resolve().parent.name if file.name == "config.json" else file.stem
        models[source if name in models else name] = {"variants": variants}
    return parse_config({"models": models}, "command line")


def card_sizes(vram: list[str] | None) -> list[int] | None:
    return [_size("--vram", size) for text in vram for size in text.split(",")] if vram else None


def _size(flag: str, text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise ConfigError(f"{flag}: {error}") from None


def _json(result: DryRun) -> dict[str, object]:
    devices = [
        {
            "name": name,
            "kind": offer.device.kind,
            "label": offer.device.label,
            "total_bytes": offer.device.total_bytes,
            "capacity_bytes": offer.capacity_bytes,
            "room_bytes": offer.room_bytes,
        }
        for name, offer in result.offers.items()
    ]
    variants = list(map(_variant_json, result.variants))
    return {"variants": variants, "devices": devices, "problems": result.problems}


def _variant_json(planned: VariantPlan) -> dict[str, object]:
    resolved, fit, sized = planned.resolved, planned.now, planned.sized
    spec, info = resolved.spec, resolved.info
    if not isinstance(fit, Fit):
        fit = Fit(
            devices=(),
            footprint={},
            context=sized.context if isinstance(sized, Fit) else spec.context,
            request_kv_bytes=sized.request_kv_bytes if isinstance(sized, Fit) else 0,
            slots=spec.slots or 0,
            weights_bytes=info.loaded_bytes if info else 0,
        )
    return {
        "model": spec.model,
        "variant": spec.variant,
        "engine": spec.engine,
        "task": resolved.task,
        "precision": info.precision if info else None,
        "fits": isinstance(planned.now, Fit),
        "context": fit.context,
        "slots": fit.slots or None,
        "devices": [device.name for device in fit.devices],
        "weights_bytes": fit.weights_bytes,
        "kv_bytes": fit.kv_bytes,
        "request_kv_bytes": fit.request_kv_bytes,
        "unknown": info.unknown if info else (),
        "device_bytes": sum(fit.footprint.get(device.name, 0) for device in fit.devices),
        "host_bytes": fit.spilled_bytes,
        "footprint": dict(fit.footprint),
        "conversion_bytes": info.weights_bytes if info and info.converted else 0,
        "compromises": fit.compromises,
        "options": dict(fit.options),
        "reason": " ".join(planned.remarks),
        "unavailable": resolved.unavailable,
    }


def plan_lines(result: DryRun) -> Iterator[Text]:
    offers, planned = result.offers, result.variants
    for offer in offers.values():
        yield describe_device(offer, max(map(len, offers)))
    for problem in result.problems:
        yield Text(printable(problem), "red")
    yield Text()

    widths = [
        max(map(len, column)) for column in zip(_HEADINGS, *map(_cells, planned), strict=True)
    ]
    for model, variants in groupby(planned, lambda each: each.resolved.spec.model):
        yield Text(printable(model), "bold underline")
        yield Text(f"  {_row(_HEADINGS, widths)}", "dim")
        for each in variants:
            yield from _variant(each, offers, widths)
            yield Text()
    if any(isinstance(each.now, Fit) and any(each.now.footprint.values()) for each in planned):
        keys = {"weights": _WEIGHTS, "cache": _CACHE, "other": _REST, "not on offer": _TAKEN}
        yield Text("  ").join(Text.assemble(mark, (f" {k}", "dim")) for k, mark in keys.items())


def describe_device(offer: Offer, name_width: int = 0) -> Text:
    device = offer.device
    text = f"{format_bytes(device.total_bytes)} ({device.label}), "
    text += f"{format_bytes(offer.room_bytes)} on offer"
    return Text.assemble((printable(device.name).ljust(name_width), "bold"), "  ", printable(text))


def _variant(
    planned: VariantPlan, offers: Mapping[str, Offer], widths: Sequence[int]
) -> Iterator[Text]:
    fit, resolved = planned.now, planned.resolved
    if not isinstance(fit, Fit):
        mark, style = "✗", "red"
    else:
        mark, style = ("!", "yellow") if fit.spilled_bytes else ("✓", "green")
    yield Text.assemble((mark, style), " ", (_row(_cells(planned), widths), "bold"))

    if isinstance(fit, Fit):
        for name, size in fit.footprint.items():
            if size:
                offer = offers[name]
                figures = f"{format_bytes(size):>9} of {format_bytes(offer.room_bytes)}"
                label = printable(name).ljust(max(map(len, offers)))
                yield Text.assemble(f"    {label} ", _bar(fit, offer), f" {figures}")
    verdict, *notes = planned.remarks
    yield _note(verdict, style)
    yield from (_note(note, "") for note in notes)
    if resolved.missing_engine:
        yield _note(resolved.missing_engine, "yellow")


def _note(text: str, style: str) -> Text:
    return Text(f"    {printable(text)}", style)


def _cells(planned: VariantPlan) -> tuple[str, ...]:
    spec, info, fit = planned.resolved.spec, planned.resolved.info, planned.now
    figures = ("-", "-", "-")
    if isinstance(fit, Fit):
        cache = format_bytes(fit.kv_bytes) if fit.kv_bytes else "-"
        figures = (f"{fit.context:,}" if fit.context else "-", str(fit.slots), cache)
    weights = (info.precision, format_bytes(info.loaded_bytes)) if info else ("-", "-")
    return tuple(map(printable, (spec.variant, spec.engine, *weights, *figures)))


def _row(cells: Sequence[str], widths: Sequence[int]) -> str:
    return "  ".join(
        cell.ljust(width) if column < _NAME_COLUMNS else cell.rjust(width)
        for column, (cell, width) in enumerate(zip(cells, widths, strict=True))
    )


def _bar(fit: Fit, offer: Offer) -> Text:
    """The whole device: this variant from the left, and what it cannot have from the right."""
    name, total = offer.device.name, max(1, offer.device.total_bytes)
    size = fit.footprint[name]
    computing = [device.name for device in fit.devices]
    spilled_share = fit.spilled_bytes / max(1, fit.weights_bytes)
    if name in computing:
        # Assume that weights and cache are split between devices as the footprint is.
        share = (1 - spilled_share) * size / sum(fit.footprint[each] for each in computing)
    else:
        share = spilled_share
    weights = min(size, fit.weights_bytes * share)
    cached = min(size, weights + fit.kv_bytes * share)
    ends = {_WEIGHTS: weights, _CACHE: cached, _REST: size, _FREE: offer.room_bytes, _TAKEN: total}
    bar = Text()
    for (cell, style), end in ends.items():
        least = (cell, style) == _REST  # a footprint shows, however small
        cells = min(_BAR_CELLS, max(least, round(_BAR_CELLS * end / total)))
        bar.append(cell * (cells - len(bar)), style)
    return bar


def print_lines(lines: Iterable[Text]) -> None:
    """Wrap long lines under their own beginning, but not in a pipe, where grep needs them."""
    console = Console(soft_wrap=True)
    for line in lines:
        if not console.is_terminal or line.cell_len <= console.width:
            console.print(line)
            continue
        indent = len(line) - len(line.plain.lstrip(_MARGIN))
        margin = line[:indent]
        for part in line[indent:].wrap(console, max(20, console.width - indent)):
            part.rstrip()
            console.print(margin + part)
            margin = Text(" " * indent)
