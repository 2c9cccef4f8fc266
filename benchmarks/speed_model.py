"""Fitted to every third row of real RTX 4090 timings, how well does it predict the other rows?"""

import csv
from pathlib import Path
from statistics import mean

from benchmarks.simulator.published import LLAMACPP, VLLM, shipped_prior
from benchmarks.targets import Targets
from gateway.scheduling.latency_model import LatencyModel, Work
from gateway.scheduling.types import Sample

TIMINGS = Path(__file__).with_name("data") / "runtime-4090.csv"
COLUMNS = {"vllm_seconds": VLLM, "llamacpp_seconds": LLAMACPP}
# A row is the time for this many requests on each parallel slot, one after another.
ROUNDS = 32


def errors(column: str, offset: int) -> list[float]:
    """Relative, on the rows that were not shown to it."""
    with TIMINGS.open(newline="") as file:
        rows = [
            (
                int(row["parallel"]),
                int(row["prompt_tokens"]),
                int(row["generated_tokens"]),
                float(row[column]) / ROUNDS,
            )
            for row in csv.DictReader(file)
        ]
    fitted = LatencyModel(shipped_prior(COLUMNS[column]))
    for parallel, prompt, output, seconds in rows[offset::3]:
        sample = Sample(
            prompt_tokens=prompt,
            cached_tokens=0,
            output_tokens=output,
            first_token_seconds=0,
            total_seconds=seconds,
        )
        fitted.learn(sample, parallel, weight=1.0)
    fitted.refresh()
    del rows[offset::3]
    return [
        abs(fitted.seconds(Work(p, o), parallel) / seconds - 1) for parallel, p, o, seconds in rows
    ]


def main() -> None:
    targets = Targets()
    for column, engine in COLUMNS.items():
        worst = max(mean(errors(column, offset)) for offset in range(3))
        targets.at_most(f"{engine.name}, mean error, worst of the three thirds", worst, 0.02, ".2%")
    targets.exit()


if __name__ == "__main__":
    main()
