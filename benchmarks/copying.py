"""Simulated: does Gearshift keep to the best engine when speed varies with what is written?"""

import argparse
from dataclasses import replace

from benchmarks.gears import REPORT_SEEDS, WITHIN, overall
from benchmarks.simulator import baselines, scenarios
from benchmarks.simulator.published import EXLLAMA, LLAMACPP, VLLM
from benchmarks.simulator.traces import BY_TURNS, COPYING_TRACES, play
from benchmarks.targets import Targets

# The engine that is best for copies is not the one that is best for prose.
ENGINES = [EXLLAMA, replace(LLAMACPP, speculates=True), VLLM]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=REPORT_SEEDS)
    targets = Targets()
    for seed in parser.parse_args().seeds:
        print(f"Set A, where llama.cpp speculates, seed {seed} (simulated)")
        for name, trace in COPYING_TRACES.items():
            best = min(overall(baselines.alone(engine, trace, seed)) for engine in ENGINES)
            behind = overall(play(scenarios.together(ENGINES, seed), trace, seed)) / best - 1
            if name == BY_TURNS:
                print(f"       {name}, behind the best engine: {behind:+.1%} (no target)")
            else:
                targets.at_most(f"{name}, behind the best engine", behind, WITHIN, "+.1%")
    targets.exit()


if __name__ == "__main__":
    main()
