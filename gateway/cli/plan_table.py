"""A plan, for people."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from rich.text import Text

from engines.fit import Fit
from engines.sizing import format_bytes
from gateway.cli.planning import Planned
from gateway.memory.offers import Offer
from gateway.telemetry.wording import printable

_BAR_CELLS = 32
_WEIGHTS, _CACHE, _REST = ("█", "cyan"), ("▓", "magenta"), ("▒", "yellow")
_TAKEN, _FREE = ("░", "dim"), ("·", "dim")
_HEADINGS = ("VARIANT", "ENGINE", "PRECISION", "WEIGHTS", "CONTEXT", "SLOTS", "CACHE")
_NAME_COLUMNS = 3  # the others are figures


def report(
    offers: Mapping[str, Offer], problems: Sequence[str], planned: Sequence[Planned]
) -> Iterator[Text]:
    for offer in offers.values():
        yield describe_device(offer, max(map(len, offers)))
    for problem in problems:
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
    planned: Planned, offers: Mapping[str, Offer], widths: Sequence[int]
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


def _cells(planned: Planned) -> tuple[str, ...]:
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
        # Weights and cache are taken to be spread as the footprint is.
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
