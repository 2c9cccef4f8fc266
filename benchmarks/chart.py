"""Draws docs/images/gears.svg from the simulator, with the speeds of set A."""

from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path

from benchmarks.gears import REPORT_SEEDS, day_rivals, overall
from benchmarks.simulator import baselines, scenarios
from benchmarks.simulator.published import SETS
from benchmarks.simulator.traces import mixed_day, ms_per_token, play, steady

CHART = Path(__file__).parents[1] / "docs" / "images" / "gears.svg"
USERS = (1, 2, 4, 8, 16)
OURS = "Gearshift"
COLOURS = {OURS: "#10a37f", "ExLlamaV2": "#e08a1e", "llama.cpp": "#a371f7", "vLLM": "#3b82f6"}
GREY = "#8b949e"
TOP, BOTTOM = 84, 300

STYLE = """
text { font: 13px -apple-system, "Segoe UI", Helvetica, Arial, "DejaVu Sans", sans-serif;
  fill: #1f2328 }
.title { font-size: 16px; font-weight: 600 }
.ours { font-weight: 700 }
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


def curves(speeds: Mapping[str, list[float]]) -> Iterator[str]:
    left, right, least, most = 62, 372, 100, 300
    xs = [left + (right - left) * step / (len(USERS) - 1) for step in range(len(USERS))]

    def y(speed: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * (speed - least) / (most - least)

    yield text(28, 36, "Near the best engine at every load", "title")
    yield text(28, 56, "Total output tokens a second; higher is better", "quiet")
    for speed in range(least, most + 1, 50):
        yield f'<path class="grid" d="M{left} {y(speed):.0f}H{right}"/>'
        yield text(left - 10, y(speed) + 4, speed, "quiet", "end")
    for x, users in zip(xs, USERS, strict=True):
        yield text(x, BOTTOM + 20, users, "quiet", "middle")
    yield text((left + right) / 2, BOTTOM + 38, "users at once", "quiet", "middle")
    for name, values in speeds.items():
        points = " ".join(f"{x:.0f},{y(value):.1f}" for x, value in zip(xs, values, strict=True))
        width, opacity, nudge = (11, 0.4, -8) if name == OURS else (2, 1, 9 * (name == "vLLM"))
        yield (
            f'<polyline points="{points}" fill="none" stroke="{COLOURS[name]}" opacity="{opacity}"'
            f' stroke-width="{width}" stroke-linecap="round" stroke-linejoin="round"/>'
        )
        label = f'<tspan fill="{COLOURS[name]}">{name}</tspan>'
        yield text(right + 12, y(values[-1]) + 4 + nudge, label, "ours" * (name == OURS))


def bars(times: Mapping[str, float]) -> Iterator[str]:
    left, longest, pitch = 610, 190, (BOTTOM - TOP + 16) / len(times)
    yield text(500, 36, "Over a mixed day, ahead of them all", "title")
    yield text(500, 56, "Milliseconds a token, waiting included; lower is better", "quiet")
    for row, (name, ms) in enumerate(sorted(times.items(), key=lambda item: item[1])):
        top, width = TOP + row * pitch, longest * ms / max(times.values())
        kind = "ours" * (name == OURS)
        yield text(left - 10, top + 19, name, kind, "end")
        yield (
            f'<rect x="{left}" y="{top:.0f}" width="{width:.0f}" height="28" rx="4"'
            f' fill="{COLOURS.get(name, GREY)}" opacity="{1 if name == OURS else 0.55}"/>'
        )
        yield text(left + width + 8, top + 19, f"{ms:.1f}", kind)
    yield text(500, BOTTOM + 38, "8 hours of one user, crowds of 8 or 16, and bursts", "quiet")


def main() -> None:
    engines, seed = SETS["A"], REPORT_SEEDS[0]
    speeds: dict[str, list[float]] = {OURS: [], **{engine.name: [] for engine in engines}}
    for users in USERS:
        trace = steady(users)
        runs = {engine.name: baselines.alone(engine, trace, seed) for engine in engines}
        runs[OURS] = play(scenarios.together(engines, seed), trace, seed)
        for name, (answers,) in runs.items():
            speeds[name].append(1000 * users / ms_per_token(answers))

    day = mixed_day(seed)
    times = day_rivals(engines, [baselines.alone(e, day, seed) for e in engines], day, seed)
    times[OURS] = overall(play(scenarios.together(engines, seed), day, seed))

    note = (
        "Simulated, from published RTX 4090 speeds for Llama-3 8B, with all three engines loaded."
    )
    parts = chain(
        [
            '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 880 390" role="img">',
            f"<title>Gearshift beside each engine alone. {note}</title><style>{STYLE}</style>",
            '<rect class="paper" x="0.5" y="0.5" width="879" height="389" rx="10"/>',
        ],
        curves(speeds),
        bars(times),
        [text(440, 372, note, "quiet", "middle"), "</svg>\n"],
    )
    CHART.write_text("\n".join(parts))
    print(f"Wrote {CHART}")


if __name__ == "__main__":
    main()
