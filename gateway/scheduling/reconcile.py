"""Decides which replicas should start or stop, and carries that out as the devices allow."""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice

from engines.fit import Fit, NoFit
from gateway.scheduling.latency_model import pace_of
from gateway.scheduling.lifecycle import (
    ABORTABLE,
    CHANGING,
    COMING_UP,
    DOWN,
    STARTABLE,
    UP,
    Preemption,
    StartRequest,
    StopRequest,
    Trigger,
)
from gateway.scheduling.model import ModelState
from gateway.scheduling.placement import SAME_PACE, Placement, Plan, eviction_cost
from gateway.scheduling.queue import Ticket
from gateway.scheduling.replica import ReplicaState
from gateway.scheduling.routing import RouteOptions
from gateway.scheduling.sizing import devices_of
from gateway.scheduling.state import SchedulerState
from gateway.scheduling.switching import first_to_preload
from gateway.scheduling.types import Reason, Role, State, Why

# With nothing loaded, a start is weighed against this many rounds of requests: a short session.
EXPECTED_ROUNDS = 50
# Three readings in a row, so that a passing allocation restarts nothing.
PRESSURE_SECONDS = 2.0
# A failing replica that was not preloaded is retried only while its model has had recent traffic.
RETRY_WHILE_USED_SECONDS = 300.0
# A prompt's length is an estimate, and its conversation will grow. Most answers are shorter than
# the second figure.
PROMPT_MARGIN = 1.25
LIKELY_ANSWER_TOKENS = 1024
# A start is sized for this many of the requests that wait: a batch may have thousands.
SIZED_FOR_REQUESTS = 64


def reconcile(state: SchedulerState, now: float) -> None:
    _drain_replaced(state, now)
    for model in state.in_use.values():
        _request_starts(state, model, now)
    _cancel_needless_evictions(state, now)
    _stop_drained(state, now)

    # Oldest first, and a start that is under way keeps its devices, so that none is starved.
    pending = [(r, r.pending_start) for r in state.replicas.values() if r.pending_start]
    claimed: set[str] = set()
    for replica, start in sorted(pending, key=lambda item: _waiting_since(state, *item)):
        claimed |= _advance(state, replica, start, claimed, now)
    for model in state.in_use.values():
        _start_kept_warm(state, model, claimed, now)
    _stop_drained(state, now)


def _waiting_since(state: SchedulerState, replica: ReplicaState, start: StartRequest) -> float:
    """A model that has just been evicted goes last, or it would take back the room that it made."""
    down = (r for r in state.models[replica.model].replicas if r.state is not State.READY)
    return max([start.since, *(other.occupancy.used_at for other in down)])


def _request_starts(state: SchedulerState, model: ModelState, now: float) -> None:
    """Request a start for each need that has requests waiting and no replica to serve them."""
    awaited: set[ReplicaState] = set()
    for need, waiting in model.queue.by_need.items():
        options = model.options(need, now)
        if not isinstance(options, RouteOptions) or options.gears:
            continue
        usable = [r for r in options.candidates if r.state is not State.FAILED and not r.retired]
        coming = [r for r in usable if r.state in COMING_UP and r.context >= need.min_context]
        if any(not (r.overdue or r.aborted) for r in coming):
            continue
        usable = [r for r in usable if r not in coming and not r.inactive]
        expiring = waiting.next_to_expire()
        start = StartRequest(
            Trigger.DEMAND,
            Preemption.AFTER_TURN,
            since=(expiring or waiting.oldest()).arrived_at,
            load=max(model.demand.load, len(waiting.tickets)),
            min_context=need.min_context,
            wanted_context=_wanted_context(waiting.tickets.values()),
            patient=expiring is None,
        )
        if replica := next((r for r in usable if r in awaited or _under_way(state, r)), None):
            awaited.add(replica)
            if earlier := replica.pending_start:
                replica.request_start(earlier.joined_by(start))
        elif replica := _best_to_start(state, usable, start, now):
            awaited.add(replica)
            replica.request_start(start)
    for replica in model.replicas:
        pending = replica.pending_start
        if pending and pending.trigger is Trigger.DEMAND and replica not in awaited:
            replica.cancel_start()


def _wanted_context(tickets: Iterable[Ticket]) -> int:
    return max(
        int(max(request.prompt_tokens, request.min_context) * PROMPT_MARGIN)
        + min(request.max_tokens or LIKELY_ANSWER_TOKENS, LIKELY_ANSWER_TOKENS)
        for request in (ticket.request for ticket in islice(tickets, SIZED_FOR_REQUESTS))
    )


def _under_way(state: SchedulerState, replica: ReplicaState) -> bool:
    """True if its start should stand: choosing another would waste a download or an eviction."""
    stops = (other.pending_stop for other in state.replicas.values())
    return replica.pending_start is not None and (
        replica.pending_start.trigger is not Trigger.DEMAND
        or replica.state is State.PREPARING
        or any(stop and stop.room_for == replica.id for stop in stops)
    )


