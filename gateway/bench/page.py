"""The results as one HTML file that needs nothing else."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from math import ceil, floor, log10

import jinja2

from engines.sizing import format_bytes
from gateway.bench.results import Measured, Point, Results, verdicts

_FIGURES: dict[str, Callable[[Point], float]] = {
    "Tokens a second, in all": lambda point: point.tokens_per_second,
    "Seconds to the first token": lambda point: point.first_token_seconds,
}


@dataclass(frozen=True)
class Chart:
    """Positions run from 0 to 1. Loads are evenly spaced, and figures start from zero."""

    title: str
    across: dict[float, int]
    up: dict[float, float]
    lines: dict[int, list[tuple[float, float, float]]]
    """By the variant's place in its model: x, y and the figure."""


def render(results: Results) -> str:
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
