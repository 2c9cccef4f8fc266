"""Plans where a replica starts, and which others are evicted for it. Nothing here changes state."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from engines.fit import Fit, NoFit
from gateway.scheduling.latency_model import Work, pace_of
from gateway.scheduling.ledger import plus_held
from gateway.scheduling.lifecycle import COMING_UP, DOWN, Preemption, StartRequest
from gateway.scheduling.pausing import replica_of
from gateway.scheduling.replica import ReplicaState
from gateway.scheduling.sizing import devices_of
from gateway.scheduling.state import SchedulerState
from gateway.scheduling.types import Fitter, Priority, Role, State

# A layer or so in RAM is not worth an eviction.
SAME_PACE = 0.95

# A turn of 2.7 starts keeps loading to 27% of the time. With 60 s starts a request then waits at
# most 282 s, inside the default `max_wait`.
TURN_IN_STARTS = 2.7
MIN_TURN_SECONDS = 4.0
# Where nobody can time out, a swap and its reading again take at most a fifth of the time.
PATIENT_TURN_IN_SWAPS = 4.0
# A turn is cut short to leave this share of `max_wait` for draining and for a slow start.
SPARE_WAIT_SHARE = 0.05
# An engine is idle once it has been unused for this many of its clients' pauses. The minimum covers
# a client that sends its next request as soon as it has read the last.
IDLE_IN_PAUSES = 3.0
MIN_IDLE_SECONDS = 0.25
# The cost of evicting a replica halves once it has been unused for this long: about the time that
# a person takes to read an answer and write back.
UNUSED_SECONDS = 300.0
# It also halves for each so many swaps beside it since its last use. One turn of retrieval makes
# two or three, and is no sign that the chat model will not be wanted next.
UNUSED_SWAPS = 4
# An encoder has no cache to warm and no answer to hold up, so its return counts for less.
ENCODER_SHARE = 0.25


@dataclass(frozen=True)
class Plan:
    fit: Fit
    victims: Sequence[ReplicaState]
    sleepers: Sequence[ReplicaState]
    """The victims that need only sleep."""
    due: bool
    """False while a victim must still be left to finish its turn or its start."""


def fit_beside(fit: Fitter, room: Mapping[str, int], siblings: Sequence[Fitter]) -> Fit | NoFit:
    """Fit a variant, leaving room for its model's others where that costs it no compromise."""
    best = fit(room)
    if isinstance(best, NoFit):
        return best
    for sibling in siblings:
        # A sibling takes what it is offered, so if that leaves too little, offer it less.
        for share in (1, 1 / 2, 1 / 3):
            theirs = sibling({name: int(free * share) for name, free in room.items()})
            if isinstance(theirs, NoFit) or theirs.spilled_bytes:
                break
            rest = {
                name: max(0, free - theirs.footprint.get(name, 0)) for name, free in room.items()
            }
            ours = fit(rest)
            if isinstance(ours, Fit) and _no_worse(ours, best):
                best, room = ours, rest
                break
    return best


def _no_worse(fit: Fit, than: Fit) -> bool:
    return (
        fit.slots >= than.slots
        and (fit.context or 0) >= (than.context or 0)
        and pace_of(fit) >= pace_of(than)
        and fit.is_as_roomy_as(than)
        and len(fit.compromises) <= len(than.compromises)
    )


