"""Admits requests and bounds their wait. Each is dispatched or rejected exactly once."""

from gateway.errors import Code, GatewayError
from gateway.scheduling.lifecycle import COMING_UP
from gateway.scheduling.model import ModelState
from gateway.scheduling.queue import Ticket
from gateway.scheduling.routing import RouteOptions
from gateway.scheduling.state import SchedulerState
from gateway.scheduling.types import Reject, Request, RequestId, Sample, State

# OpenAI's SDKs ignore a Retry-After above a minute.
MAX_RETRY_SECONDS = 60.0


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
        model.queue.push(ticket)
        # If others with this need are waiting, and the gears are unchanged, it must wait too.
        if first_with_need or not same_gears:
            model.serve(now)
        return first_with_need and not options.gears

    def enforce_limits(self, request: Request, now: float) -> None:
        """Reject a new request if it has to wait and the queue is full."""
        ticket = self._tickets.get(request.id)
        if ticket is None or ticket.slot or request.retry:
            return
        models, limits = self._state.models, self._state.limits
        if sum(model.queue.length for model in models.values()) > limits.max_queued:
            full = f"{limits.max_queued} requests may wait (`limits.max_queued`)"
        elif sum(model.queue.size_bytes for model in models.values()) > limits.max_queued_bytes:
            full = f"{limits.max_queued_bytes} bytes may wait (`limits.max_queued_bytes`)"
        else:
            return
        message = f"The queue is full: {full}. Try again shortly."
        retry_seconds = _retry_seconds(models[request.model], now)
        error = GatewayError(Code.QUEUE_FULL, message, retry_seconds=retry_seconds)
        self._reject(ticket, error, now)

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
        self._state.models[ticket.request.model].requeue(ticket, sample, now)

    def review(self, now: float) -> None:
        """After replicas have changed: dispatch what now can go, and reject what never will."""
        for model in self._state.models.values():
            model.refresh()
            model.serve(now)
            for need, waiting in list(model.queue.by_need.items()):
                if isinstance(error := model.options(need, now), GatewayError):
                    for ticket in list(waiting.tickets.values()):
                        self._reject(ticket, error, now)

    def is_stuck(self, name: str, now: float) -> bool:
        """True if any of the model's requests waits for something other than a slot."""
        model = self._state.models[name]
        found = (model.options(need, now) for need in model.queue.by_need)
        return not all(isinstance(options, RouteOptions) and options.gears for options in found)

    def expire(self, now: float) -> None:
        max_wait = self._state.limits.max_wait_seconds
        for model in self._state.models.values():
            for waiting in list(model.queue.by_need.values()):
                while waiting.tickets and now - (ticket := waiting.oldest()).arrived_at >= max_wait:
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


def _retry_seconds(model: ModelState, now: float) -> float:
    """About when the queue will have moved: after a round of answers, or after a start."""
    answers = [r.forecast.latency(max(1, r.occupancy.running)) for r in model.gearbox.engaged()]
    starts = [r.since + r.start_time.seconds - now for r in model.replicas if r.state in COMING_UP]
    return min(MAX_RETRY_SECONDS, max(1.0, min(answers or starts, default=1.0)))
