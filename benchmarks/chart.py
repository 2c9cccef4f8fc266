"""Draws docs/images/gears.svg: each run of the real traces, against the best single engine."""

from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from statistics import geometric_mean

CHART = Path(__file__).parents[1] / "docs" / "images" / "gears.svg"
TRACES = {
    "azure-chat": "Azure, chat",
    "azure-code": "Azure, code",
    "mooncake-chat": "Mooncake, chat",
}
COLOURS = {"A": "#10a37f", "B": "#e08a1e", "C": "#3b82f6"}
TOP, BOTTOM, WIDTH = 92, 332, 300
LEAST, MOST = 0.5, 1.3

Ratios = Mapping[tuple[str, float, str], float]
"""By trace, the share of it that was kept, and the set of speeds."""

STYLE = """
text { font: 13px -apple-system, "Segoe UI", Helvetica, Arial, "DejaVu Sans", sans-serif;
  fill: #1f2328 }
.title { font-size: 16px; font-weight: 600 }
.best { stroke: #656d76; stroke-width: 1.5 }
.quiet { font-size: 12px; fill: #656d76 }
.grid { stroke: #d8dee4 }
.paper { fill: #fff; stroke: #d8dee4 }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 }
  .quiet { fill: #9198a1 }
  .grid { stroke: #30363d }
  .paper { fill: #0d1117; stroke: #30363d }
}
"""


def text(x: float, y: float, words: object, kind: str = "", anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" class="{kind}" text-anchor="{anchor}">{words}</text>'


def rows(ratios: Ratios) -> dict[tuple[str, float], float]:
    """The height of each load's row."""
    loads = list(dict.fromkeys((trace, keep) for trace, keep, _ in ratios))
    return {load: TOP + (n + 0.5) * (BOTTOM - TOP) / len(loads) for n, load in enumerate(loads)}


def labels(ratios: Ratios) -> Iterator[str]:
    previous = None
    for (trace, keep), y in rows(ratios).items():
        if trace != previous:
            yield text(28, y + 4, TRACES[previous := trace])
        yield text(178, y + 4, f"{keep:.1%}", "quiet", "end")
    for n, (name, colour) in enumerate(COLOURS.items()):
        yield f'<circle cx="{34 + 52 * n}" cy="{BOTTOM + 14}" r="4.5" fill="{colour}"/>'
        yield text(42 + 52 * n, BOTTOM + 18, f"set {name}", "quiet")


def panel(left: float, title: str, ratios: Ratios) -> Iterator[str]:
    def x(ratio: float) -> float:
        return left + WIDTH * (ratio - LEAST) / (MOST - LEAST)

    assert all(LEAST <= ratio <= MOST for ratio in ratios.values()), "widen the axis"
    yield text(left, TOP - 10, f"{title}: {geometric_mean(ratios.values()):.2f} overall")
    for tick in (0.6, 0.8, 1.0, 1.2):
        kind = "best" if tick == 1 else "grid"
        yield f'<path class="{kind}" d="M{x(tick):.0f} {TOP}V{BOTTOM}"/>'
        yield text(x(tick), BOTTOM + 18, "best engine" if tick == 1 else tick, "quiet", "middle")
    heights = rows(ratios)
    for (trace, keep, name), ratio in ratios.items():
        y, colour = heights[trace, keep] + 6 * (list(COLOURS).index(name) - 1), COLOURS[name]
        yield f'<path d="M{x(1):.0f} {y:.0f}H{x(ratio):.1f}" stroke="{colour}" opacity="0.5"/>'
        yield f'<circle cx="{x(ratio):.1f}" cy="{y:.0f}" r="3.5" fill="{colour}"/>'


def draw(together: Ratios, one_fits: Ratios) -> None:
    title = "Mean latency on production traces, over the best single engine's"
    note = "Real arrivals and lengths; engines simulated from three sets of published speeds."
    parts = chain(
        [
            '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 880 390" role="img">',
            f"<title>{title}. {note}</title><style>{STYLE}</style>",
            '<rect class="paper" x="0.5" y="0.5" width="879" height="389" rx="10"/>',
            text(28, 34, title, "title"),
            text(
                28, 53, "Further left is faster. Each row is a share of a cluster's load.", "quiet"
            ),
        ],
        labels(together),
        panel(210, "Engines loaded together", together),
        panel(550, "One fits at a time", one_fits),
        [text(440, 376, note, "quiet", "middle"), "</svg>\n"],
    )
    CHART.write_text("\n".join(parts))