def _best_to_start(
    state: SchedulerState, replicas: list[ReplicaState], start: StartRequest, now: float
) -> ReplicaState | None:
    """Prefers one that can start now to one that must wait for a busy replica's turn to end."""
    ranked: dict[str, tuple[tuple[bool, bool, float], ReplicaState]] = {}
    for replica in sorted(replicas, key=lambda r: r.startup_seconds):
        if replica.name in ranked:
            continue
        if isinstance(plan := Placement(state, replica, start).plan(now), Plan):
            delay = replica.forecast_with(plan.fit, replica.forecast.typical).delay(start.load)
            seconds = replica.startup_seconds + EXPECTED_ROUNDS * delay
            # If its speed is unknown, the order of the configuration decides.
            unknown = replica.latency_model.unknown
            key = not plan.due, unknown, replica.id if unknown else seconds
            ranked[replica.name] = key, replica
        elif replica.state is State.ASLEEP:
            ranked[replica.name] = (True, True, math.inf), replica
    return min(ranked.values(), key=lambda entry: entry[0])[1] if ranked else None


def _advance(
    state: SchedulerState, replica: ReplicaState, start: StartRequest, claimed: set[str], now: float
) -> set[str]:
    """Take the next step of a start. Returns the devices that later starts must leave alone."""
    placement = Placement(state, replica, start)
    if isinstance(plan := placement.plan(now), NoFit):
        if replica.state is State.ASLEEP and start.preemption >= Preemption.AFTER_TURN:
            reason = Reason(Why.MEMORY, "there is no room to wake it, so it restarts smaller")
            replica.request_stop(StopRequest(reason), now)
        else:
            replica.cancel_start()
        return set()
    if not replica.prepared:
        if replica.state is State.STOPPED:
            state.effects.append(replica.prepare(now))
        return set()

    devices = set(devices_of(plan.fit))
    if not plan.due or devices & claimed:
        return set()
    if replica.state is State.READY:
        replica.request_stop(StopRequest(start.reason, room_for=replica.id), now)
    for victim in plan.victims:
        replaced = victim.model == replica.model and start.trigger is not Trigger.DEMAND
        why = start.reason.why if replaced else Why.EVICTED
        reason = Reason(why, f"making room for {replica.label}")
        victim.request_stop(StopRequest(reason, victim in plan.sleepers, replica.id), now)
    if replica.state in STARTABLE and not (plan.victims or replica.pending_stop):
        fit = placement.fit_now(plan.fit)
        if fit and not devices_of(fit) & (claimed | state.busy_devices()):
            state.effects.append(replica.start(fit, start, now))
            return set()
    # If it waits for a stop that has hung, those that fit in what is free need not wait with it.
    hung = (r.devices for r in state.replicas.values() if r.overdue and r.state is State.STOPPING)
    return devices.difference(*hung)


def _start_kept_warm(
    state: SchedulerState, model: ModelState, claimed: set[str], now: float
) -> None:
    """Start what is preloaded, resident or restarting, the best for one user first."""
    waiting = [
        replica
        for replica in model.replicas
        if replica.keep_warm
        and not (replica.pending_start or replica.pending_stop)
        and replica.state in (State.STOPPED, State.PREPARING, State.ASLEEP)
    ]
    waiting.sort(key=lambda r: (r.spec.role is not Role.AUTO, _delay_alone(r)))
    if len(waiting) > 1 and all(r.state in DOWN and r.ready_at < 0 for r in model.replicas):
        leader = first_to_preload(waiting, state.ledger.capacities())
        waiting.sort(key=lambda replica: replica is not leader)
    held_back: set[str] = set()
    for replica in waiting:
        assert replica.keep_warm
        served = any(r.state in UP and r.spec.role is Role.AUTO for r in model.replicas)
        urgent = replica.keep_warm is Trigger.RESTART and model.demand.load and not served
        start = StartRequest(replica.keep_warm, Preemption.IDLE if urgent else Preemption.NONE, now)
        plan = Placement(state, replica, start).plan(now)
        # Only a model's first start may put weights in RAM just to be up.
        first = not served and replica.ready_at == -math.inf
        shrunk = replica.sizer.caps
        if isinstance(plan, Plan) and (first or shrunk or _at_full_pace(replica, plan.fit)):
            claimed |= _advance(state, replica, start, claimed | held_back, now)
            if replica.state is State.PREPARING:
                held_back |= devices_of(plan.fit)
            elif plan.victims:
                replica.request_start(start)
        elif isinstance(plan, NoFit) and replica.state is State.STOPPED and first:
            replica.note_no_room(plan)


def _delay_alone(replica: ReplicaState) -> float:
    return math.inf if replica.latency_model.unknown else replica.forecast.delay(1)


def _at_full_pace(replica: ReplicaState, fit: Fit) -> bool:
    return isinstance(replica.ideal, Fit) and pace_of(fit) >= pace_of(replica.ideal) * SAME_PACE


def _cancel_needless_evictions(state: SchedulerState, now: float) -> None:
    for replica in state.replicas.values():
        if replica.pending_stop and replica.pending_stop.room_for is not None:
            newcomer = state.replicas.get(replica.pending_stop.room_for)
            if newcomer is None or newcomer.pending_start is None:
                replica.cancel_stop(now)