class Placement:
    """Finds the settings and the evictions for one start."""

    def __init__(self, state: SchedulerState, replica: ReplicaState, start: StartRequest) -> None:
        self._state, self._replica, self._start = state, replica, start
        siblings = state.models[replica.model].replicas
        self._siblings = [r for r in siblings if r is not replica and not r.retired]
        copies = (r.devices for r in self._siblings if r.name == replica.name)
        self._excluded = start.away_from.union(*copies)
        self._replaced = [
            r.fit
            for r in siblings
            if r.retired and r.fit and (r.name, r.spec.index) == (replica.name, replica.spec.index)
        ]

    def plan(self, now: float) -> Plan | NoFit:
        """The fewest evictions that give settings as useful as evicting all would."""
        state, evictable = self._state, _evictable(self._state, self._replica, self._start, now)
        leaving = (r for r in state.replicas.values() if r is self._replica or r.leaving)
        room = plus_held(state.ledger.room(with_returning=True), leaving)
        best = self._fit(plus_held(room, evictable))
        if isinstance(best, NoFit):
            return best

        def cost(victim: ReplicaState) -> tuple[bool, float]:
            # One that is larger than the newcomer displaces that much more when it returns.
            bulk = max(1.0, sum(victim.held.values()) / max(1, sum(best.footprint.values())))
            # All of the wait counts, so one that keeps putting off its eviction is passed over.
            wait = evictable[victim] - self._start.since if evictable[victim] > now else 0.0
            return victim.spec.resident, eviction_cost(state, victim, now) * bulk + wait

        victims: list[ReplicaState] = []
        remaining = iter(sorted(evictable, key=cost))
        while not self._suffices(self._fit(plus_held(room, victims)), best):
            victims.append(next(remaining))
        for victim in victims[-2::-1]:
            others = [other for other in victims if other is not victim]
            if self._suffices(self._fit(plus_held(room, others)), best):
                victims = others

        room = plus_held(room, victims)
        fit = self._fit(room)
        assert isinstance(fit, Fit)
        sleepers = []
        for victim in victims:
            if (asleep := _while_asleep(victim, room)) and self._suffices(self._fit(asleep), best):
                sleepers.append(victim)
                room = asleep
        return Plan(fit, victims, sleepers, due=all(evictable[v] <= now for v in victims))

    def fit_now(self, planned: Fit) -> Fit | None:
        """Settings within the memory that is free this instant, if they are as good as planned."""
        room = plus_held(self._state.ledger.room(), [self._replica])
        if self._replica.state is State.ASLEEP:
            fit = self._fit(room)
        else:
            others = {
                r.name: r.spec.fit
                for r in self._siblings
                if r.name != self._replica.name
                and r.spec.role is Role.AUTO
                and r.state in DOWN - {State.UNAVAILABLE}
            }
            fit = fit_beside(self._fit, room, list(others.values()))
        return fit if isinstance(fit, Fit) and self._suffices(fit, planned) else None

    def _fit(self, room: Mapping[str, int]) -> Fit | NoFit:
        replica = self._replica
        if replica.state is State.ASLEEP and replica.fit:
            fits = all(held <= room.get(name, 0) for name, held in replica.held_awake.items())
            fit = replica.fit if fits else NoFit("There is no room to wake it.")
        else:
            allowed = {name: free for name, free in room.items() if name not in self._excluded}
            fit = replica.sizer.fit_within(allowed)
        if isinstance(fit, NoFit):
            return fit
        if devices_of(fit) & self._excluded:
            return NoFit("Each device that it can use has a copy already.")
        if replica.sizer.context_with(fit) < self._start.min_context:
            return NoFit(f"There is no room for a context of {self._start.min_context} tokens.")
        return fit

    def _suffices(self, fit: Fit | NoFit, best: Fit) -> bool:
        """To avoid an eviction, give up slots and context that nobody waits for, but not speed.

        A successor's settings outlast the handover, so it takes no less than its forerunner had.
        """
        return (
            isinstance(fit, Fit)
            and pace_of(fit) >= pace_of(best) * SAME_PACE
            and fit.is_as_roomy_as(best)
            and fit.slots >= min(best.slots, self._start.load)
            and (fit.context or 0) >= min(best.context or 0, self._start.wanted_context)
            and all(_no_worse(fit, old) or _no_worse(fit, best) for old in self._replaced)
        )


def _while_asleep(replica: ReplicaState, room: Mapping[str, int]) -> dict[str, int] | None:
    """What is left of the room if it sleeps instead of stopping; `None` if it cannot."""
    if not (replica.gpus and replica.can_sleep and replica.state is State.READY) or replica.retired:
        return None
    asleep = replica.held_asleep
    left = {name: free - asleep.get(name, 0) for name, free in room.items()}
    return None if any(left.get(name, 0) < 0 for name in asleep) else left


