"""Loads a better variant by rent or buy: once staying has cost as much as switching would.

What staying costs is found by replaying the traffic on each variant that is not running. Waiting
until the two are equal never costs more than twice what knowing the future would, and a short burst
never gets there. Switches that have paid make the next one come sooner.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from statistics import fmean
from typing import TypeAlias

from engines.fit import Fit, NoFit
from gateway.scheduling.eligibility import candidates
from gateway.scheduling.exploration import batching_stddev
from gateway.scheduling.gearbox import DeviceGroup
from gateway.scheduling.latency_model import MIN_SECONDS, Work, pace_of
from gateway.scheduling.lifecycle import COMING_UP, STARTABLE, Preemption, StartRequest, Trigger
from gateway.scheduling.model import ModelState
from gateway.scheduling.placement import Placement, Plan, fit_beside
from gateway.scheduling.policy import best_limit
from gateway.scheduling.preemption import drain_seconds
from gateway.scheduling.replay import Gear, Outcome, Speeds
from gateway.scheduling.replica import ReplicaState
from gateway.scheduling.state import SchedulerState
from gateway.scheduling.types import Role, State

# Stopping a process and seeing its memory return.
STOP_SECONDS = 1.5

# A smaller gain could be an error of prediction, and would never repay a start.
MIN_GAIN = 0.05
# Going back to an engine that starts slowly is dear. So a rival that starts much sooner must win
# with this much more traffic, and if it batches this many standard deviations worse than predicted.
HEADROOM = 1.4
CAUTION_STDDEVS = 0.5
# Requests come in spells. Unless none has come for half as long as a swap takes, expect this many.
SPELL_REQUESTS = 2
# The first requests are judged by their prompts only this soon, while little of them has been read.
FIRST_SECONDS = 3.0
# Below this share of the load that caused a regret, the crowd has gone and a switch is too late.
GONE_SHARE = 0.5
# The range of `Regret.patience`, from the simulator's mixed day.
MIN_PATIENCE, MAX_PATIENCE = 0.25, 16.0


Rivals: TypeAlias = dict[ReplicaState, Fit]


@dataclass
class Regret:
    """What not running one variant has cost, since it last did no better than the one in use."""

    request_seconds: float = 0.0
    since: float = 0.0
    spent_seconds: float = 0.0
    """The whole latency of the requests since then."""
    load: float = 1.0
    """How many were in flight, on average."""
    growing: bool = False
    patience: float = 1.0
    """The share of a switch's cost to wait for. It falls while switches to this variant pay."""

    def add(self, spent: float, otherwise: float, first_at: float, last_at: float) -> None:
        """Between these times, requests took `spent` seconds that would have taken `otherwise`."""
        if not self.request_seconds:
            self.since, self.spent_seconds = first_at, 0.0
        lost, self.growing = spent - otherwise, otherwise < spent
        lost -= MIN_GAIN * spent if lost < MIN_GAIN * spent else 0.0
        self.request_seconds = max(0.0, self.request_seconds + lost)
        self.spent_seconds += spent
        self.load = self.spent_seconds / max(last_at - self.since, MIN_SECONDS)

    @property
    def gain(self) -> float:
        """The share of their time that it would have saved."""
        return self.request_seconds / self.spent_seconds if self.request_seconds else 0.0

    def clear(self) -> None:
        self.request_seconds = 0.0


@dataclass
class SwitchOutcome:
    """The last switch, kept until the next shows whether it was worth making.

    It is judged in answers gained and lost, which compare fairly between low and high loads.
    """

    regret: Regret
    replaced: str
    answers_lost: float
    answers_gained: float = 0.0

    def add(self, spent: float, otherwise: float, answers: int) -> None:
        """The variant that it replaced would have taken `otherwise` seconds for these answers."""
        self.answers_gained += answers * max(0.0, 1 - spent / otherwise)

    def judge(self, following: "SwitchOutcome", name: str) -> None:
        """If `name` is what it replaced, then having to switch back is part of its cost."""
        lost = self.answers_lost + (following.answers_lost if name == self.replaced else 0.0)
        patience = self.regret.patience * (0.5 if self.answers_gained > lost else 4.0)
        self.regret.patience = min(MAX_PATIENCE, max(MIN_PATIENCE, patience))


