"""Pauses answers that hold others up: on a replica that drains, and in a slot that is wanted.

Where a drain is held up by an answer that cannot be paused, the replica is backfilled meanwhile.
"""

from __future__ import annotations

import math
from itertools import islice
from operator import attrgetter
from typing import TYPE_CHECKING

from gateway.scheduling.eligibility import Need
from gateway.scheduling.lifecycle import STARTABLE, Trigger
from gateway.scheduling.pausing import (
    answer_seconds,
    can_serve,
    must_leave_slot,
    need_after_pause,
    protected_seconds,
    remaining_seconds,
    replica_of,
    reread_seconds,
    running_seconds,
)
from gateway.scheduling.queue import Ticket
from gateway.scheduling.replica import ReplicaState
from gateway.scheduling.routing import RouteOptions, has_slot
from gateway.scheduling.sizing import devices_of
from gateway.scheduling.types import Priority, Reason, Role, State, Why

if TYPE_CHECKING:
    from gateway.scheduling.model import ModelState
    from gateway.scheduling.state import SchedulerState

# A paused answer may wait for two starts, so one that should end this soon is left to.
FINISH_SECONDS = 2.0
# Predictions can be wrong. No start waits longer than this for an answer that can be paused.
MAX_DRAIN_SECONDS = 10.0
# Nor does high priority wait longer than this behind low, so that it starts within 2 s.
MAX_URGENT_SECONDS = 0.5
# A slot that was given out of turn, so that low priority does not starve, is kept for this long.
TIME_SLICE_SECONDS = 1.0
# A pause may not have freed a slot, if the engine's cache is full. That is read once a second.
PREEMPT_AGAIN_SECONDS = 1.0
# A backfilled request that cannot be paused should end in this share of the time that is left.
BACKFILL_SHARE = 0.5
# How far into a subqueue to look for one. More than most engines have slots.
BACKFILL_DEPTH = 64

URGENT = Reason(Why.PRIORITY, "a more urgent request needs the slot")
BACKFILL = Reason(Why.BACKFILL, "its engine has to finish a long answer anyway")


def preempt(state: SchedulerState, now: float) -> None:
    for model in state.in_use.values():
        if not model.running:
            continue
        for replica in model.replicas:
            if replica.state is State.DRAINING and replica.occupancy.running:
                _end_drain(model, replica, _newcomer(state, replica), now)
        if model.queue.flows:
            _free_slots(model, now)


def drain_seconds(model: ModelState, replica: ReplicaState, now: float) -> float:
    """How long it would take to drain, with pauses, to make room for another variant."""
    longest = 0.0
    for ticket in _running_on(model, replica):
        seconds, request = remaining_seconds(model, ticket, now), ticket.request
        if request.pausable and not (request.pin or request.seeded):
            waits = seconds <= FINISH_SECONDS + reread_seconds(ticket, replica, now)
            pause_in = max(protected_seconds(ticket, now), MAX_DRAIN_SECONDS * waits)
            seconds = min(seconds, pause_in)
        longest = max(longest, seconds)
    return longest


def _running_on(model: ModelState, replica: ReplicaState) -> list[Ticket]:
    return [t for t in model.running.values() if replica_of(t) is replica and not t.pausing]


def _has_room(replica: ReplicaState) -> bool:
    return has_slot(replica, unlimited=True) and not replica.occupancy.cache_full


def _newcomer(state: SchedulerState, replica: ReplicaState) -> ReplicaState | None:
    """The replica whose start waits for this one's memory, even if that is not why it drains."""
    if replica.pending_stop and replica.pending_stop.room_for is not None:
        return state.replicas.get(replica.pending_stop.room_for)
    for other in state.replicas.values():
        if other.prepared and other.state in STARTABLE and _starts_after(other, replica):
            return other
    return replica if replica.pending_start else None


def _starts_after(replica: ReplicaState, draining: ReplicaState) -> bool:
    if not (replica.pending_start and replica.settings and draining.pending_stop):
        return False
    is_for_it = draining.pending_stop.room_for == replica.id
    return is_for_it or bool(devices_of(replica.settings) & draining.devices)


def is_held_up(state: SchedulerState, options: RouteOptions, now: float) -> bool:
    """True if nothing can serve these requests until an answer that is left to finish has ended."""
    return not options.gears and any(
        candidate is other or _starts_after(candidate, other)
        for other in state.replicas_in_use()
        if other.state is State.DRAINING and other.occupancy.running
        if now - other.since > MAX_DRAIN_SECONDS
        for candidate in options.candidates
    )


def _end_drain(
    model: ModelState, replica: ReplicaState, newcomer: ReplicaState | None, now: float
) -> None:
    assert replica.pending_stop
    reason = replica.pending_stop.reason
    blockers: dict[Ticket, float] = {}
    waiters: list[Ticket] = []
    for ticket in _running_on(model, replica):
        remaining = remaining_seconds(model, ticket, now)
        options = model.options(need_after_pause(ticket), now) if ticket.pausable else None
        if not isinstance(options, RouteOptions) or not _keeps_its_promises(ticket, options):
            blockers[ticket] = remaining
        elif protected := protected_seconds(ticket, now):
            blockers[ticket] = min(remaining, protected)
        elif options.gears:
            if _pays_to_move(ticket, options, remaining, now):
                model.pause(ticket, reason)
            elif newcomer:
                waiters.append(ticket)
        elif newcomer and _can_wait_for(newcomer, ticket):
            waiters.append(ticket)
        else:
            blockers[ticket] = remaining

    # An encoder's batch is no answer, and a replaced encoder must make no more vectors.
    long = {t: s for t, s in blockers.items() if s > FINISH_SECONDS and t.request.max_tokens != 1}
    if long:
        if reason.why is not Why.FAULT:
            _backfill(model, replica, long, now)
        return
    overdue = now - replica.since >= MAX_DRAIN_SECONDS
    for ticket in waiters:
        cost = FINISH_SECONDS + reread_seconds(ticket, replica, now)
        if overdue or remaining_seconds(model, ticket, now) > cost:
            model.pause(ticket, reason)


