"""How many devices should a model use? More while its load crowds them, fewer when it passes."""

import math

from gateway.scheduling.fleet import Fleet
from gateway.scheduling.lifecycle import UP
from gateway.scheduling.placement import Plan
from gateway.scheduling.pool import Pool
from gateway.scheduling.runner import Runner
from gateway.scheduling.slowdown import BANDS
from gateway.scheduling.types import Reason, Role, State, Why
from gateway.scheduling.wishes import Departure, Force, Wish

# An engine is crowded when its answers take this many times as long as they would alone.
CROWDED = 2.0
# A crowd must last this share of a start before a copy is begun: a shorter one would miss it.
RISE_SHARE_OF_START = 0.25
LEAST_RISE_SECONDS = 1.0
# A copy goes when the others would be at most this full, and have been for a few starts' time.
SLACK = 0.75
FALL_IN_STARTS = 3.0
LEAST_FALL_SECONDS = 15.0
# Another variant lends a device only if it is at least this fast, next to those serving.
LEAST_PACE = 0.25


class Scaler:
    def __init__(self, fleet: Fleet, pool: Pool) -> None:
        self._fleet, self._pool = fleet, pool
        self._crowded_since = math.inf
        self._spare_since: dict[Runner, float] = {}

    def weigh(self, now: float) -> None:
        if len(self._pool.runners) > 1 and (gears := self._pool.gearbox.automatic()):
            self._grow(gears, now)
            self._shrink(gears, now)

    def _grow(self, gears: list[Runner], now: float) -> None:
        fleet, pool = self._fleet, self._pool
        load = pool.demand.load
        idle = [r for r in pool.runners if r.state in (State.STOPPED, State.ASLEEP) and not r.wish]
        if load <= len(gears) or not idle:
            self._crowded_since = math.inf
            return
        coming = [r for r in pool.runners if r.wish or r.state in UP - {State.READY}]
        excess = load - sum(map(_comfortable, [*gears, *coming]))
        self._crowded_since = min(self._crowded_since, now) if excess > 0 else math.inf

        names = {gear.name for gear in gears}
        slowest = min(gear.forecast.delay(load) for gear in gears) / LEAST_PACE
        in_use = frozenset().union(*(r.devices for r in pool.runners if r.state in UP))
        wish = Wish(Reason(Why.SCALE, f"{load} requests at once"), Force.IDLE, now, 1, 0, in_use)
        hopeless: set[str] = set()
        for runner in sorted(idle, key=lambda r: (r.name not in names, r.forecast.delay(load))):
            rise_seconds = max(LEAST_RISE_SECONDS, RISE_SHARE_OF_START * runner.return_seconds)
            if excess <= 0 or now - self._crowded_since < rise_seconds:
                return
            if runner.variant.role is not Role.AUTO or runner.retired or runner.name in hopeless:
                continue
            if runner.name not in names and not pool.demand.routable:
                continue
            plan, _ = fleet.plan(runner, wish, now)
            if (
                isinstance(plan, Plan)
                and runner.forecast_with(plan.fit, pool.demand.typical).delay(load) <= slowest
            ):
                runner.wish = wish
                excess -= _comfortable(runner)
            else:
                hopeless.add(runner.name)
        self._crowded_since = math.inf

    def _shrink(self, gears: list[Runner], now: float) -> None:
        spare: dict[Runner, float] = {}
        copies = [gear for gear in gears if _is_extra(gear, gears)]
        room = sum(map(_comfortable, gears)) if copies else 0
        for runner in reversed(copies):
            room -= _comfortable(runner)
            if not room or self._pool.demand.level > max(1, room * SLACK):
                break
            since = spare[runner] = self._spare_since.get(runner, now)
            if now - since >= max(LEAST_FALL_SECONDS, FALL_IN_STARTS * runner.start_time.seconds):
                self._fleet.dismiss(
                    runner, Departure(Reason(Why.SCALE, "the load has fallen")), now
                )
        self._spare_since = spare


def _is_extra(runner: Runner, gears: list[Runner]) -> bool:
    if runner.standing:
        return False
    if runner.started_for and runner.started_for.why is Why.SCALE:
        return True
    asked_for = runner.started_for and runner.started_for.why is Why.ADMIN
    return bool(runner.variant.index) and not asked_for and len(gears) > 1


def _comfortable(runner: Runner) -> int:
    """The most requests that it serves without being crowded."""
    forecast = runner.forecast
    most = 1
    for load in (*(band for band in BANDS[1:] if band < forecast.slots), forecast.slots):
        if forecast.latency(load) > CROWDED * forecast.latency(1):
            break
        most = load
    return most