class Switcher:
    def __init__(self, state: SchedulerState, model: ModelState) -> None:
        self._state, self._model = state, model
        self._regrets: defaultdict[str, Regret] = defaultdict(Regret)
        self._last_switch: SwitchOutcome | None = None
        self._weighed_until = -math.inf

    def evaluate(self, now: float) -> None:
        """Weigh the requests answered since last time, and ask for the best rival if it is due."""
        model = self._model
        if any(r.pending_start or r.state in COMING_UP for r in model.replicas):
            self._weighed_until = now
            return
        if not (gears := model.gearbox.automatic()):
            for regret in self._regrets.values():
                regret.clear()
            return
        # Each device has its share of the load, and it is the best of them that must be beaten.
        load = -(-model.demand.in_flight // len(gears)) or 1
        current = min(gears, key=lambda gear: gear.forecast.delay(load))
        group = model.gearbox.group_of[current]
        if group.traffic.ended_at > self._weighed_until:
            self._weigh(group, self._rivals(gears))
        if any(regret.request_seconds for regret in self._regrets.values()):
            self._switch_if_due(current, self._rivals(gears), load, now)
        elif (
            model.running
            and not model.demand.is_measured
            and now - current.occupancy.entered_at < FIRST_SECONDS
        ):
            self._switch_before_caching(current, self._rivals(gears), now)

    def _weigh(self, group: DeviceGroup, rivals: Rivals) -> None:
        traffic, typical = group.traffic, self._model.demand.typical
        new, self._weighed_until = traffic.since(self._weighed_until), traffic.ended_at
        first_at = min(record.arrived_at for record in new.values())

        def seconds(outcome: Outcome) -> float:
            return sum(outcome.latencies[index] for index in new) or MIN_SECONDS

        @cache
        def spent(headroom: float) -> float:
            gears = (Gear(Speeds(r.forecast), r.occupancy.limit) for r in group.replicas)
            return min(seconds(gear.alone(traffic.denser(headroom))) for gear in gears)

        for rival, fit in rivals.items():
            hard_to_undo = _starts_much_sooner(rival, group.replicas[0])
            headroom, stddevs = (HEADROOM, CAUTION_STDDEVS) if hard_to_undo else (1.0, 0.0)
            speeds = Speeds(rival.forecast_with(fit, typical), partial(_caution, rival, stddevs))
            ratio = seconds(best_limit(traffic.denser(headroom), speeds)[1]) / spent(headroom)
            actual, otherwise = spent(1.0), spent(1.0) * ratio
            self._regrets[rival.name].add(actual, otherwise, first_at, traffic.ended_at)
            if self._last_switch and self._last_switch.replaced == rival.name:
                self._last_switch.add(actual, otherwise, len(new))

    def _switch_if_due(self, current: ReplicaState, rivals: Rivals, load: int, now: float) -> None:
        """Only the best that can be had: a lesser rival must not get in by starting sooner."""
        for rival in sorted(rivals, key=lambda r: -self._regrets[r.name].request_seconds):
            if (regret := self._regrets[rival.name]).gain < MIN_GAIN:
                return
            gone = load + 1 < GONE_SHARE * regret.load and not _starts_much_sooner(rival, current)
            if gone or not regret.growing:
                return
            text = f"{1 / (1 - regret.gain):.1f} times as fast as {current.name} for this traffic"
            start = _start_request(max(load, round(regret.load)), text, now)
            if plan := self._plan(rival, rivals[rival], start, regret.gain, now):
                cost = self._cost(rival, current, plan, now)
                if regret.request_seconds >= cost * regret.patience:
                    self._switch(rival, current.name, start, cost)
                return

    def _switch_before_caching(self, current: ReplicaState, rivals: Rivals, now: float) -> None:
        """Judge by the first requests themselves, if their prompts take longer than a swap.

        By the time that they had been answered, a switch would mean reading them all again.
        """
        requests = [ticket.request for ticket in self._model.running.values()]
        if any(request.pin or request.side_task for request in requests):
            return
        work = Work(fmean(r.prompt_tokens for r in requests), self._model.demand.typical.output)
        load, here = len(requests), current.forecast.seconds(work, len(requests))
        there = {r: r.forecast_with(fit, work) for r, fit in rivals.items() if r.prepared}
        if not there:
            return
        rival = min(there, key=lambda r: there[r].delay(load))
        gain, reading = 1 - there[rival].delay(load) / here, there[rival].first_token_seconds(work)
        if gain >= MIN_GAIN and load * reading >= STOP_SECONDS + rival.startup_seconds:
            start = _start_request(load, f"faster than {current.name} for such long prompts", now)
            if self._plan(rival, rivals[rival], start, gain, now):
                rival.request_start(start)

    def _switch(self, rival: ReplicaState, replaced: str, start: StartRequest, cost: float) -> None:
        rival.request_start(start)
        if not rival.prepared:
            return
        waited = self._regrets[rival.name].request_seconds
        answers_lost = (cost + waited) / rival.forecast.delay(start.load)
        outcome = SwitchOutcome(self._regrets[rival.name], replaced, answers_lost)
        if self._last_switch:
            self._last_switch.judge(outcome, rival.name)
        self._last_switch = outcome
        for regret in self._regrets.values():
            regret.clear()

    def _rivals(self, gears: list[ReplicaState]) -> Rivals:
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
        return dict(rivals.values())

    def _plan(
        self, rival: ReplicaState, hoped: Fit, start: StartRequest, gain: float, now: float
    ) -> Plan | None:
        """`None` if it cannot be had, or only with settings that would lose its `gain`."""
        plan = Placement(self._state, rival, start).plan(now)
        if isinstance(plan, NoFit) or self._strands_a_need(rival, plan, now):
            return None
        typical = self._model.demand.typical
        real, best = (rival.forecast_with(f, typical).delay(start.load) for f in (plan.fit, hoped))
        return plan if 1 - (1 - gain) * real / best >= MIN_GAIN else None

    def _cost(self, rival: ReplicaState, current: ReplicaState, plan: Plan, now: float) -> float:
        """In request-seconds."""
        model, demand = self._model, self._model.demand
        traffic, cost = model.gearbox.group_of[current].traffic, rival.startup_seconds
        if current is rival or current in plan.victims:
            # Everyone waits for a swap, and so do those who come during it.
            outage = drain_seconds(model, current, now) / 2 + STOP_SECONDS + rival.startup_seconds
            lull = not demand.in_flight and now - demand.quiet_since >= outage / 2
            waiting = 0.0 if lull else demand.in_flight + SPELL_REQUESTS
            if not _starts_much_sooner(rival, current):
                # Or the quiet after one burst would make a long swap look cheap.
                waiting = max(waiting, self._regrets[rival.name].load)
            cost = outage * (waiting + traffic.arrival_rate(now) * outage / 2)
        if not (current is rival and rival.spec.saves_prompts):
            cost += traffic.cache_seconds(Speeds(rival.forecast), now)
        for victim in plan.victims:
            if victim.model != model.name:  # It will be wanted back, by one request at least.
                cost += victim.restart_seconds
                if not victim.spec.saves_prompts:
                    cost += self._state.models[victim.model].cache_seconds(victim, now)
        return cost * (1 + rival.backoff.failures if rival.backoff.suspect else 1)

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


def first_to_preload(replicas: Sequence[ReplicaState], room: Mapping[str, int]) -> ReplicaState:
    """Of one model's variants, which are in order of their speed for one user.

    If they do not fit together, it is the one that has served most. With no such record it is the
    best for a crowd: leaving that for a lone user is a short swap at a quiet time, and getting it
    for a crowd would be a long one at the worst time.
    """
    lone = replicas[0]
    rivals = [r for r in replicas if r.spec.role is Role.AUTO and not r.latency_model.unknown]
    rivals = [replica for replica in rivals if isinstance(replica.ideal, Fit)]
    if lone not in rivals:
        return lone
    crowd = max(replica.forecast.slots for replica in rivals)
    rival = min(rivals, key=lambda r: (-r.latency_model.samples, r.forecast.delay(crowd)))
    if not rival.latency_model.samples and rival.startup_seconds <= lone.startup_seconds:
        return lone
    if rival is lone or isinstance(fit := fit_beside(lone.spec.fit, room, [rival.spec.fit]), NoFit):
        return lone
    beside = rival.spec.fit(
        {name: free - fit.footprint.get(name, 0) for name, free in room.items()}
    )
    return lone if isinstance(beside, Fit) and not beside.spilled_bytes else rival


def _starts_much_sooner(rival: ReplicaState, current: ReplicaState) -> bool:
    return 2 * rival.startup_seconds < current.restart_seconds


def _start_request(load: int, text: str, now: float) -> StartRequest:
    return StartRequest(Trigger.SWITCH, Preemption.SAME_MODEL, now, load, text=text)


def _caution(replica: ReplicaState, stddevs: float, running: int) -> float:
    """What multiplies its predicted times. A batch is never slower than taking turns would be."""
    in_turn = running * replica.forecast.latency(1) / replica.forecast.latency(running)
    return min(math.exp(stddevs * batching_stddev(replica, running)), in_turn)


def _improves(fit: Fit | NoFit, replica: ReplicaState) -> bool:
    if isinstance(fit, NoFit) or replica.fit is None:
        return False
    return pace_of(fit) > pace_of(replica.fit) or fit.slots > replica.fit.slots
