"""Trials, which now and then check whether a ready replica is faster than predicted.

A trial takes the whole load, because an engine that shares its device is hard to measure.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist

from gateway.scheduling.fitting import band_of
from gateway.scheduling.replica import ReplicaState
from gateway.scheduling.routing import Gearbox
from gateway.scheduling.types import ReplicaId, Role

BUDGET_SHARE = 0.03
# Half a minute of serving earns the first trial, so a short session never sees one.
MIN_BUDGET_SECONDS = 1.0
# A concurrent load needs one round of requests to leave the old engine, and one to be measured. A
# close call gets more, as it costs little to stay and much to come back.
TRIAL_ROUNDS = 2
MAX_ROUNDS = 4
# Moving the load there and back loses about this many more in simulation, since the longest answer
# on the engine being left takes half of the device until it ends.
HANDOVER_ROUNDS = 3
# The present users bear that loss, whoever earned the budget. So their load must have lasted long
# enough for those rounds to be only 6% of it.
AFFORDABLE_AFTER_ROUNDS = 50
# A load must have lasted this long to be worth measuring.
STEADY_SECONDS = 0.75
# A load that stays within this ratio is the same load.
NEAR = 2.0
# Below the first stddev an engine is known well enough to try others against; below the second,
# more samples would change nothing. The rest of these constants were chosen in simulation too.
KNOWN_STDDEV = 0.15
SETTLED_STDDEV = 0.07
# A trial ends early if the rival is this many standard deviations behind.
GIVE_UP_STDDEVS = 2.0
# A measurement is repeated after this long, times the square of how much slower the engine was.
STALE_SECONDS = 120.0
# Rounds are long at high concurrency, so their budget would take half an hour to earn. A rival of
# uncertain speed is therefore tried on credit, by rent or buy: once not knowing its speed is
# expected to have cost this many rounds.
REGRET_ROUNDS = 1.1
LASTING_ROUNDS = 8
LASTING_SECONDS = 30.0


@dataclass
class Trial:
    replica: ReplicaState
    load: int
    requests_left: int
    calibrating: bool = False
    seconds_each: float = 0.0
    """What each request costs the budget."""

    def __post_init__(self) -> None:
        self._samples_before = self.replica.latency_model.samples

    @property
    def is_measured(self) -> bool:
        """An engine's first answer is often its slowest, so it takes at least two."""
        wanted = 2 if self.calibrating else 2 + self.load / 4
        return self.replica.latency_model.samples - self._samples_before >= wanted

    def is_decided(self, gearbox: Gearbox) -> bool:
        rival, load = self.replica, self.load
        if self.is_measured and (self.calibrating or rival.forecast.stddev(load) < SETTLED_STDDEV):
            return True
        if self.calibrating or rival.latency_model.samples == self._samples_before:
            return False
        gear = next(group[0] for group in gearbox.groups if rival in group)
        return _stddevs_behind(rival, gear, load) > GIVE_UP_STDDEVS


