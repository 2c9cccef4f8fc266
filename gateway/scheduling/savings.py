"""Estimates the time saved over the best single engine, by replaying the same requests on each."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from gateway.scheduling.replay import Gear, Speeds, Traffic, replay
from gateway.scheduling.replica import ReplicaState
from gateway.scheduling.types import Role


class Saving(NamedTuple):
    variant: str
    """The one that would have been fastest alone."""
    seconds: float
    """How much longer the requests would have taken on it, in all. Negative if less."""


class Savings:
    def __init__(self) -> None:
        self._seconds: defaultdict[str, float] = defaultdict(float)
        """By variant: how much longer the requests would have taken on it alone."""
        self._counted_until = -math.inf

    def add(self, traffic: Traffic, replicas: Sequence[ReplicaState]) -> None:
        rivals = {
            replica.name: replica.forecast
            for replica in replicas
            if replica.spec.role is Role.AUTO and replica.settings
            if not (replica.retired or replica.unavailable or replica.latency_model.unknown)
        }
        new, self._counted_until = traffic.since(self._counted_until), traffic.ended_at
        if len(rivals) < 2:
            self._seconds.clear()
            return
        if rivals.keys() != self._seconds.keys():
            self._seconds.clear()
        spent = sum(record.finished_at - record.arrived_at for record in new.values())
        for name, forecast in rivals.items():
            self._seconds[name] += _seconds_alone(traffic, Speeds(forecast), list(new)) - spent

    @property
    def over_the_best(self) -> Saving | None:
        if not self._seconds:
            return None
        best = min(self._seconds, key=self._seconds.__getitem__)
        return Saving(best, self._seconds[best])


def _seconds_alone(traffic: Traffic, speeds: Speeds, indexes: list[int]) -> float:
    gear = Gear(speeds, math.inf)
    latencies = replay(traffic, lambda _: gear, in_order=True).latencies
    return sum(latencies[index] for index in indexes)
