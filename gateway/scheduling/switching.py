"""Loads a better variant by rent or buy: once staying has cost as much as switching would.

Waiting until the two are equal never costs more than twice what knowing the future would, and a
short burst never gets there. Switches that have paid make the next one come sooner.
"""

from collections import defaultdict
from dataclasses import dataclass

from engines.fit import Fit, NoFit
from gateway.scheduling.eligibility import candidates
from gateway.scheduling.latency_model import pace_of
from gateway.scheduling.lifecycle import COMING_UP, STARTABLE, Preemption, StartRequest, Trigger
from gateway.scheduling.model import ModelState
from gateway.scheduling.placement import Placement, Plan
from gateway.scheduling.replica import ReplicaState
from gateway.scheduling.state import SchedulerState
from gateway.scheduling.types import Role, State

# Stopping a process and seeing its memory return.
STOP_SECONDS = 1.5

# A smaller gain could be an error of prediction, and would never repay a start.
MIN_GAIN = 0.05
# While a model is idle its regrets halve this often, so bursts hours apart do not add up.
HALF_LIFE_SECONDS = 60.0
# The range of `Regret.patience`, from the simulator's mixed day.
MIN_PATIENCE, MAX_PATIENCE = 0.25, 8.0
# However well switches have paid, each user must lose this long before the next one: more than a
# burst of a few seconds and its tail.
BURST_SECONDS = 10.0


@dataclass
class Regret:
    """What not running one variant has cost, in request-seconds."""

    request_seconds: float = 0.0
    peak_load: int = 1
    patience: float = 1.0
    """The share of a switch's cost to wait for. It falls while switches to this variant pay."""

    def add(self, gain: float, load: int, seconds: float, idle_seconds: float) -> None:
        """`gain` is the share of the time that it would have saved; negative if it is slower."""
        lost = load * seconds * (gain if gain >= MIN_GAIN else gain - MIN_GAIN)
        faded = self.request_seconds * 0.5 ** (idle_seconds / HALF_LIFE_SECONDS)
        self.request_seconds = max(0.0, faded + lost)
        self.peak_load = max(self.peak_load, load) if self.request_seconds else 1

    def outweighs(self, cost: float) -> bool:
        least = min(cost, self.peak_load * BURST_SECONDS)
        return self.request_seconds >= max(least, cost * self.patience)

    def clear(self) -> None:
        self.request_seconds, self.peak_load = 0.0, 1


@dataclass
class SwitchOutcome:
    """The last switch, kept until the next shows whether it was worth making.

    It is judged in answers gained and lost, which compare fairly between low and high loads.
    """

    regret: Regret
    replaced: str
    answers_lost: float
    answers_gained: float = 0.0

    def add(self, gain: float, answers: float) -> None:
        """`gain` is what the variant that it replaced would have saved on these answers."""
        self.answers_gained += answers * max(0.0, -gain / (1 - gain))

    def judge(self, following: "SwitchOutcome", name: str) -> None:
        """If `name` is what it replaced, then having to switch back is part of its cost."""
        lost = self.answers_lost + (following.answers_lost if name == self.replaced else 0.0)
        patience = self.regret.patience * (0.5 if self.answers_gained > lost else 2.0)
        self.regret.patience = min(MAX_PATIENCE, max(MIN_PATIENCE, patience))


