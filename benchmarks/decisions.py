"""What a decision costs, in CPU time on this machine, and how evenly 64 simulated replicas fill."""

import time
from collections import Counter, deque
from itertools import count
from statistics import mean, median

from benchmarks.simulator import scenarios
from benchmarks.simulator.published import SETS, VLLM
from benchmarks.simulator.traces import Phase, add_users
from benchmarks.simulator.world import World
from benchmarks.targets import Targets
from gateway.scheduling.types import Dispatch, Effect, Request, Sample

REPLICAS = 64
ROUNDS, REQUESTS_A_ROUND = 15, 200
SAMPLE = Sample(
    prompt_tokens=100, cached_tokens=0, output_tokens=256, first_token_seconds=0.1, total_seconds=5
)


def microseconds(world: World, outstanding: int) -> float:
    """One request's `submit` and `release` together, with this many others running or queued."""
    scheduler, ids = world.scheduler, count(len(world.answers))
    running: deque[int] = deque()

    def note(effects: list[Effect]) -> None:
        running.extend(effect.request for effect in effects if isinstance(effect, Dispatch))

    def request() -> Request:
        id = next(ids)
        return Request(id=id, model="m", prompt_tokens=100, conversation=id % 5000, client="key")

    for _ in range(outstanding):
        note(scheduler.submit(request(), world.now))
    rounds = []
    for _ in range(ROUNDS):
        requests = [request() for _ in range(REQUESTS_A_ROUND)]
        began = time.thread_time()
        for each in requests:
            note(scheduler.submit(each, world.now))
            note(scheduler.release(running.popleft(), SAMPLE, world.now))
        rounds.append((time.thread_time() - began) / REQUESTS_A_ROUND)
    return 1e6 * median(rounds)


def idle_tick_microseconds(world: World) -> float:
    began = time.thread_time()
    for step in range(4000):
        world.scheduler.tick(world.now + step / 4)
    return 1e6 * (time.thread_time() - began) / 4000


def many_replicas() -> World:
    cards = {f"node{index // 8}/gpu{index % 8}": 24.0 for index in range(REPLICAS)}
    return scenarios.replicas(VLLM, cards, least=REPLICAS, most=REPLICAS)


def unevenness(users: int) -> float:
    """How far the tokens of the busiest or idlest replica are from the mean."""
    world = many_replicas()
    add_users(world, Phase(0, 120, users))
    world.run(150)
    tokens: Counter[int | None] = Counter(dict.fromkeys(range(REPLICAS), 0))
    for answer in world.answers:
        tokens[answer.replica] += answer.tokens
    even = mean(tokens.values())
    return max(abs(share / even - 1) for share in tokens.values())


def main() -> None:
    targets = Targets()
    alone, short, long = (microseconds(scenarios.together(SETS["A"]), n) for n in (0, 26, 1016))
    targets.at_most("3 variants, one user, µs", alone, 50)
    targets.at_most("3 variants, 10 queued, µs", short, 50)
    targets.at_most("3 variants, 1,000 queued, µs", long, 50)
    targets.at_most("1,000 queued over 10 queued", long / short, 1.25, ".2f")
    print(f"       an idle tick, µs: {idle_tick_microseconds(scenarios.together(SETS['A'])):.1f}")
    targets.at_most(f"{REPLICAS} replicas, µs", microseconds(many_replicas(), 4 * REPLICAS), 200)
    for users in (96, 256):
        what = f"{REPLICAS} replicas, {users} users, furthest from even load (simulated)"
        targets.at_most(what, unevenness(users), 0.10, ".1%")
    targets.exit()


if __name__ == "__main__":
    main()
