"""One model's replicas and traffic: its requests wait here, and are dispatched from here."""

import math
from bisect import bisect_left
from collections import deque

from msgspec.structs import replace

from gateway.errors import GatewayError
from gateway.scheduling import routing
from gateway.scheduling.eligibility import BestFit, Need, candidates
from gateway.scheduling.exploration import Explorer
from gateway.scheduling.latency_model import Work
from gateway.scheduling.load import BatchStats, Demand
from gateway.scheduling.queue import Queue, Ticket
from gateway.scheduling.replica import ReplicaState
from gateway.scheduling.routing import Affinity, Gearbox, RouteOptions, worth_staying
from gateway.scheduling.types import Dispatch, Effect, Pause, Reason, Request, RequestId, Sample

# Fitting is kept off the path of a request, and bounded: this many samples, this often.
LEARN_EVERY_SECONDS = 0.5
MAX_SAMPLES = 64
# That engines on one device get equal slices of it is only a guess. It is taken to double a
# sample's error, so one that shared its device throughout counts for a quarter.
SHARED_WEIGHT = 0.25
# Clients ask for far more tokens than they expect, so only this many count towards the context.
ANSWER_TOKENS = 256
# An engine is not swapped out this soon after a request that only it could serve.
RECENT_SECONDS = 30.0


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
        self._explorer = Explorer()
        self._affinity = Affinity()
        self._best_fit, self._effects = best_fit, effects
        self._options: dict[Need, RouteOptions] = {}
        self._contexts: list[float] = []
        self._stale = True
        self._samples = deque[tuple[ReplicaState, Sample, BatchStats, float]](maxlen=MAX_SAMPLES)
        self._learned_at = -math.inf

    def set_replicas(self, replicas: list[ReplicaState]) -> None:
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
        if self._stale:
            self._stale = False
            self._contexts = sorted({replica.context for replica in self.replicas})
            self._explorer.trial = None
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
            options = self._options[need] = routing.options_for(need, found, self.gearbox)
        return options

    def dispatch(self, ticket: Ticket, options: RouteOptions, now: float) -> bool:
        """Bind it to a slot, unless it should wait."""
        if not options.gears or (choice := self._choose(ticket.request, options)) is None:
            return False
        self.bind(ticket, *choice, now)
        return True

    def bind(self, ticket: Ticket, replica: ReplicaState, reason: Reason, now: float) -> None:
        request = ticket.request
        work = self._work(request)
        replica.occupancy.prefill.tokens_per_second = replica.forecast.prefill_speed
        ticket.slot = replica, replica.occupancy.enter(request.prompt_tokens, now)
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
        self.demand.leave(request, now)
        if ticket.slot is None:
            self.queue.remove(ticket)
            return
        self._free_slot(ticket, sample, now)
        if sample and not request.side_task:
            self.demand.learn(sample)
            self.gearbox.answered()

    def yield_turns(self, request: Request) -> int:
        """How many later requests may go before it, because less of them must be read."""
        cached = self._affinity.get(request.conversation)
        return min(64, max(0, request.prompt_tokens - (cached.tokens if cached else 0)) // 256)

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
        batch = replica.occupancy.leave(mark, now, answered=sample is not None)
        if sample is None or sample.total_seconds <= 0:
            return
        self._samples.append((replica, sample, batch, replica.forecast.pace))
        if request.conversation is not None and not request.side_task:
            tokens = sample.prompt_tokens + sample.output_tokens
            self._affinity.remember(request.conversation, replica, tokens)

    @property
    def active(self) -> bool:
        return bool(self.demand.load or self.demand.foreign or self.queue.length or self._samples)

    def tick(self, seconds: float, now: float) -> None:
        self.demand.tick(now)
        if now - self._learned_at >= LEARN_EVERY_SECONDS:
            self._learned_at = now
            self.learn()
            self.needed_at = {
                n: at for n, at in self.needed_at.items() if now - at < RECENT_SECONDS
            }
        self.refresh()
        self._explorer.tick(self.gearbox, seconds if self.demand.routable else 0.0, now)
        self.serve(now)

    def learn(self) -> None:
        if not self._samples:
            return
        while self._samples:
            replica, sample, batch, pace = self._samples.popleft()
            share = batch.device_share
            weight = max(SHARED_WEIGHT, max(0.0, 2 * share - 1) ** 2)
            fitted = replica.latency_model
            fitted.learn(sample, batch.concurrency, weight, pace * share, batch.prefill_ratio)
        for replica in self.replicas:
            replica.refresh_forecast(self.demand.typical)
        if not self._stale:
            self._rank()

    def _rank(self) -> None:
        self._effects.extend(self.gearbox.rank(self.demand.load))
        self._options.clear()

    def _work(self, request: Request) -> Work:
        output = self.demand.typical.output
        return Work(request.prompt_tokens, min(request.max_tokens or output, output))

    def _choose(
        self, request: Request, options: RouteOptions
    ) -> tuple[ReplicaState, Reason] | None:
        pinned, trial = request.pin is not None, self._explorer.trial
        if trial and not pinned and trial.replica in options.ready and not request.retry:
            if not routing.has_slot(trial.replica, pinned=False):
                return None
            if request.side_task:
                return trial.replica, routing.SIDE_TASK
            self._explorer.dispatched()
            return trial.replica, routing.CALIBRATE if trial.calibrating else routing.EXPLORE

        gear = routing.soonest(options.gears, self.queue.length, pinned=pinned)
        if gear is None:
            return None
        burst = self.demand.expects_burst or (self.demand.in_burst and not gear.occupancy.running)
        if burst and not pinned and self.gearbox.would_shift_from(gear):
            # Each engine that a burst passes through keeps a share of the device until its last
            # answer ends. So wait for the next tick, when the burst's size is known.
            return None
        if request.side_task and not pinned:
            return gear, routing.SIDE_TASK
        cached = self._affinity.get(request.conversation)
        if cached and cached.replica is gear:
            cached.lost_seconds = 0.0
        elif (
            cached
            and cached.replica in options.ready
            and routing.has_slot(cached.replica, pinned=pinned)
            and worth_staying(cached, gear, self._work(request), self.gearbox.load)
        ):
            return cached.replica, routing.PINNED if pinned else routing.AFFINITY
        if len(options.gears) > 1 and routing.is_overflow(gear, options.gears):
            return gear, routing.OVERFLOW
        if gear in self.gearbox.optimistic and options.by_speed:
            return gear, routing.CALIBRATE
        return gear, options.reason
