"""Is a request taken, and for how long may it wait? Each is dispatched or rejected exactly once."""

from gateway.errors import Code, GatewayError
from gateway.scheduling.fleet import Fleet
from gateway.scheduling.lifecycle import COMING
from gateway.scheduling.pool import Pool
from gateway.scheduling.queue import Ticket
from gateway.scheduling.routing import Options
from gateway.scheduling.types import Reject, Request, RequestId, Sample, State

# OpenAI's SDKs ignore a Retry-After above a minute.
MAX_RETRY_SECONDS = 60.0


class Admission:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._tickets: dict[RequestId, Ticket] = {}

    def admit(self, request: Request, now: float) -> bool:
        """Dispatch, queue or reject it. Returns whether an engine has to be found for it."""
        fleet = self._fleet
        if (pool := fleet.pools.get(request.model)) is None:
            message = f"The model `{request.model}` is no longer configured."
            fleet.effects.append(Reject(request.id, GatewayError(Code.MODEL_NOT_FOUND, message)))
            return False
        need = pool.need_of(request)
        if isinstance(options := pool.options(need, now), GatewayError):
            fleet.effects.append(Reject(request.id, options))
            return False

        ticket = self._tickets[request.id] = Ticket(request, need, now)
        pool.needed_at[need] = now
        pool.demand.arrive(request, now, fleet.last_start_at)
        gearbox = pool.gearbox
        same_gears = not gearbox.has_choice or gearbox.level == (pool.demand.level or 1)
        if same_gears and not pool.queue.length and pool.dispatch(ticket, options, now):
            return False
        first_in_line = need not in pool.queue.lines
        pool.queue.push(ticket)
        # A line that could not move a moment ago still cannot.
        if first_in_line or not same_gears:
            pool.serve(now)
        return first_in_line and not options.gears

    def enforce_limits(self, request: Request, now: float) -> None:
        """Turn a new request away if it has to wait, and there is no room for that."""
        ticket = self._tickets.get(request.id)
        if ticket is None or ticket.slot or request.retry:
            return
        pools, limits = self._fleet.pools, self._fleet.limits
        if sum(pool.queue.length for pool in pools.values()) > limits.max_queued:
            full = f"{limits.max_queued} requests may wait (`limits.max_queued`)"
        elif sum(pool.queue.size_bytes for pool in pools.values()) > limits.max_queued_bytes:
            full = f"{limits.max_queued_bytes} bytes may wait (`limits.max_queued_bytes`)"
        else:
            return
        message = f"The queue is full: {full}. Try again shortly."
        retry_seconds = _retry_seconds(pools[request.model], now)
        self._reject(
            ticket, GatewayError(Code.QUEUE_FULL, message, retry_seconds=retry_seconds), now
        )

    def release(self, request_id: RequestId, sample: Sample | None, now: float) -> bool:
        """Returns whether an engine that is on its way out has just become empty."""
        if (ticket := self._tickets.pop(request_id, None)) is None:
            return False
        pool = self._fleet.pools[ticket.request.model]
        pool.finish(ticket, sample, now)
        if ticket.slot is None:
            return False
        pool.serve(now)
        runner = ticket.slot[0]
        return runner.state is not State.READY and not runner.occupancy.running

    def review(self, now: float) -> None:
        """After engines have changed: dispatch what now can go, and reject what never will."""
        for pool in self._fleet.pools.values():
            pool.refresh()
            pool.serve(now)
            for need, line in list(pool.queue.lines.items()):
                if isinstance(error := pool.options(need, now), GatewayError):
                    for ticket in list(line.tickets.values()):
                        self._reject(ticket, error, now)

    def is_stuck(self, model: str, now: float) -> bool:
        """Whether any of its requests waits for something other than a slot."""
        pool = self._fleet.pools[model]
        found = (pool.options(need, now) for need in pool.queue.lines)
        return not all(isinstance(options, Options) and options.gears for options in found)

    def expire(self, now: float) -> None:
        max_wait = self._fleet.limits.max_wait_seconds
        for pool in self._fleet.pools.values():
            for line in list(pool.queue.lines.values()):
                while line.tickets and now - (ticket := line.oldest()).arrived_at >= max_wait:
                    states = dict.fromkeys(f"{r.name} is {r.state}" for r in pool.runners)
                    error = GatewayError(
                        Code.QUEUE_TIMEOUT,
                        f"No slot came free for `{pool.model}` in {max_wait:g} s "
                        f"({', '.join(states)}). Try again, or raise `limits.max_wait`.",
                        retry_seconds=_retry_seconds(pool, now),
                    )
                    self._reject(ticket, error, now)

    def _reject(self, ticket: Ticket, error: GatewayError, now: float) -> None:
        del self._tickets[ticket.request.id]
        self._fleet.pools[ticket.request.model].finish(ticket, None, now)
        self._fleet.effects.append(Reject(ticket.request.id, error))


def _retry_seconds(pool: Pool, now: float) -> float:
    """About when the queue will have moved: after a round of answers, or after a start."""
    waits = [
        runner.forecast.latency(max(1, runner.occupancy.running))
        for runner in pool.gearbox.engaged()
    ] or [r.since + r.start_time.seconds - now for r in pool.runners if r.state in COMING]
    return min(MAX_RETRY_SECONDS, max(1.0, min(waits, default=1.0)))
