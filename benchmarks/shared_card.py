"""Three simulated models of 14, 13 and 9 GiB take turns on one 24 GiB card."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.simulator import scenarios
from benchmarks.simulator.traces import Phase, add_users
from benchmarks.targets import Targets
from tests.support.gateway import Gateway, running_gateway, sim_events
from tests.support.three_models import SIZES_GIB, most_gib_at_once, three_models

SERVED_SECONDS = 25
SLOW_START_SECONDS = 60
HOUR = 3600


def keep_asking(gateway: Gateway, until: float, model: str) -> list[tuple[bool, float]]:
    """Whether each request was answered, and how long that took."""
    results = []
    while (began := time.monotonic()) < until:
        reply = gateway.chat(model=model, max_tokens=16)
        results.append((reply.is_success, time.monotonic() - began))
    return results


def served(targets: Targets) -> None:
    print(f"Through a real gateway, with 1 s starts, for {SERVED_SECONDS} s")
    with TemporaryDirectory() as folder:
        events = Path(folder, "events")
        with running_gateway(folder, three_models(events, start_seconds=1)) as gateway:
            ask = partial(keep_asking, gateway, time.monotonic() + SERVED_SECONDS)
            with ThreadPoolExecutor(2 * len(SIZES_GIB)) as users:
                results = [result for run in users.map(ask, [*SIZES_GIB] * 2) for result in run]
        targets.at_most("most GiB held at once", most_gib_at_once(events), 24, "d")
        targets.at_most("starts", len(sim_events(events, "start")), 12, "d")
    targets.at_most(f"unanswered, of {len(results)}", sum(not ok for ok, _ in results), 0, "d")
    targets.at_most("longest request, s", max(seconds for _, seconds in results), 20)


def simulated(targets: Targets) -> None:
    print(f"In simulated time, with {SLOW_START_SECONDS} s starts, for an hour")
    for traffic in ("back to back", "at random"):
        world, chance = scenarios.three_models(SLOW_START_SECONDS), random.Random(101)
        for model in SIZES_GIB:
            if traffic == "back to back":
                add_users(world, Phase(0, HOUR, 2), model=model)
            for _ in range(HOUR // 3 if traffic == "at random" else 0):
                world.after(chance.uniform(0, HOUR), partial(world.send, 64, model=model))
        world.run(HOUR)
        loading = sum(min(SLOW_START_SECONDS, HOUR - at) for at in scenarios.start_times(world))
        targets.at_most(f"{traffic}, time spent loading", loading / HOUR, 0.30, ".1%")
        world.run(300)
        unanswered = sum(answer.engine is None for answer in world.answers)
        targets.at_most(f"{traffic}, unanswered, of {len(world.answers)}", unanswered, 0, "d")


def main() -> None:
    targets = Targets()
    simulated(targets)
    served(targets)
    targets.exit()


if __name__ == "__main__":
    main()
