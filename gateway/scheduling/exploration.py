"""Is a loaded engine faster than we think? Now and then, give it the whole load and see.

The whole load, because a sample taken while two engines share a device says little of either.
"""

import math
from dataclasses import dataclass

from gateway.scheduling.gearbox import Gearbox
from gateway.scheduling.inputs import Role, VariantId
from gateway.scheduling.runner import Runner
from gateway.scheduling.speed import band_of

BUDGET_SHARE = 0.03
# Half a minute of serving earns the first trial, so a short session never sees one.
LEAST_BUDGET_SECONDS = 1.0
# A crowd needs one round of requests to leave the old engine, and one to be measured.
CROWD_ROUNDS = 2
# Moving a crowd there and back loses about this many more in simulation, since the longest answer
# on the engine being left takes half of the device until it ends.
HANDOVER_ROUNDS = 3
# Whatever earned the budget, it is this crowd that pays: so it must have lasted long enough for
# those rounds to be only 6% of it.
AFFORDABLE_AFTER_ROUNDS = 50
# A load must have lasted this long to be worth measuring.
STEADY_SECONDS = 0.75
# Samples within this ratio of a load speak for it, and this weight of them is a measurement.
NEAR = 2.0
MEASURED = 0.75
# A measurement is repeated after this long, times the square of how much slower the engine was.
STALE_SECONDS = 120.0
# A crowd's rounds are long, so its budget would take half an hour to earn. A rival that only a
# published figure puts behind, and not far, is therefore tried once on credit in a lasting crowd.
CLOSE_CALL = 1.35
LASTING_ROUNDS = 8
LASTING_SECONDS = 30.0
# An engine measured this far behind in one crowd waits for the budget to be tried in a larger one.
# Chosen in simulation.
FAR_BEHIND = 1.15


@dataclass
class Trial:
    runner: Runner
    level: int
    requests_left: int
    evidence_wanted: float
    calibrating: bool


class Explorer:
    def __init__(self) -> None:
        self.trial: Trial | None = None
        self._budget_seconds = 0.0
        self._steady_level, self._steady_since = 0, 0.0
        self._crowded_seconds = 0.0
        """Serving time since there was last only one request."""
        self._tried_at: dict[tuple[VariantId, int], float] = {}

    def dispatched(self) -> None:
        """A request has gone to the engine on trial."""
        if self.trial:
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
            measured = _evidence(trial.runner, trial.level) >= trial.evidence_wanted
            if measured or not _near(level, trial.level):
                self.trial = None
                if not measured:
                    del self._tried_at[trial.runner.id, band_of(trial.level)]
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
            elif not rivals or any(rival.occupancy.running for rival in rivals):
                continue
            elif _evidence(gear, level) >= MEASURED:
                self._tried_at[gear.id, band_of(level)] = now
            else:
                continue
            for rival in rivals:
                if rival.variant.role is Role.AUTO and (
                    trial := self._try(rival, gear, level, now)
                ):
                    return trial
        return None

    def _try(self, rival: Runner, gear: Runner, level: int, now: float) -> Trial | None:
        tried_at = self._tried_at.get((rival.id, band_of(level)), -math.inf)
        evidence, prior = _evidence(rival, level), rival.speed.prior
        untried = evidence < MEASURED and tried_at == -math.inf
        rounds = 1 if level == 1 else CROWD_ROUNDS
        if untried and not prior.speed and not _outclassed(rival, gear, level):
            # An engine's first answer is often its slowest, so it gets a second.
            return Trial(rival, level, max(2, rounds * level), evidence + 2, calibrating=True)

        delay, usual = rival.forecast.delay(level), gear.forecast.delay(level)
        cost_seconds = (rounds + (HANDOVER_ROUNDS if level > 1 else 0)) * delay
        earned = self._budget_seconds >= max(LEAST_BUDGET_SECONDS, cost_seconds)
        affordable = level == 1 or self._crowded_seconds >= AFFORDABLE_AFTER_ROUNDS * delay
        due = now - tried_at >= STALE_SECONDS * (delay / usual) ** 2
        lasting = now - self._steady_since >= max(LASTING_SECONDS, LASTING_ROUNDS * usual)
        published = bool(prior.speed) and not prior.stated
        close_call = untried and published and level > 1 and delay <= CLOSE_CALL * usual
        on_credit = close_call and lasting and self._budget_seconds > 0
        if not (earned and affordable and due) and not on_credit:
            return None
        self._budget_seconds -= cost_seconds
        return Trial(rival, level, rounds * level, evidence + 2 + level / 4, calibrating=False)


def _evidence(runner: Runner, level: int) -> float:
    """One user is what an engine is most often chosen for, so only that speaks for that."""
    return runner.speed.evidence(runner.forecast.admitted(level), NEAR if level > 1 else 1)


def _outclassed(rival: Runner, gear: Runner, level: int) -> bool:
    """Whether it was far behind in a crowd half this size, and its curve does not catch up."""
    half = round(level / NEAR)
    return (
        half > NEAR
        and _evidence(rival, half) >= MEASURED
        and rival.forecast.delay(half) > FAR_BEHIND * gear.forecast.delay(half)
        and rival.forecast.delay(level) > gear.forecast.delay(level)
    )


def _near(level: int, other: int) -> bool:
    return level < other * NEAR and other < level * NEAR
