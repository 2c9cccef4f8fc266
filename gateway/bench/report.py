"""The results for people: as tables in a terminal, and as one self-contained HTML page."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from math import ceil, floor, log10

import jinja2
from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from engines.sizing import format_bytes
from gateway.bench.results import Measured, Point, Results, verdicts
from gateway.telemetry.logs import printable

_FIGURES: dict[str, Callable[[Point], float]] = {
    "Tokens a second, in all": lambda point: point.tokens_per_second,
    "Seconds to the first token": lambda point: point.first_token_seconds,
}


def tables(results: Results) -> Iterator[RenderableType]:
    for measured in results.variants:
        yield _heading(measured)
        for note in measured.notes:
            yield Text(f"  {printable(note)}", "yellow")
        yield _points(measured) if measured.points else ""
    for verdict in verdicts(results):
        yield Text(verdict, "bold")


def _heading(measured: Measured) -> Text:
    facts = [measured.engine]
    if measured.start_seconds is not None:
        facts.append(f"started in {measured.start_seconds:.1f} s")
    facts += [f"{format_bytes(size)} on {name}" for name, size in measured.memory_bytes.items()]
    return Text.assemble(
        (f"{measured.model} / {measured.variant}", "bold"), f"  {', '.join(facts)}"
    )


def _points(measured: Measured) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    for heading in ("Prompt", "At once", "Tokens/s", "Each", "Spread", "First token"):
        table.add_column(heading, justify="right")
    for point in measured.points:
        table.add_row(
            f"{point.prompt_tokens:,}",
            str(point.concurrency),
            f"{point.tokens_per_second:,.1f}",
            f"{point.tokens_per_second / point.concurrency:,.1f}",
            f"{point.spread:.0%}",
            f"{point.first_token_seconds:.2f} s",
        )
    return table


@dataclass(frozen=True)
class Chart:
    """Positions run from 0 to 1. Loads are evenly spaced, and figures start from zero."""

    title: str
    across: dict[float, int]
    up: dict[float, float]
    lines: dict[int, list[tuple[float, float, float]]]
    """By the variant's place in its model: x, y and the figure."""


def html_page(results: Results) -> str:
    models: dict[str, list[Measured]] = {}
    for measured in results.variants:
        models.setdefault(measured.model, []).append(measured)
    template = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(
        files("gateway.bench").joinpath("page.html").read_text(encoding="utf-8")
    )
    return template.render(
        results=results,
        verdicts=verdicts(results),
        models=models,
        charts=_charts,
        size=format_bytes,
    )


def _charts(variants: Sequence[Measured]) -> Iterator[Chart]:
    for tokens in sorted({point.prompt_tokens for each in variants for point in each.points}):
        series = [[p for p in each.points if p.prompt_tokens == tokens] for each in variants]
        loads = sorted({point.concurrency for points in series for point in points})
        x = {load: (place + 0.5) / len(loads) for place, load in enumerate(loads)}
        for title, figure in _FIGURES.items():
            ticks = _ticks(max(figure(point) for points in series for point in points))
            yield Chart(
                f"{title}, with prompts of {tokens:,} tokens",
                {position: load for load, position in x.items()},
                {tick / ticks[-1]: tick for tick in ticks},
                {
                    place: [(x[p.concurrency], figure(p) / ticks[-1], figure(p)) for p in points]
                    for place, points in enumerate(series)
                },
            )


def _ticks(highest: float) -> list[float]:
    """Round numbers from zero to at least `highest`, in five steps or fewer."""
    highest = highest or 1.0
    unit = 10.0 ** floor(log10(highest / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * 5 >= highest)
    return [step * index for index in range(ceil(highest / step) + 1)]
