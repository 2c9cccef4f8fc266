"""One model's replicas and traffic: its requests wait here, and are dispatched from here."""

import math
from bisect import bisect_left
from collections import deque
from typing import NamedTuple

from msgspec.structs import replace

from gateway.errors import GatewayError
from gateway.scheduling.eligibility import BestFit, Need, candidates
from gateway.scheduling.gearbox import Gearbox
from gateway.scheduling.latency_model import Work
from gateway.scheduling.lifecycle import Trigger
from gateway.scheduling.load import BatchStats, Demand
from gateway.scheduling.moves import end_shifts
from gateway.scheduling.pausing import must_leave_slot
from gateway.scheduling.queue import Queue, Ticket
from gateway.scheduling.replay import Record, Speeds, yield_turns
from gateway.scheduling.replica import ReplicaState
from gateway.scheduling.routing import RouteOptions, Router, options_for
from gateway.scheduling.savings import Savings
from gateway.scheduling.types import (
    Dispatch,
    Effect,
    Pause,
    Priority,
    Reason,
    Request,
    RequestId,
    Sample,
)

# Fitting is kept off the path of a request, and bounded: this many samples, this often.
LEARN_EVERY_SECONDS = 0.5
MAX_SAMPLES = 64
# That engines on one device get equal slices of it is only a guess. It is taken to double a
# sample's error, so one that shared its device throughout counts for a quarter.
SHARED_WEIGHT = 0.25
# A shorter prompt is read too quickly for its cache to matter.
MIN_CACHED_TOKENS = 256
# Clients ask for far more tokens than they expect, so only this many count towards the context.
ANSWER_TOKENS = 256
# An engine is not swapped out this soon after a request that only it could serve.
RECENT_SECONDS = 30.0


class _Measurement(NamedTuple):
    replica: ReplicaState
    sample: Sample
    batch: BatchStats
    pace: float
    load: int


