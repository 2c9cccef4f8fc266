"""Is a loaded engine faster than we think? Now and then, give it the whole load and see.

The whole load, because an engine that shares its device with another is hard to judge.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist

from gateway.scheduling.gearbox import Gearbox
from gateway.scheduling.runner import Runner
from gateway.scheduling.slowdown import band_of
from gateway.scheduling.types import ReplicaId, Role

BUDGET_SHARE = 0.03
# Half a minute of serving earns the first trial, so a short session never sees one.
LEAST_BUDGET_SECONDS = 1.0
# A crowd needs one round of requests to leave the old engine, and one to be measured. A close
# call gets more, as it costs little to stay and much to come back.
CROWD_ROUNDS = 2
MOST_ROUNDS = 4
# Moving a crowd there and back loses about this many more in simulation, since the longest answer
# on the engine being left takes half of the device until it ends.
HANDOVER_ROUNDS = 3
# Whatever earned the budget, it is this crowd that pays: so it must have lasted long enough for
# those rounds to be only 6% of it.
AFFORDABLE_AFTER_ROUNDS = 50
# A load must have lasted this long to be worth measuring.
STEADY_SECONDS = 0.75
# A load that stays within this ratio is the same load.
NEAR = 2.0
# With this much doubt an engine is known well enough to try others against; with this little,
# more samples would change nothing. The rest of these constants were chosen in simulation too.
KNOWN_DOUBT = 0.15
SETTLED_DOUBT = 0.07
# A trial ends early if the rival is this many standard deviations behind.
HOPELESS = 2.0
# A measurement is repeated after this long, times the square of how much slower the engine was.
STALE_SECONDS = 120.0
# A crowd's rounds are long, so its budget would take half an hour to earn. A rival in doubt is
# therefore tried on credit, by rent or buy: once the crowd is expected to have lost this many
# rounds by not knowing.
REGRET_ROUNDS = 1.1
LASTING_ROUNDS = 8
LASTING_SECONDS = 30.0


@dataclass
class Trial:
    runner: Runner
    level: int
    requests_left: int
    calibrating: bool = False
    seconds_each: float = 0.0
    """What each request costs the budget."""

    def __post_init__(self) -> None:
        self._samples_before = self.runner.speed.samples

    @property
    def is_measured(self) -> bool:
        """An engine's first answer is often its slowest, so it takes at least two."""
        wanted = 2 if self.calibrating else 2 + self.level / 4
        return self.runner.speed.samples - self._samples_before >= wanted

    def is_decided(self, gearbox: Gearbox) -> bool:
        rival, level = self.runner, self.level
        if self.is_measured and (self.calibrating or rival.forecast.doubt(level) < SETTLED_DOUBT):
            return True
        if self.calibrating or rival.speed.samples == self._samples_before:
            return False
        gear = next(lane[0] for lane in gearbox.lanes if rival in lane)
        return _deviations_behind(rival, gear, level) > HOPELESS


class Explorer:
    def __init__(self) -> None:
        self.trial: Trial | None = None
        self._budget_seconds = 0.0
        self._steady_level, self._steady_since = 0, 0.0
        self._crowded_seconds = 0.0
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
        level = gearbox.level
        self._budget_seconds += BUDGET_SHARE * serving_seconds
        self._crowded_seconds = self._crowded_seconds + serving_seconds if level > 1 else 0.0
        if not _near(level, self._steady_level):
            self._steady_level, self._steady_since = level, now
        if trial := self.trial:
            if not _near(level, trial.level):
                self.trial = None
                if not trial.is_measured:
                    del self._tried_at[trial.runner.id, band_of(trial.level)]
            elif trial.is_decided(gearbox):
                self.trial = None
        elif serving_seconds and now - self._steady_since >= STEADY_SECONDS:
            self.trial = self._next_trial(gearbox, now)
            if self.trial:
                self._tried_at[self.trial.runner.id, band_of(level)] = now

    def _next_trial(self, gearbox: Gearbox, now: float) -> Trial | None:
        level, gears = gearbox.level, gearbox.engaged()
        for gear, *rivals in gearbox.lanes:
            if len(gears) > 1 and gear in gears and gear.speed.unknown:
                # Another device is measured by overflow, but with no prior it may never get any.
                rivals = [gear]
            elif not rivals or gear.speed.unknown:
                continue
            elif trial := self._compare(gear, rivals, level, now):
                return trial
            for rival in rivals:
                untried = (rival.id, band_of(level)) not in self._tried_at
                if rival.speed.unknown and untried and rival.variant.role is Role.AUTO:
                    return Trial(rival, level, max(2, level), calibrating=True)
        return None

    def _compare(self, gear: Runner, rivals: list[Runner], level: int, now: float) -> Trial | None:
        """The likeliest winner among the rivals whose trial can be paid for."""
        if gear.forecast.doubt(level) > KNOWN_DOUBT or any(r.occupancy.running for r in rivals):
            return None
        self._tried_at[gear.id, band_of(level)] = now
        known = (r for r in rivals if r.variant.role is Role.AUTO and not r.speed.unknown)
        for rival in sorted(known, key=lambda r: _deviations_behind(r, gear, level)):
            if any(paid(rival, gear, level, now) for paid in (self._is_earned, self._has_credit)):
                delay = rival.forecast.delay(level)
                if level == 1:
                    return Trial(rival, level, 1, seconds_each=delay)
                self._budget_seconds -= HANDOVER_ROUNDS * delay
                return Trial(rival, level, MOST_ROUNDS * level, seconds_each=delay / level)
        return None

    def _is_earned(self, rival: Runner, gear: Runner, level: int, now: float) -> bool:
        delay, usual = rival.forecast.delay(level), gear.forecast.delay(level)
        rounds = 1 if level == 1 else CROWD_ROUNDS + HANDOVER_ROUNDS
        tried_at = self._tried_at.get((rival.id, band_of(level)), -math.inf)
        return (
            self._budget_seconds >= max(LEAST_BUDGET_SECONDS, rounds * delay)
            and (level == 1 or self._crowded_seconds >= AFFORDABLE_AFTER_ROUNDS * delay)
            and now - tried_at >= STALE_SECONDS * (delay / usual) ** 2
        )

    def _has_credit(self, rival: Runner, gear: Runner, level: int, now: float) -> bool:
        if level == 1 or self._budget_seconds <= 0:
            return False
        seconds = now - self._steady_since
        rounds = seconds / gear.forecast.delay(level)
        return (
            seconds >= LASTING_SECONDS
            and rounds >= LASTING_ROUNDS
            and rival.forecast.doubt(level) > SETTLED_DOUBT
            and rounds * _expected_gain(rival, gear, level) >= REGRET_ROUNDS
        )


def _expected_gain(rival: Runner, gear: Runner, level: int) -> float:
    """The share of time that knowing its speed would save: nothing, whenever it is slower."""
    behind, normal = _deviations_behind(rival, gear, level), NormalDist()
    return rival.forecast.doubt(level) * (normal.pdf(behind) - behind * normal.cdf(-behind))


def _deviations_behind(rival: Runner, gear: Runner, level: int) -> float:
    behind = math.log(rival.forecast.delay(level) / gear.forecast.delay(level))
    return behind / rival.forecast.doubt(level)


def _near(level: int, other: int) -> bool:
    return level < other * NEAR and other < level * NEAR