def _keeps_its_promises(ticket: Ticket, options: RouteOptions) -> bool:
    """No prompt goes to a fallback by choice, and no seed to other settings."""
    source = replica_of(ticket)
    falls_back = options.candidates[0].spec.role is Role.FALLBACK
    if falls_back and source.spec.role is not Role.FALLBACK:
        return False
    return not (source.retired and ticket.request.seeded)


def _pays_to_move(ticket: Ticket, options: RouteOptions, remaining: float, now: float) -> bool:
    targets = filter(_has_room, options.gears)
    return any(remaining > reread_seconds(ticket, target, now) for target in targets)


def _can_wait_for(newcomer: ReplicaState, ticket: Ticket) -> bool:
    """False if it would have to undo a switch in order to go on."""
    start = newcomer.pending_start
    if start is None or start.trigger is not Trigger.SWITCH:
        return True
    return newcomer.model != ticket.request.model or can_serve(newcomer, need_after_pause(ticket))


def _backfill(
    model: ModelState, replica: ReplicaState, blockers: dict[Ticket, float], now: float
) -> None:
    """Give free slots to requests that will not make the drain any longer.

    A request may prove longer than is typical, or begin a tool call and so cease to be pausable.
    That risk is taken only while an answer from before the drain runs. Otherwise each such request
    could let in the next, and the drain would never end.
    """
    seconds = BACKFILL_SHARE * max(blockers.values())
    original = any(running_seconds(ticket, now) >= now - replica.since for ticket in blockers)
    typical = model.demand.typical.output if original else math.inf
    for need, waiting in model.queue.in_order():
        options = model.options(need, now)
        if not isinstance(options, RouteOptions) or options.gears or not can_serve(replica, need):
            continue
        if all(candidate.name != replica.name for candidate in options.candidates):
            continue
        for ticket in waiting.first(BACKFILL_DEPTH):
            if not _has_room(replica):
                return
            request = ticket.request
            tokens = min(request.max_tokens or math.inf, typical)
            short = tokens < math.inf and answer_seconds(request, tokens, replica) <= seconds
            if short or (original and request.pausable and not request.begins_again):
                model.bind(ticket, replica, BACKFILL, now)
                model.queue.remove(ticket, served=True)


def _free_slots(model: ModelState, now: float) -> None:
    """Pause a less urgent answer for each request that would otherwise wait longer than it cost."""
    least = max(ticket.request.priority for ticket in model.running.values())
    for flow in sorted(model.queue.flows.values(), key=attrgetter("priority")):
        if flow.priority >= least:
            return
        in_vain: set[Need] = set()
        for ticket in islice(flow.tickets.values(), len(model.running)):
            if ticket.need in in_vain or now - ticket.preempted_at < PREEMPT_AGAIN_SECONDS:
                continue
            if _is_behind_a_batch(model, ticket, now):
                model.queue.promote(ticket)
            if (victim := _victim_for(model, ticket, now)) is None:
                in_vain.add(ticket.need)
                continue
            ticket.preempted_at = now
            model.queue.promote(ticket)
            model.pause(victim, URGENT)


def _is_behind_a_batch(model: ModelState, ticket: Ticket, now: float) -> bool:
    """True if the next turn is that of a low-priority request that cannot take a free slot."""
    options, head = model.options(ticket.need, now), model.queue.by_need[ticket.need].head()[2]
    gears = options.gears if isinstance(options, RouteOptions) else ()
    # Only high priority may go past the batch limit.
    overtakes = (ticket.request.priority, head.request.priority) == (Priority.HIGH, Priority.LOW)
    return any(must_leave_slot(model, head, g) or (overtakes and _has_room(g)) for g in gears)


def _victim_for(model: ModelState, ticket: Ticket, now: float) -> Ticket | None:
    options, priority = model.options(ticket.need, now), ticket.request.priority
    if not isinstance(options, RouteOptions) or any(map(_has_room, options.gears)):
        return None
    waited = now - ticket.arrived_at
    holders = [each for each in model.running.values() if replica_of(each) in options.gears]
    lesser = [each for each in holders if each.request.priority > priority and each.pausable]
    # It is enough that the oldest of them gets somewhere.
    if lesser and protected_seconds(lesser[0], now):
        del lesser[0]
    costs = {
        each: reread_seconds(each, replica_of(each), now)
        for each in lesser
        if running_seconds(each, now) >= min(waited, TIME_SLICE_SECONDS)
    }
    if not costs:
        return None
    victim = min(costs, key=lambda each: (-each.request.priority, costs[each]))
    far_apart = (priority, victim.request.priority) == (Priority.HIGH, Priority.LOW)
    if far_apart and waited >= MAX_URGENT_SECONDS:
        return victim
    # Rent or buy: a wait that has outlasted its prediction is taken to last as long again.
    next_free = min(remaining_seconds(model, each, now) for each in holders if not each.pausing)
    return victim if max(next_free, waited) > costs[victim] else None