class Switcher:
    def __init__(self, state: SchedulerState, model: ModelState) -> None:
        self._state, self._model = state, model
        self._regrets: defaultdict[str, Regret] = defaultdict(Regret)
        self._last_switch: SwitchOutcome | None = None
        self._evaluated_at = 0.0

    def evaluate(self, seconds: float, now: float) -> None:
        """Add up the last `seconds`, and request a start of the best rival if it is due."""
        model = self._model
        starting = (r.pending_start or r.state in COMING_UP for r in model.replicas)
        if not model.demand.routable or any(starting) or not (gears := model.gearbox.automatic()):
            return
        idle_seconds, self._evaluated_at = max(0.0, now - self._evaluated_at - seconds), now

        # Each device has its share of the load, and it is the best of them that must be beaten.
        load = -(-model.demand.in_flight // len(gears))
        current = min(gears, key=lambda gear: gear.forecast.delay(load))
        gains = {rival: self._gain(rival, fit, current, load) for rival, fit in self._rivals(gears)}
        for rival, gain in gains.items():
            self._regrets[rival.name].add(gain, load, seconds, idle_seconds)
            if self._last_switch and self._last_switch.replaced == rival.name:
                self._last_switch.add(gain, load * seconds / current.forecast.delay(load))

        # Only the best that can be had: a lesser rival must not get in because it starts sooner.
        for rival in sorted(gains, key=gains.__getitem__, reverse=True):
            gain, regret = gains[rival], self._regrets[rival.name]
            if gain < MIN_GAIN or not regret.outweighs(rival.startup_seconds):
                return
            text = f"{1 / (1 - gain):.1f} times as fast as {current.name} for {load} at once"
            start = StartRequest(Trigger.SWITCH, Preemption.SAME_MODEL, now, load, text=text)
            if (cost := self._cost(rival, current, start, now)) is not None:
                if regret.outweighs(cost):
                    self._switch(rival, current.name, start, cost)
                return

    def _switch(self, rival: ReplicaState, replaced: str, start: StartRequest, cost: float) -> None:
        rival.request_start(start)
        if not rival.prepared:
            return
        answers_lost = cost / rival.forecast.delay(start.load)
        outcome = SwitchOutcome(self._regrets[rival.name], replaced, answers_lost)
        if self._last_switch:
            self._last_switch.judge(outcome, rival.name)
        self._last_switch = outcome
        for regret in self._regrets.values():
            regret.clear()

    def _rivals(self, gears: list[ReplicaState]) -> list[tuple[ReplicaState, Fit]]:
        """Variants that are not running, and running ones that could now have better settings."""
        rivals: dict[str, tuple[ReplicaState, Fit]] = {}
        running = {gear.name for gear in gears}
        for replica in self._model.replicas:
            if replica.spec.role is not Role.AUTO or replica.retired or replica.name in rivals:
                continue
            startable = replica.state in STARTABLE
            if startable:
                worth_a_look = replica.name not in running and not replica.latency_model.unknown
            else:
                worth_a_look = replica.state is State.READY and _improves(replica.ideal, replica)
            fit = self._state.ledger.best_fit(replica) if worth_a_look else None
            if isinstance(fit, Fit) and (startable or _improves(fit, replica)):
                rivals[replica.name] = replica, fit
        return list(rivals.values())

    def _gain(self, rival: ReplicaState, fit: Fit, current: ReplicaState, load: int) -> float:
        forecast = rival.forecast_with(fit, self._model.demand.typical)
        return 1 - forecast.delay(load) / current.forecast.delay(load)

    def _cost(
        self, rival: ReplicaState, current: ReplicaState, start: StartRequest, now: float
    ) -> float | None:
        """In request-seconds; `None` if it cannot be had, or not with settings that would gain."""
        plan = Placement(self._state, rival, start).plan(now)
        if isinstance(plan, NoFit) or self._gain(rival, plan.fit, current, start.load) < MIN_GAIN:
            return None
        if self._strands_a_need(rival, plan, now):
            return None
        outage = rival.startup_seconds
        if current is rival or current in plan.victims:
            # Everyone waits for a swap. A draining engine still works, so half of that is lost.
            # The peak stands for the load, or the tail of a burst would make a swap look cheap.
            draining = current.forecast.latency(current.forecast.admitted(start.load)) / 2
            outage = self._regrets[rival.name].peak_load * (draining + STOP_SECONDS + outage)
        # Whatever leaves may be wanted back, by one request at least.
        returns = sum(
            (victim.wake_time if victim in plan.sleepers else victim.start_time).seconds
            for victim in plan.victims
        )
        return (outage + returns) * (1 + rival.backoff.failures if rival.backoff.suspect else 1)

    def _strands_a_need(self, rival: ReplicaState, plan: Plan, now: float) -> bool:
        """True if recent requests needed something that only the plan's victims can do."""
        model, best_fit = self._model, self._state.ledger.best_fit
        for need in model.needed_at:
            able = candidates(model.name, model.replicas, need, best_fit, now)
            if isinstance(able, list) and rival not in able:
                ready = [replica for replica in able if replica.state is State.READY]
                if ready and all(replica in plan.victims for replica in ready):
                    return True
        return False


def _improves(fit: Fit | NoFit, replica: ReplicaState) -> bool:
    if isinstance(fit, NoFit) or replica.fit is None:
        return False
    return pace_of(fit) > pace_of(replica.fit) or fit.slots > replica.fit.slots