def _evictable(
    state: SchedulerState, replica: ReplicaState, start: StartRequest, now: float
) -> dict[ReplicaState, float]:
    """The replicas that the start may evict, and the soonest that each could go."""
    preemption = start.preemption
    found: dict[ReplicaState, float] = {}
    for other in state.replicas.values() if preemption > Preemption.NONE else ():
        if other is replica or not other.held or other.leaving:
            continue
        idle_at, started = _idle_at(state, other, now), other.state not in COMING_UP
        replaceable = preemption is Preemption.SAME_MODEL and started
        if other.hung:
            found[other] = now
        elif preemption is Preemption.ANY:
            found[other] = now if started else idle_at
        elif preemption is Preemption.AFTER_TURN:
            found[other] = min(idle_at, _turn_ends_at(state, other, replica, start))
        elif other.spec.resident and not other.retired:
            continue
        elif replaceable if other.model == replica.model else idle_at <= now:
            found[other] = now
    return found


def eviction_cost(state: SchedulerState, replica: ReplicaState, now: float) -> float:
    """The seconds to bring it and its prompt caches back, weighted by how soon it may be wanted."""
    if replica.retired or replica.hung:
        return -math.inf
    running = replica.occupancy.running
    in_use = running or replica.state in COMING_UP
    unused_seconds = 0.0 if in_use else now - replica.occupancy.used_at
    use = (1 + running) / (1 + unused_seconds / UNUSED_SECONDS)
    use *= math.exp2(-replica.swaps_unused / UNUSED_SWAPS)
    if replica.spec.encoder:
        return replica.restart_seconds * ENCODER_SHARE * use
    if replica.spec.saves_prompts:
        return replica.restart_seconds * use
    return (replica.restart_seconds + state.models[replica.model].cache_seconds(replica, now)) * use


def _idle_at(state: SchedulerState, replica: ReplicaState, now: float) -> float:
    """When it will count as idle, if its work ends at once and no more comes."""
    if replica.state is State.ASLEEP:
        return now
    # Waiting longer for its next request than it takes to restart could not pay.
    pause_seconds = state.models[replica.model].demand.pause_seconds
    patience = min(IDLE_IN_PAUSES * pause_seconds, replica.start_time.seconds)
    if replica.state in COMING_UP:
        used_at = max(now, replica.since + replica.start_time.seconds)
    else:
        used_at = now if replica.occupancy.running else replica.occupancy.used_at
    return used_at + max(patience, MIN_IDLE_SECONDS)


def _turn_ends_at(
    state: SchedulerState, victim: ReplicaState, newcomer: ReplicaState, start: StartRequest
) -> float:
    if victim.state is not State.READY:
        return math.inf
    back, max_wait = victim.restart_seconds, state.limits.max_wait_seconds
    # A start time that is only a prior is no reason to keep anyone waiting.
    there = back if newcomer.start_time.measured_seconds is None else newcomer.startup_seconds
    tickets = state.models[victim.model].running.values()
    running = [ticket.request for ticket in tickets if replica_of(ticket) is victim]
    if start.patient:
        reading = sum(
            victim.forecast.first_token_seconds(Work(r.prompt_tokens, 0)) for r in running
        )
        over_at = victim.ready_at + min(max_wait, PATIENT_TURN_IN_SWAPS * (back + there + reading))
    elif running and all(request.priority is Priority.LOW for request in running):
        over_at = -math.inf  # A batch gets no turn against another model's user.
    else:
        deadline = start.since + max_wait * (1 - SPARE_WAIT_SHARE) - newcomer.startup_seconds
        over_at = min(victim.ready_at + TURN_IN_STARTS * (back + there) / 2, deadline)
    return max(over_at, victim.ready_at + MIN_TURN_SECONDS)
