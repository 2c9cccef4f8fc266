"""Simulated engines, public production traces: `replay` at ten loads and with agents."""

import argparse
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from benchmarks import chart
from benchmarks.gears import REPORT_SEEDS
from benchmarks.replay import Comparison, compare
from benchmarks.simulator import recordings
from benchmarks.simulator.published import SETS
from benchmarks.targets import Targets

# The shares of a cluster's traffic that take one card from nearly idle to nearly full.
LOADS = {
    "azure-chat": (0.02, 0.05, 0.08, 0.11),
    "azure-code": (0.03, 0.08, 0.15),
    "mooncake-chat": (0.015, 0.03, 0.045),
}
AGENTS = {"coding-agents": (0.05, 0.1)}
WAYS = ("together", "one_fits")


class Case(NamedTuple):
    trace: str
    keep: float
    set: str


def measure(folder: Path, loads: dict[str, tuple[float, ...]], seed: int) -> dict[Case, Comparison]:
    cases = [Case(trace, keep, name) for trace in loads for keep in loads[trace] for name in SETS]
    with ProcessPoolExecutor() as pool:
        return dict(zip(cases, pool.map(partial(_compare, folder, seed), cases), strict=True))


def _compare(folder: Path, seed: int, case: Case) -> Comparison:
    recording = recordings.read(folder / f"{case.trace}.csv").sample(case.keep, seed)
    return compare(recording, SETS[case.set], seed)


def first_token_ratio(found: Comparison) -> float:
    ours, theirs = (found.runs[name] for name in ("together", found.best_engine))
    return ours.first_token_p95_seconds / theirs.first_token_p95_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the traces are")
    parser.add_argument("--seed", type=int, default=REPORT_SEEDS[0])
    parser.add_argument("--chart", action="store_true", help="redraw the README's chart")
    options = parser.parse_args()
    runs, agents = (measure(options.folder, loads, options.seed) for loads in (LOADS, AGENTS))
    print("Over the best single engine (simulated): together, one fits, first token's p95")
    for case, found in (runs | agents).items():
        ratios = f"{found.together:5.2f} {found.one_fits:5.2f} {first_token_ratio(found):5.2f}"
        best = f"{found.best_engine}, {found.runs[found.best_engine].mean_seconds:.1f} s"
        print(f"{case.trace:14} {case.keep:5} {case.set} {ratios}  {best}")

    if options.chart:
        chart.draw(*({case: getattr(found, way) for case, found in runs.items()} for way in WAYS))

    targets, together = Targets(), [found.together for found in runs.values()]
    targets.at_most("together, geometric mean", geometric_mean(together), 0.98, ".3f")
    targets.at_most("together, worst", max(together), 1.08, ".3f")
    targets.at_most("one fits, worst", max(each.one_fits for each in runs.values()), 1.2, ".3f")
    targets.at_most("agents, worst", max(each.together for each in agents.values()), 1, ".3f")
    swapping = geometric_mean(found.one_fits for found in runs.values())
    print(f"       one fits, geometric mean: {swapping:.3f} (no target)")
    waits = list(map(first_token_ratio, runs.values()))
    print(
        f"       first token's p95: {geometric_mean(waits):.2f}, worst {max(waits):.2f} (no target)"
    )
    targets.exit()


if __name__ == "__main__":
    main()
