"""Simulated: on how many seeds does Gearshift fall too far behind the best engine?

`gears` reports two seeds, which hide the rarer cases. This runs the traces that vary most on many.
"""

import argparse
from functools import partial
from statistics import mean

from benchmarks import gears
from benchmarks.simulator.published import SETS
from benchmarks.simulator.traces import SHORT_TRACES
from benchmarks.targets import Targets

CASES = {
    "no priors": (gears.behind_with_no_priors, gears.WITHIN_WITH_NO_PRIORS),
    **{
        name: (partial(gears.behind_together, trace=SHORT_TRACES[name]), gears.WITHIN)
        for name in ("bursts", "long prompts, high load")
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=gears.REPORT_SEEDS[0], help="the first seed")
    parser.add_argument("--count", type=int, default=20, help="how many seeds")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    options = parser.parse_args()
    seeds, targets = range(options.first, options.first + options.count), Targets()
    for name in options.sets:
        print(f"Set {name}, seeds {seeds[0]} to {seeds[-1]} (simulated; behind the best engine)")
        for case, (behind, limit) in CASES.items():
            figures = {seed: behind(SETS[name], seed=seed) for seed in seeds}
            missed = [seed for seed, figure in figures.items() if figure > limit]
            spread = f"mean {mean(figures.values()):+.1%}, worst {max(figures.values()):+.1%}"
            figure = f"{spread}, missed on {missed or 'no seed'}"
            targets.check(case, figure, f"at most {limit:+.0%}", met=not missed)
    targets.exit()


if __name__ == "__main__":
    main()