class ModelState:
    def __init__(self, name: str, best_fit: BestFit, effects: list[Effect]) -> None:
        self.name = name
        self.replicas: list[ReplicaState] = []
        self.queue = Queue()
        self.running: dict[RequestId, Ticket] = {}
        """The requests that hold a slot, oldest first."""
        self.demand = Demand()
        self.gearbox = Gearbox()
        self.needed_at: dict[Need, float] = {}
        """When each recent need was last seen."""
        self.savings = Savings()
        self._router = Router(self.gearbox)
        self._best_fit, self._effects = best_fit, effects
        self._options: dict[Need, RouteOptions] = {}
        self._contexts: list[float] = []
        self._stale = True
        self._forecast_for = self.demand.typical
        self._samples = deque[_Measurement](maxlen=MAX_SAMPLES)
        self._ticked_at = self._learned_at = -math.inf

    def set_replicas(self, replicas: list[ReplicaState]) -> None:
        for gone in set(self.replicas).difference(replicas):
            self._router.forget(gone)
        self.replicas = replicas
        peers = [replica.latency_model for replica in replicas]
        for peer in peers:
            peer.peers = peers
        self.changed()

    def changed(self) -> None:
        """A replica has been added or removed, or has changed state."""
        self._stale = True

    def forget_options(self) -> None:
        self._options.clear()

    def count_foreign(self) -> None:
        self.demand.foreign = sum(replica.occupancy.foreign for replica in self.replicas)

    def refresh(self) -> None:
        """Bring the gears up to date with the replicas' states and with the load."""
        if self._forecast_for is not self.demand.typical and not self.demand.is_measured:
            self._refresh_forecasts()
            self._stale = True
        if self._stale:
            self._stale = False
            self._contexts = sorted({replica.context for replica in self.replicas})
            self.count_foreign()
            self.gearbox.regroup(self.replicas)
            self._rank()
        elif self.gearbox.load != (load := self.demand.load or 1):
            if self.gearbox.has_choice:
                self._rank()
            else:
                self.gearbox.load = load

    def need_of(self, request: Request) -> Need:
        """Its length is rounded up to a replica's context, so that there are few distinct needs."""
        self.refresh()
        tokens = request.prompt_tokens + min(request.max_tokens or 0, ANSWER_TOKENS)
        contexts = self._contexts
        context = contexts[min(bisect_left(contexts, tokens), len(contexts) - 1)]
        return Need(
            request.needs,
            request.adapter,
            request.pin,
            request.min_context,
            context,
            request.avoid,
            request.wants,
        )

    def options(self, need: Need, now: float) -> RouteOptions | GatewayError:
        self.refresh()
        if (options := self._options.get(need)) is None:
            found = candidates(self.name, self.replicas, need, self._best_fit, now)
            if isinstance(found, GatewayError):
                return found
            options = self._options[need] = options_for(need, found, self.gearbox)
        return options

    def dispatch(self, ticket: Ticket, options: RouteOptions, now: float) -> bool:
        """Bind it to a slot, unless it should wait."""
        request, waiting = ticket.request, self.queue.length
        if not options.gears:
            return False
        if (choice := self._router.choose(request, self._work(request), options, waiting)) is None:
            return False
        if request.priority is Priority.LOW and must_leave_slot(self, ticket, choice[0]):
            return False
        self.bind(ticket, *choice, now)
        return True

    def bind(self, ticket: Ticket, replica: ReplicaState, reason: Reason, now: float) -> None:
        request = ticket.request
        work = self._work(request)
        replica.occupancy.prefill.tokens_per_second = replica.forecast.prefill_speed
        ticket.slot = replica, replica.occupancy.enter(self._unread(request, replica), now)
        ticket.pausable, self.running[request.id] = request.pausable, ticket
        seconds = replica.forecast.seconds(work, replica.occupancy.in_flight)
        self._effects.append(Dispatch(request.id, replica.id, reason, seconds))

    def serve(self, now: float) -> None:
        """Dispatch every waiting request that can go."""
        while self.queue.length:
            for need, waiting in self.queue.in_order():
                options, ticket = self.options(need, now), waiting.head()[2]
                if isinstance(options, RouteOptions) and self.dispatch(ticket, options, now):
                    self.queue.remove(ticket, served=True)
                    break
            else:
                return

    def finish(self, ticket: Ticket, sample: Sample | None, now: float) -> None:
        request = ticket.request
        if sample and ticket.slot and not request.side_task:
            self._record(ticket, ticket.slot[0], sample, now)
        self.demand.leave(request, now)
        if ticket.slot is None:
            self.queue.remove(ticket)
        else:
            self._free_slot(ticket, sample, now)

    def _record(self, ticket: Ticket, replica: ReplicaState, sample: Sample, now: float) -> None:
        """Note the request as it would have been without our own pauses and shifts."""
        request, written = ticket.request, ticket.written_tokens
        prompt, output = max(0, sample.prompt_tokens - written), sample.output_tokens + written
        cached = 0 if request.resumed else sample.cached_tokens
        if len(self.replicas) > 1 and prompt >= MIN_CACHED_TOKENS:
            cached = max(cached, self._router.affinity.missed_tokens(request, replica))
        cached = min(cached, prompt)
        self.demand.learn(Work(prompt, output, cached))
        if request.pin is not None or (group := self.gearbox.group_of.get(replica)) is None:
            return
        # Waiting for a start is no fault of the gear, unless it was a switch that caused it.
        switched = replica.last_start and replica.last_start.trigger is Trigger.SWITCH
        arrived_at = ticket.arrived_at if switched else max(ticket.arrived_at, replica.ready_at)
        movable = request.pausable and not (request.seeded or request.begins_again)
        plain = not request.resumed and ticket.arrived_at >= replica.ready_at
        plain &= replica.occupancy.limit == math.inf
        record = Record(
            arrived_at,
            now,
            prompt,
            cached,
            output,
            request.conversation,
            movable,
            replica.name if plain else None,
        )
        group.record(record, self.demand.in_flight)

    def yield_turns(self, request: Request) -> int:
        """How many later requests may go before it, because less of them must be read."""
        return yield_turns(self._unread(request))

    def _unread(self, request: Request, replica: ReplicaState | None = None) -> int:
        """About how much of its prompt is not cached: on this replica, or on any."""
        if request.prompt_tokens < MIN_CACHED_TOKENS:
            return request.prompt_tokens
        found = self._router.affinity.find(request).items()
        cached = max(
            (each.tokens for holder, each in found if replica in (None, holder)), default=0
        )
        return max(1, request.prompt_tokens - cached)

    def cache_seconds(self, replica: ReplicaState, now: float) -> float:
        """The reading that its live conversations would have to repeat, if it lost its cache."""
        group = self.gearbox.group_of.get(replica)
        if group is None or group.replicas[0] is not replica:
            return 0.0
        return group.traffic.cache_seconds(Speeds(replica.forecast), now)

    def pause(self, ticket: Ticket, reason: Reason) -> None:
        ticket.pausable = False
        self._effects.append(Pause(ticket.request.id, reason))

    def requeue(self, ticket: Ticket, sample: Sample | None, now: float) -> None:
        """A paused request waits again, with what it has written as part of its prompt."""
        self._free_slot(ticket, sample, now)
        request, written = ticket.request, sample.output_tokens if sample else 0
        ticket.slot, ticket.written_tokens = None, ticket.written_tokens + written
        ticket.request = replace(request, prompt_tokens=request.prompt_tokens + written, retry=True)
        self.queue.push(ticket)

    def _free_slot(self, ticket: Ticket, sample: Sample | None, now: float) -> None:
        assert ticket.slot
        request, (replica, mark) = ticket.request, ticket.slot
        del self.running[request.id]
        read_tokens = None if sample is None else sample.prompt_tokens - sample.cached_tokens
        batch = replica.occupancy.leave(mark, now, read_tokens)
        if sample is None or sample.total_seconds <= 0:
            return
        load = -(-self.gearbox.load // max(1, len(self.gearbox.groups)))
        self._samples.append(_Measurement(replica, sample, batch, replica.forecast.pace, load))
        tokens = sample.prompt_tokens + sample.output_tokens
        if tokens >= MIN_CACHED_TOKENS and not request.side_task:
            self._router.affinity.remember(request, replica, tokens)

    @property
    def active(self) -> bool:
        busy = self.demand.load or self.demand.foreign or self.queue.length or self._samples
        return bool(busy) or any(group.is_busy for group in self.gearbox.groups)

    def tick(self, now: float) -> None:
        seconds, self._ticked_at = now - self._ticked_at, now
        self.demand.tick(now)
        if now - self._learned_at >= LEARN_EVERY_SECONDS:
            self._learned_at = now
            self.learn()
            self.needed_at = {
                n: at for n, at in self.needed_at.items() if now - at < RECENT_SECONDS
            }
        self.refresh()
        groups = self.gearbox.groups
        # One group at a time, so that a tick stays short however many replicas there are.
        has_rivals = len(self.replicas) > 1
        planner = next((g for g in groups if g.begin_planning(now, has_rivals=has_rivals)), None)
        if planner and planner.plan() and has_rivals and len(groups) == 1:
            self.savings.add(planner.traffic, self.replicas)
        if planner or any(group.is_settling for group in groups):
            self._rank()
        for replica in self.replicas:
            occupancy = replica.occupancy
            if occupancy.running >= occupancy.limit:
                patience = replica.forecast.latency(int(occupancy.limit))
                waited = min(now - occupancy.entered_at, max(patience, seconds))
                occupancy.overdue = int(waited / patience)
            else:
                occupancy.overdue = 0
        end_shifts(self, now)
        self.serve(now)

    def learn(self) -> None:
        if not self._samples:
            return
        while self._samples:
            replica, sample, batch, pace, load = self._samples.popleft()
            share = batch.device_share
            weight = max(SHARED_WEIGHT, max(0.0, 2 * share - 1) ** 2)
            fitted = replica.latency_model
            fitted.learn(sample, batch.concurrency, weight, pace * share, batch.prefill_ratio)
            if group := self.gearbox.group_of.get(replica):
                self.gearbox.optimism.answered(replica, group.replicas, batch.concurrency, load)
        self._refresh_forecasts()
        if not self._stale:
            self._rank()

    def _refresh_forecasts(self) -> None:
        self._forecast_for = self.demand.typical
        for replica in self.replicas:
            replica.refresh_forecast(self.demand.typical)
        for group in self.gearbox.groups:
            group.refresh()

    def _rank(self) -> None:
        now = max(self._ticked_at, self.demand.arrived_at)
        self._effects.extend(self.gearbox.rank(self.demand.load, now))
        self._options.clear()

    def _work(self, request: Request) -> Work:
        output = self.demand.typical.output
        return Work(request.prompt_tokens, min(request.max_tokens or output, output))
