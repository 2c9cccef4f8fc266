"""Simulated engines, recorded traffic: Gearshift's mean latency over the best single engine's.

It starts from the priors that Gearshift ships. docs/benchmarks.md has the file's format.
"""

import argparse
import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

from benchmarks.gears import REPORT_SEEDS
from benchmarks.simulator import baselines, recordings, scenarios
from benchmarks.simulator.hardware import Engine
from benchmarks.simulator.published import SETS
from benchmarks.simulator.recordings import Recording
from benchmarks.simulator.world import World
from gateway.scheduling.types import QueueLimits, Shift

# An engine alone refuses nobody, and a refusal would shorten the mean.
NO_LIMITS = QueueLimits(max_queued=10**9, max_wait_seconds=1e9)


@dataclass(frozen=True)
class Run:
    mean_seconds: float
    first_token_p95_seconds: float
    shifts: int
    pauses: int


@dataclass(frozen=True)
class Comparison:
    requests: int
    best_engine: str
    together: float
    """With all the engines loaded."""
    one_fits: float
    """With room for one at a time."""
    runs: dict[str, Run]
    """Those two, and each engine alone."""


def run(world: World, recording: Recording) -> Run:
    world.scheduler.limits, earlier = NO_LIMITS, len(world.log)
    answers = recordings.replay(world, recording)
    assert not any(answer.error for answer in answers), "a request was refused"
    return Run(
        mean_seconds=fmean(answer.finished_at - answer.sent_at for answer in answers),
        first_token_p95_seconds=p95([answer.first_token_at - answer.sent_at for answer in answers]),
        shifts=sum(isinstance(effect, Shift) for _, effect in world.log[earlier:]),
        pauses=sum(answer.pauses for answer in answers),
    )


def p95(values: Sequence[float]) -> float:
    return sorted(values)[math.ceil(0.95 * len(values)) - 1]


def compare(recording: Recording, engines: Sequence[Engine], seed: int) -> Comparison:
    recording = recording.within(min(engine.context for engine in engines))
    runs = {engine.name: run(baselines.only(engine, seed), recording) for engine in engines}
    best = min(runs, key=lambda name: runs[name].mean_seconds)
    runs["together"] = run(scenarios.together(engines, seed), recording)
    runs["one_fits"] = run(scenarios.one_fits(engines, seed), recording)
    return Comparison(
        requests=sum(map(len, recording.conversations)),
        best_engine=best,
        together=runs["together"].mean_seconds / runs[best].mean_seconds,
        one_fits=runs["one_fits"].mean_seconds / runs[best].mean_seconds,
        runs=runs,
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="a CSV of recorded requests")
    parser.add_argument("--keep", type=float, default=1.0, help="the share of conversations")
    parser.add_argument("--set", type=str.upper, choices=SETS, default="A", help="engine speeds")
    parser.add_argument("--seed", type=int, default=REPORT_SEEDS[0])


def sample_of(parser: argparse.ArgumentParser, options: argparse.Namespace) -> Recording:
    if not 0 < options.keep <= 1:
        parser.error("--keep is a share, above 0 and at most 1")
    try:
        recording = recordings.read(options.file).sample(options.keep, options.seed)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if not recording.conversations:
        parser.error(f"no request of {options.file} is kept; raise --keep")
    return recording


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    found = compare(sample_of(parser, options), SETS[options.set], options.seed)
    if options.json:
        print(json.dumps(asdict(found), indent=2))
        return
    print(f"{found.requests} requests on set {options.set} (simulated)")
    print(f"{'':10} {'mean':>8} {'first token, p95':>18} {'shifts':>7} {'pauses':>7}")
    for name, each in found.runs.items():
        times = f"{each.mean_seconds:6.2f} s {each.first_token_p95_seconds:16.2f} s"
        print(f"{name:10} {times} {each.shifts:7} {each.pauses:7}")
    print(f"Over {found.best_engine}: together {found.together:.3f}, one_fits {found.one_fits:.3f}")


if __name__ == "__main__":
    main()