def _stop_drained(state: SchedulerState, now: float) -> None:
    for replica in state.replicas.values():
        if replica.pending_stop and replica.state in ABORTABLE and not replica.aborted:
            state.effects.append(replica.abort(replica.pending_stop))
        elif (
            replica.pending_stop
            and replica.state in (State.DRAINING, State.ASLEEP)
            and not replica.occupancy.running
            and not replica.devices & state.busy_devices()
        ):
            state.effects.append(replica.stop(replica.pending_stop, now))


def start_successors(state: SchedulerState, now: float) -> None:
    """Covers every retired replica, since a second reload can replace a successor not yet up."""
    for replica in state.replicas.values():
        successor = _successor(state, replica) if replica.retired and replica.state in UP else None
        if successor and successor.state in (State.STOPPED, State.PREPARING, State.STOPPING):
            start = StartRequest(Trigger.RELOAD, Preemption.SAME_MODEL, now)
            if isinstance(Placement(state, successor, start).plan(now), NoFit):
                start = replace(start, preemption=Preemption.AFTER_TURN)
            successor.request_start(start)


def _drain_replaced(state: SchedulerState, now: float) -> None:
    """A retired replica keeps serving until its successor is ready, or is known not to fit."""
    for replica in [replica for replica in state.replicas.values() if replica.retired]:
        replica.stay_down()
        if replica.state in DOWN and replica.state is not State.PREPARING:
            if not replica.occupancy.running:
                state.remove(replica)
        elif not replica.pending_stop and replica.state is not State.STOPPING:
            successor = _successor(state, replica)
            if replica.state is not State.READY or not successor or successor.state is State.READY:
                replica.request_stop(StopRequest(Trigger.RELOAD.value), now)


def _successor(state: SchedulerState, replica: ReplicaState) -> ReplicaState | None:
    for other in state.models[replica.model].replicas:
        same = (other.name, other.spec.index) == (replica.name, replica.spec.index)
        if same and not other.retired and not isinstance(other.ideal, NoFit):
            return other
    return None


def expire_timers(state: SchedulerState, now: float) -> bool:
    """End back-offs, notice overdue effects, and unload idle replicas. True if any changed."""
    changed = False
    for replica in state.replicas_in_use():
        if replica.state is State.FAILED and now >= replica.backoff.retry_at:
            quiet_seconds = now - state.models[replica.model].demand.quiet_since
            replica.end_backoff(now, restart=quiet_seconds <= RETRY_WHILE_USED_SECONDS)
            changed = True
        elif replica.state in CHANGING:
            changed |= replica.watch_time(now)
        elif _has_timed_out(replica, now):
            replica.unload(Reason(Why.IDLE, f"unused for {replica.idle_seconds:g} s"), now)
            changed = True
    return changed


def _has_timed_out(replica: ReplicaState, now: float) -> bool:
    return (
        now >= replica.expires_at
        and replica.state in (State.READY, State.ASLEEP)
        and not (replica.occupancy.running or replica.pending_stop or replica.pending_start)
    )


def vacate_devices(state: SchedulerState, now: float) -> bool:
    """Stop replicas on a device that has gone, or that another program is filling. True if any.

    RAM is left to the operating system: its readings are noisy, and it can page.
    """
    accounts, changed = state.ledger.accounts, False
    for replica in state.replicas.values():
        if not replica.leaving and (lost := replica.devices - accounts.keys()):
            replica.request_stop(StopRequest(Reason(Why.FAULT, f"{min(lost)} has gone")), now)
            changed = True
    for name, account in accounts.items():
        if victim := _over_the_cap(state, name, now):
            victim.request_stop(StopRequest(Reason(Why.MEMORY, f"{name} is over its limit")), now)
            changed = True
        if now - account.pressure_since < PRESSURE_SECONDS:
            continue
        there = [replica for replica in state.replicas.values() if name in replica.gpus]
        settled = all(r.state in (State.READY, State.ASLEEP) and not r.pending_stop for r in there)
        if there and settled:
            reason = Reason(Why.MEMORY, f"another program needs the memory of {name}")
            victim = min(there, key=lambda r: eviction_cost(state, r, now))
            victim.request_stop(StopRequest(reason), now)
            changed = True
    return changed


def _over_the_cap(state: SchedulerState, device: str, now: float) -> ReplicaState | None:
    """The one to stop, if a replica of unknown size has proved too large for the room it had."""
    there = [replica for replica in state.replicas.values() if replica.held.get(device)]
    if len(there) < 2 or not any(r.fit and r.fit.offered_bytes is not None for r in there):
        return None
    settled = all(r.state in (State.READY, State.ASLEEP) and not r.pending_stop for r in there)
    capacity = state.ledger.accounts[device].reading.capacity_bytes
    if not settled or sum(replica.held[device] for replica in there) <= capacity:
        return None
    earlier = sorted(there, key=lambda replica: replica.ready_at)[:-1]
    return min(earlier, key=lambda replica: eviction_cost(state, replica, now))
