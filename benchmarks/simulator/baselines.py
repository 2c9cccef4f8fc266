"""What Gearshift is compared with: one engine, spilling over, and the best plan in hindsight."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from functools import partial

from benchmarks.simulator.hardware import Engine
from benchmarks.simulator.traces import Trace, play
from benchmarks.simulator.world import STOP_SECONDS, Answer, World
from engines.fit import Fit
from gateway.scheduling.scheduler import Scheduler
from gateway.scheduling.types import (
    Dispatch,
    Effect,
    MemoryReading,
    QueueLimits,
    Reason,
    ReplicaSpec,
    Request,
    Sample,
    Start,
    Stop,
    Why,
)

RULE = Reason(Why.PINNED, "a fixed rule")
ROOM = {"gpu0": 2**50}

Phases = list[list[Answer]]


class FixedRule(Scheduler):
    """First come, first served, by the first engine in `use` that is under its limit."""

    def __init__(self) -> None:
        super().__init__(QueueLimits())
        self._specs: Sequence[ReplicaSpec] = ()
        self._most: Mapping[int, int] = {}
        self._up: set[int] = set()
        self._changing = False
        self._waiting: deque[int] = deque()
        self._bound: dict[int, int] = {}
        self._running: Counter[int] = Counter()

    def use(self, most: Mapping[int, int]) -> list[Effect]:
        """Serve with these engines, each up to a count. The others drain and stop first."""
        self._most = most
        return self._advance()

    def add(self, specs: Sequence[ReplicaSpec], now: float) -> list[Effect]:
        self._specs = specs
        return []

    def submit(self, request: Request, now: float) -> list[Effect]:
        self._waiting.append(request.id)
        return self._advance()

    def release(self, request_id: int, sample: Sample | None, now: float) -> list[Effect]:
        self._running[self._bound.pop(request_id)] -= 1
        return self._advance()

    def started(
        self, id: int, measured: Mapping[str, int], context: int | None, now: float
    ) -> list[Effect]:
        self._up.add(id)
        return self.stopped(id, now)

    def stopped(self, id: int, now: float) -> list[Effect]:
        self._changing = False
        return self._advance()

    def observe_devices(self, readings: Mapping[str, MemoryReading], now: float) -> list[Effect]:
        return []

    def tick(self, now: float) -> list[Effect]:
        return []

    def _advance(self) -> list[Effect]:
        effects = [] if self._changing else self._next_change()
        self._changing |= bool(effects)
        for id, most in self._most.items():
            while self._waiting and id in self._up and self._running[id] < most:
                request = self._waiting.popleft()
                self._bound[request] = id
                self._running[id] += 1
                effects.append(Dispatch(request, id, RULE))
        return effects

    def _next_change(self) -> list[Effect]:
        for id in self._up - self._most.keys():
            if self._running[id]:
                return []
            self._up.remove(id)
            return [Stop(id, RULE)]
        for id in self._most.keys() - self._up:
            fit = self._specs[id].fit(ROOM)
            assert isinstance(fit, Fit)
            return [Start(id, fit, RULE)]
        return []


def follow(
    engines: Sequence[Engine],
    plan: Sequence[tuple[float, Mapping[int, int]]],
    trace: Trace,
    seed: int,
) -> Phases:
    return play(planned(engines, plan, seed), trace, seed)


def planned(
    engines: Sequence[Engine], plan: Sequence[tuple[float, Mapping[int, int]]], seed: int
) -> World:
    """`plan` says from when to use which engines. The first step is loaded beforehand."""
    rule = FixedRule()
    world = World({"gpu0": 24}, rule, seed=seed)
    world.add(*engines)
    world.apply(rule.use(plan[0][1]))
    world.run(sum(engine.start_seconds for engine in engines) + 1)
    for at, most in plan[1:]:
        world.after(at, partial(lambda most: world.apply(rule.use(most)), most))
    return world


def only(engine: Engine, seed: int) -> World:
    return planned([engine], [(0, {0: engine.slots})], seed)


def alone(engine: Engine, trace: Trace, seed: int) -> Phases:
    return play(only(engine, seed), trace, seed)


def spill_over(engines: Sequence[Engine], at: int, trace: Trace, seed: int) -> Phases:
    """The best engine for one user takes `at` requests, and the best for many the rest."""
    solo, batching = (max(engines, key=lambda e, n=n: e.total_speed(n)) for n in (1, 16))
    return follow([solo, batching], [(0, {0: at, 1: batching.slots})], trace, seed)


def hindsight(engines: Sequence[Engine], runs: Sequence[Phases], trace: Trace, seed: int) -> Phases:
    """The best engine for each phase, knowing every phase and how each engine did in `runs`.

    It pays the same start times, but skips a swap that would not repay them, and makes each one
    on the quiet side of a boundary: so its engine for a high load is ready as that load arrives.
    """
    phases = trace.phases
    tokens = [[sum(answer.tokens for answer in phase) for phase in run] for run in runs]

    def lost_tokens(index: int, old: int, new: int) -> float:
        quiet, engine = (index - 1, old) if phases[index].users > 1 else (index, new)
        rate = tokens[engine][quiet] / (phases[quiet].end - phases[quiet].start)
        return 0 if old == new else rate * (engines[new].start_seconds + STOP_SECONDS)

    # Users send back to back, so total time is fixed and the most tokens is the least per token.
    best = [(float(tokens[id][0]), [id]) for id in range(len(engines))]
    for index in range(1, len(phases)):
        best = [
            max(
                (total + tokens[id][index] - lost_tokens(index, path[-1], id), [*path, id])
                for total, path in best
            )
            for id in range(len(engines))
        ]
    plan = []
    for phase, id in zip(phases, max(best)[1], strict=True):
        early = engines[id].start_seconds + STOP_SECONDS if phase.users > 1 else 0
        plan.append((max(0.0, phase.start - early), {id: engines[id].slots}))
    return follow(engines, plan, trace, seed)
