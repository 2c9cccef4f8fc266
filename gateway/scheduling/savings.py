"""Estimates the time saved over the best single engine, by replaying the same requests on each."""

import math
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from gateway.scheduling.replay import Gear, Speeds, Traffic
from gateway.scheduling.replica import ReplicaState
from gateway.scheduling.types import Role

# A request's time depends on those that come after it, and speeds are known better later. So this
# many of the latest are counted anew at each replay: half of its window.
PROVISIONAL_REQUESTS = 200


class Saving(NamedTuple):
    variant: str
    """The one that would have been fastest alone."""
    seconds: float
    """How much longer the requests would have taken on it, in all. Negative if less."""


class Savings:
    def __init__(self) -> None:
        self._final: dict[str, float] = {}
        """By variant: how much longer the requests would have taken on it alone."""
        self._final_until = -math.inf
        self.over_the_best: Saving | None = None

    def add(self, traffic: Traffic, replicas: Sequence[ReplicaState]) -> None:
        rivals = {
            replica.name: replica
            for replica in replicas
            if replica.spec.role is Role.AUTO and replica.settings
            if not (replica.retired or replica.unavailable or replica.latency_model.unknown)
        }
        if len(rivals) < 2:
            self.over_the_best = None
            return
        if rivals.keys() != self._final.keys():
            self._final = dict.fromkeys(rivals, 0.0)
        new, latest = traffic.since(self._final_until), {}
        if len(new) > PROVISIONAL_REQUESTS:
            self._final_until = sorted(r.finished_at for r in new.values())[-PROVISIONAL_REQUESTS]
        for name, replica in rivals.items():
            latest[name], saved = 0.0, _seconds_saved(traffic, replica)
            for index, record in new.items():
                sums = self._final if record.finished_at <= self._final_until else latest
                sums[name] += saved[index]
        totals = (Saving(name, self._final[name] + latest[name]) for name in rivals)
        self.over_the_best = min(totals, key=attrgetter("seconds"))


def _seconds_saved(traffic: Traffic, replica: ReplicaState) -> list[float]:
    """By record. One that the replica served as it would have alone saved nothing."""
    alone = Gear(Speeds(replica.forecast), math.inf).alone(traffic, in_order=True).latencies
    return [
        0.0
        if record.variant == replica.name
        else seconds - (record.finished_at - record.arrived_at)
        for record, seconds in zip(traffic.records, alone, strict=True)
    ]
