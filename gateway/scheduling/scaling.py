"""Adds replicas of a model while its load saturates those that serve, and removes them after."""

import math

from gateway.scheduling.fitting import BANDS
from gateway.scheduling.lifecycle import (
    COMING_UP,
    STARTABLE,
    UP,
    Preemption,
    StartRequest,
    StopRequest,
    Trigger,
)
from gateway.scheduling.model import ModelState
from gateway.scheduling.placement import Placement, Plan
from gateway.scheduling.replica import ReplicaState
from gateway.scheduling.state import SchedulerState
from gateway.scheduling.types import Reason, Role, Why

# An engine is saturated when its answers take this many times as long as they would alone.
SATURATED = 2.0
# Saturation must last this share of a start time, or it would be over before a new replica is up.
RISE_SHARE_OF_START = 0.25
MIN_RISE_SECONDS = 1.0
# A replica stops when the others would be at most this full, and have been for a few starts' time.
SLACK = 0.75
FALL_IN_STARTS = 3.0
MIN_FALL_SECONDS = 15.0
# Another variant is added only if it has at least this share of the speed of those serving.
MIN_PACE = 0.25


class Scaler:
    def __init__(self, state: SchedulerState, model: ModelState) -> None:
        self._state, self._model = state, model
        self._saturated_since = math.inf
        self._spare_since: dict[ReplicaState, float] = {}

    def evaluate(self, now: float) -> None:
        if len(self._model.replicas) > 1 and (gears := self._model.gearbox.automatic()):
            self._grow(gears, now)
            self._shrink(gears, now)

    def _grow(self, gears: list[ReplicaState], now: float) -> None:
        model, load = self._model, self._model.demand.in_flight
        down = [r for r in model.replicas if r.state in STARTABLE and not r.pending_start]
        if load <= len(gears) or not down:
            self._saturated_since = math.inf
            return
        coming = [r for r in model.replicas if r.pending_start or r.state in COMING_UP]
        excess = load - sum(map(_capacity, [*gears, *coming]))
        self._saturated_since = min(self._saturated_since, now) if excess > 0 else math.inf

        names = {gear.name for gear in gears}
        slowest = min(gear.forecast.delay(load) for gear in gears) / MIN_PACE
        in_use = frozenset().union(*(r.devices for r in model.replicas if r.state in UP))
        text = f"{load} requests at once"
        start = StartRequest(Trigger.SCALE, Preemption.IDLE, now, away_from=in_use, text=text)
        ruled_out: set[str] = set()
        for replica in sorted(down, key=lambda r: (r.name not in names, r.forecast.delay(load))):
            rise_seconds = max(MIN_RISE_SECONDS, RISE_SHARE_OF_START * replica.startup_seconds)
            if excess <= 0 or now - self._saturated_since < rise_seconds:
                return
            if replica.spec.role is not Role.AUTO or replica.retired or replica.name in ruled_out:
                continue
            if replica.name not in names and not model.demand.routable:
                continue
            plan = Placement(self._state, replica, start).plan(now)
            if (
                isinstance(plan, Plan)
                and replica.forecast_with(plan.fit, model.demand.typical).delay(load) <= slowest
            ):
                replica.request_start(start)
                excess -= _capacity(replica)
            else:
                ruled_out.add(replica.name)
        self._saturated_since = math.inf

    def _shrink(self, gears: list[ReplicaState], now: float) -> None:
        spare: dict[ReplicaState, float] = {}
        copies = [gear for gear in gears if _is_extra(gear, gears)]
        room = sum(map(_capacity, gears)) if copies else 0
        for replica in reversed(copies):
            room -= _capacity(replica)
            if not room or self._model.demand.load > max(1, room * SLACK):
                break
            since = spare[replica] = self._spare_since.get(replica, now)
            if now - since >= max(MIN_FALL_SECONDS, FALL_IN_STARTS * replica.start_time.seconds):
                replica.request_stop(StopRequest(Reason(Why.SCALE, "the load has fallen")), now)
        self._spare_since = spare


def _is_extra(replica: ReplicaState, gears: list[ReplicaState]) -> bool:
    trigger = replica.last_start.trigger if replica.last_start else None
    if replica.keep_warm or trigger is Trigger.ADMIN:
        return False
    scaled = trigger in (Trigger.SCALE, Trigger.RESIDENT)
    return scaled or (replica.spec.index > 0 and len(gears) > 1)


def _capacity(replica: ReplicaState) -> int:
    """The most requests that it serves without being saturated."""
    forecast = replica.forecast
    most = 1
    for load in (*(band for band in BANDS[1:] if band < forecast.slots), forecast.slots):
        if forecast.latency(load) > SATURATED * forecast.latency(1):
            break
        most = load
    return most
