"""Simulated: is Gearshift as fast as the best engine at every load? ms per token, with waiting."""

import argparse
from collections.abc import Sequence
from itertools import chain

from benchmarks.simulator import baselines, scenarios
from benchmarks.simulator.baselines import Phases
from benchmarks.simulator.hardware import Engine
from benchmarks.simulator.published import SETS
from benchmarks.simulator.traces import (
    PAUSING_TRACES,
    SHORT_TRACES,
    Phase,
    Trace,
    mixed_day,
    ms_per_token,
    play,
)
from benchmarks.targets import Targets

# The scheduler was tuned and debugged on seeds below these.
REPORT_SEEDS = [2001, 2002]
WITHIN = 0.10
WITHIN_WITH_NO_PRIORS = 0.15
SPILL_AT = (1, 2, 4)

# A minute of mixed traffic to learn from, and then what is measured.
FIRST_MINUTE = [Phase(0, 15, 1), Phase(15, 45, 8), Phase(45, 60, 1)]
AFTERWARDS = [Phase(60, 180, 1), Phase(180, 300, 8), Phase(300, 420, 1), Phase(420, 540, 16)]


def overall(phases: Phases) -> float:
    return ms_per_token(chain(*phases))


def worst_phase(ours: Phases, singles: Sequence[Phases]) -> float:
    """How far behind the phase's best single engine it is, at worst."""
    return max(
        ms_per_token(phase) / min(map(ms_per_token, others)) - 1
        for phase, *others in zip(ours, *singles, strict=True)
    )


def behind_together(engines: Sequence[Engine], trace: Trace, seed: int) -> float:
    singles = [baselines.alone(engine, trace, seed) for engine in engines]
    return worst_phase(play(scenarios.together(engines, seed), trace, seed), singles)


def behind_with_no_priors(engines: Sequence[Engine], seed: int) -> float:
    trace = Trace([*FIRST_MINUTE, *AFTERWARDS])
    singles = [baselines.alone(engine, trace, seed)[len(FIRST_MINUTE) :] for engine in engines]
    ours = play(scenarios.together(engines, seed, scenarios.no_prior), trace, seed)
    return worst_phase(ours[len(FIRST_MINUTE) :], singles)


def short_traces(engines: Sequence[Engine], seed: int, targets: Targets) -> None:
    for name, trace in SHORT_TRACES.items():
        behind = behind_together(engines, trace, seed)
        targets.at_most(f"together, {name}, behind the best engine", behind, WITHIN, "+.1%")
    for name, trace in PAUSING_TRACES.items():
        behind = behind_together(engines, trace, seed)
        print(f"       together, {name}, behind the best engine: {behind:+.1%} (no target)")

    what = "together, no priors, worst phase after a minute"
    targets.at_most(what, behind_with_no_priors(engines, seed), WITHIN_WITH_NO_PRIORS, "+.1%")

    for name, wanted in (("high load", 1), ("bursts", 0)):
        world = scenarios.one_fits_after_a_lone_user(engines, seed)
        play(world, SHORT_TRACES[name], seed)
        swaps = len(scenarios.starts(world)) - 1
        targets.check(
            f"one fits, {name}, swaps", str(swaps), f"exactly {wanted}", met=swaps == wanted
        )


def day_rivals(
    engines: Sequence[Engine], singles: Sequence[Phases], trace: Trace, seed: int
) -> dict[str, float]:
    """Each engine alone, and spilling over at whichever count does best."""
    rivals = {engine.name: overall(run) for engine, run in zip(engines, singles, strict=True)}
    spills = {at: overall(baselines.spill_over(engines, at, trace, seed)) for at in SPILL_AT}
    best_at = min(spills, key=spills.__getitem__)
    rivals[f"spill-over at {best_at}"] = spills[best_at]
    return rivals


def day(engines: Sequence[Engine], seed: int, hours: float, targets: Targets) -> None:
    trace = mixed_day(seed, hours)
    singles = [baselines.alone(engine, trace, seed) for engine in engines]
    rivals = day_rivals(engines, singles, trace, seed)

    ours = play(scenarios.together(engines, seed), trace, seed)
    targets.at_most("together, day, worst phase", worst_phase(ours, singles), WITHIN, "+.1%")
    others = ", ".join(f"{name} {ms:.2f}" for name, ms in rivals.items())
    ahead = overall(ours) < min(rivals.values())
    targets.check("together, day", f"{overall(ours):.2f}", f"below {others}", met=ahead)

    world = scenarios.one_fits_after_a_lone_user(engines, seed)
    swapping = overall(play(world, trace, seed))
    best = min(
        overall(run) for run in (baselines.hindsight(engines, singles, trace, seed), *singles)
    )
    swaps = len(scenarios.starts(world)) - 1
    what = f"one fits, day, {swapping:.2f} with {swaps} swaps, behind hindsight's {best:.2f}"
    targets.at_most(what, swapping / best - 1, 0.25, "+.1%")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=REPORT_SEEDS)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--hours", type=float, default=8)
    options = parser.parse_args()
    targets = Targets()
    for name in options.sets:
        for seed in options.seeds:
            print(f"Set {name}, seed {seed} (simulated; ms per output token)")
            short_traces(SETS[name], seed, targets)
            day(SETS[name], seed, options.hours, targets)
    targets.exit()


if __name__ == "__main__":
    main()