class Explorer:
    def __init__(self) -> None:
        self.trial: Trial | None = None
        self._budget_seconds = 0.0
        self._steady_load, self._steady_since = 0, 0.0
        self._concurrent_seconds = 0.0
        """Serving time since there was last only one request."""
        self._tried_at: dict[tuple[ReplicaId, int], float] = {}

    def dispatched(self) -> None:
        """A request has gone to the engine on trial."""
        if self.trial:
            self._budget_seconds -= self.trial.seconds_each
            self.trial.requests_left -= 1
            if not self.trial.requests_left:
                self.trial = None

    def tick(self, gearbox: Gearbox, serving_seconds: float, now: float) -> None:
        load = gearbox.load
        self._budget_seconds += BUDGET_SHARE * serving_seconds
        self._concurrent_seconds = self._concurrent_seconds + serving_seconds if load > 1 else 0.0
        if not _near(load, self._steady_load):
            self._steady_load, self._steady_since = load, now
        if trial := self.trial:
            if not _near(load, trial.load):
                self.trial = None
                if not trial.is_measured:
                    del self._tried_at[trial.replica.id, band_of(trial.load)]
            elif trial.is_decided(gearbox):
                self.trial = None
        elif serving_seconds and now - self._steady_since >= STEADY_SECONDS:
            self.trial = self._next_trial(gearbox, now)
            if self.trial:
                self._tried_at[self.trial.replica.id, band_of(load)] = now

    def _next_trial(self, gearbox: Gearbox, now: float) -> Trial | None:
        load, gears = gearbox.load, gearbox.engaged()
        for gear, *rivals in gearbox.groups:
            if len(gears) > 1 and gear in gears and gear.latency_model.unknown:
                # Another device is measured by overflow, but with no prior it may never get any.
                rivals = [gear]
            elif not rivals or gear.latency_model.unknown:
                continue
            elif trial := self._compare(gear, rivals, load, now):
                return trial
            for rival in rivals:
                untried = (rival.id, band_of(load)) not in self._tried_at
                if rival.latency_model.unknown and untried and rival.spec.role is Role.AUTO:
                    return Trial(rival, load, max(2, load), calibrating=True)
        return None

    def _compare(
        self, gear: ReplicaState, rivals: list[ReplicaState], load: int, now: float
    ) -> Trial | None:
        """The likeliest winner among the rivals whose trial can be paid for."""
        if gear.forecast.stddev(load) > KNOWN_STDDEV or any(r.occupancy.running for r in rivals):
            return None
        self._tried_at[gear.id, band_of(load)] = now
        known = (r for r in rivals if r.spec.role is Role.AUTO and not r.latency_model.unknown)
        for rival in sorted(known, key=lambda r: _stddevs_behind(r, gear, load)):
            if any(paid(rival, gear, load, now) for paid in (self._is_earned, self._has_credit)):
                delay = rival.forecast.delay(load)
                if load == 1:
                    return Trial(rival, load, 1, seconds_each=delay)
                self._budget_seconds -= HANDOVER_ROUNDS * delay
                return Trial(rival, load, MAX_ROUNDS * load, seconds_each=delay / load)
        return None

    def _is_earned(self, rival: ReplicaState, gear: ReplicaState, load: int, now: float) -> bool:
        delay, usual = rival.forecast.delay(load), gear.forecast.delay(load)
        rounds = 1 if load == 1 else TRIAL_ROUNDS + HANDOVER_ROUNDS
        tried_at = self._tried_at.get((rival.id, band_of(load)), -math.inf)
        return (
            self._budget_seconds >= max(MIN_BUDGET_SECONDS, rounds * delay)
            and (load == 1 or self._concurrent_seconds >= AFFORDABLE_AFTER_ROUNDS * delay)
            and now - tried_at >= STALE_SECONDS * (delay / usual) ** 2
        )

    def _has_credit(self, rival: ReplicaState, gear: ReplicaState, load: int, now: float) -> bool:
        if load == 1 or self._budget_seconds <= 0:
            return False
        seconds = now - self._steady_since
        rounds = seconds / gear.forecast.delay(load)
        return (
            seconds >= LASTING_SECONDS
            and rounds >= LASTING_ROUNDS
            and rival.forecast.stddev(load) > SETTLED_STDDEV
            and rounds * _expected_gain(rival, gear, load) >= REGRET_ROUNDS
        )


def _expected_gain(rival: ReplicaState, gear: ReplicaState, load: int) -> float:
    """The expected share of time saved by knowing its speed: the expected improvement."""
    behind, normal = _stddevs_behind(rival, gear, load), NormalDist()
    return rival.forecast.stddev(load) * (normal.pdf(behind) - behind * normal.cdf(-behind))


def _stddevs_behind(rival: ReplicaState, gear: ReplicaState, load: int) -> float:
    behind = math.log(rival.forecast.delay(load) / gear.forecast.delay(load))
    return behind / rival.forecast.stddev(load)


def _near(load: int, other: int) -> bool:
    return load < other * NEAR and other < load * NEAR
