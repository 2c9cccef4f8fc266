"""Admits requests and bounds their wait. Each wait ends in one dispatch or one rejection."""

from collections import Counter
from collections.abc import Callable
from operator import attrgetter

from msgspec.structs import replace

from gateway.errors import Code, GatewayError
from gateway.scheduling.lifecycle import COMING_UP
from gateway.scheduling.model import ModelState
from gateway.scheduling.pausing import note_pause
from gateway.scheduling.preemption import is_held_up
from gateway.scheduling.queue import Flow, Ticket
from gateway.scheduling.replica import ReplicaState
from gateway.scheduling.routing import RouteOptions
from gateway.scheduling.state import SchedulerState
from gateway.scheduling.types import Reject, Request, RequestId, Sample, State

# OpenAI's SDKs ignore a Retry-After above a minute.
MAX_RETRY_SECONDS = 60.0
# In a full queue, each step of priority entitles a client to this many times the room. So high
# priority is refused only once it has nearly all of it, and yet no client can shut another out.
SHARE_PER_PRIORITY = 4


class Admission:
    def __init__(self, state: SchedulerState) -> None:
        self._state = state
        self._tickets: dict[RequestId, Ticket] = {}

    def admit(self, request: Request, now: float) -> bool:
        """Dispatch, queue or reject it. True if a replica must be started for it."""
        state = self._state
        if (model := state.models.get(request.model)) is None:
            message = f"The model `{request.model}` is no longer configured."
            state.effects.append(Reject(request.id, GatewayError(Code.MODEL_NOT_FOUND, message)))
            return False
        need = model.need_of(request)
        if isinstance(options := model.options(need, now), GatewayError):
            state.effects.append(Reject(request.id, options))
            return False

        ticket = self._tickets[request.id] = Ticket(request, need, now)
        model.needed_at[need] = now
        model.demand.arrive(request, now, state.last_start_at)
        gearbox = model.gearbox
        same_gears = not gearbox.has_choice or gearbox.load == (model.demand.load or 1)
        if same_gears and not model.queue.length and model.dispatch(ticket, options, now):
            return False
        first_with_need = need not in model.queue.by_need
        ticket.yield_turns = model.yield_turns(request)
        model.queue.push(ticket)
        # If others with this need are waiting, and the gears are unchanged, it must wait too.
        if first_with_need or not same_gears:
            model.serve(now)
        return first_with_need and not options.gears

    def enforce_limits(self, request: Request, now: float) -> None:
        """If a new request has to wait and the queue is full, reject it or make room for it."""
        ticket = self._tickets.get(request.id)
        if ticket is None or ticket.slot or request.retry:
            return
        models, limits = self._state.in_use, self._state.limits
        while request.id in self._tickets:
            flows = [flow for model in models.values() for flow in model.queue.flows.values()]
            too_many_bytes = f"{limits.max_queued_bytes} bytes may wait (`limits.max_queued_bytes`)"
            if request.size_bytes > limits.max_queued_bytes:
                full, loser = too_many_bytes, ticket
            elif sum(len(flow.tickets) for flow in flows) > limits.max_queued:
                full = f"{limits.max_queued} requests may wait (`limits.max_queued`)"
                loser = _first_to_go(flows, lambda flow: len(flow.tickets), ticket)
            elif sum(flow.size_bytes for flow in flows) > limits.max_queued_bytes:
                full, loser = too_many_bytes, _first_to_go(flows, attrgetter("size_bytes"), ticket)
            else:
                return
            why = "" if loser is ticket else " This one gave way to a request with a better claim."
            message = f"The queue is full: {full}.{why} Try again shortly."
            retry_seconds = _retry_seconds(models[loser.request.model], now)
            error = GatewayError(Code.QUEUE_FULL, message, retry_seconds=retry_seconds)
            self._reject(loser, error, now)

    def release(self, request_id: RequestId, sample: Sample | None, now: float) -> bool:
        """True if it was the last request on a replica that is going down."""
        if (ticket := self._tickets.pop(request_id, None)) is None:
            return False
        model = self._state.models[ticket.request.model]
        model.finish(ticket, sample, now)
        if ticket.slot is None:
            return False
        model.serve(now)
        replica = ticket.slot[0]
        return replica.state is not State.READY and not replica.occupancy.running

    def paused(self, request_id: RequestId, sample: Sample | None, now: float) -> None:
        ticket = self._tickets[request_id]
        model = self._state.models[ticket.request.model]
        note_pause(model, ticket, sample, now)
        model.requeue(ticket, sample, now)

    def cannot_continue(self, request_id: RequestId, begins_again: bool) -> None:
        ticket = self._tickets[request_id]
        ticket.request = replace(ticket.request, pausable=begins_again, begins_again=begins_again)
        ticket.pausable = begins_again

    def review(self, now: float) -> None:
        """After replicas have changed: dispatch what now can go, and reject what never will."""
        max_wait = self._state.limits.max_wait_seconds
        for model in self._state.in_use.values():
            model.refresh()
            model.serve(now)
            for need, waiting in list(model.queue.by_need.items()):
                if isinstance(error := model.options(need, now), GatewayError):
                    for ticket in list(waiting.tickets.values()):
                        # A paused answer outwaits a failed start, or another program's memory.
                        lately = now - max(ticket.arrived_at, ticket.paused_at) < max_wait
                        if not (ticket.request.resumed and error.retry_seconds and lately):
                            self._reject(ticket, error, now)

    def reject_waiting_for(self, replica: ReplicaState, now: float) -> None:
        """Its start has been cancelled. Requests that were admitted before wait for the next."""
        model = self._state.models[replica.model]
        message = f"`{replica.label}` was unloaded before it was ready."
        error = GatewayError(Code.ENGINE_UNAVAILABLE, message)
        for need, waiting in list(model.queue.by_need.items()):
            options = model.options(need, now)
            if isinstance(options, GatewayError) or options.gears:
                continue
            if replica in options.candidates:
                for ticket in [t for t in waiting.tickets.values() if not t.request.retry]:
                    self._reject(ticket, error, now)

    def is_stuck(self, name: str, now: float) -> bool:
        """True if any of the model's requests waits for something other than a slot."""
        model = self._state.models[name]
        found = (model.options(need, now) for need in model.queue.by_need)
        return not all(isinstance(options, RouteOptions) and options.gears for options in found)

    def expire(self, now: float) -> None:
        max_wait = self._state.limits.max_wait_seconds
        for model in self._state.in_use.values():
            for need, waiting in list(model.queue.by_need.items()):
                options = model.options(need, now)
                if isinstance(options, RouteOptions) and is_held_up(self._state, options, now):
                    waiting.held_up_at = now
                if now - waiting.held_up_at < max_wait:
                    continue
                while (ticket := waiting.next_to_expire()) and now - ticket.arrived_at >= max_wait:
                    states = dict.fromkeys(f"{r.name} is {r.state}" for r in model.replicas)
                    error = GatewayError(
                        Code.QUEUE_TIMEOUT,
                        f"No slot came free for `{model.name}` in {max_wait:g} s "
                        f"({', '.join(states)}). Try again, or raise `limits.max_wait`.",
                        retry_seconds=_retry_seconds(model, now),
                    )
                    self._reject(ticket, error, now)

    def _reject(self, ticket: Ticket, error: GatewayError, now: float) -> None:
        del self._tickets[ticket.request.id]
        self._state.models[ticket.request.model].finish(ticket, None, now)
        self._state.effects.append(Reject(ticket.request.id, error))


def _first_to_go(flows: list[Flow], size: Callable[[Flow], int], newcomer: Ticket) -> Ticket:
    """Of the client that most exceeds its share, the newest of the least urgent requests."""
    shares = Counter[str]()
    for flow in flows:
        shares[flow.client] += size(flow) * SHARE_PER_PRIORITY**flow.priority

    def rank(flow: Flow) -> tuple[int, int, int, bool]:
        return shares[flow.client], flow.priority, size(flow), newcomer.request.id in flow.tickets

    return next(reversed(max(flows, key=rank).tickets.values()))


def _retry_seconds(model: ModelState, now: float) -> float:
    """About when the queue will have moved: after a round of answers, or after a start."""
    answers = [r.forecast.latency(max(1, r.occupancy.running)) for r in model.gearbox.engaged()]
    starts = [r.since + r.start_time.seconds - now for r in model.replicas if r.state in COMING_UP]
    return min(MAX_RETRY_SECONDS, max(1.0, min(answers or starts, default=1.0)))
