"""One model's variants and traffic: requests wait here, and are bound to a slot from here."""

import math
from bisect import bisect_left
from collections import deque

from gateway.errors import GatewayError
from gateway.scheduling import routing
from gateway.scheduling.affinity import Affinity, worth_staying
from gateway.scheduling.demand import Demand
from gateway.scheduling.eligibility import Need, Prospect, candidates
from gateway.scheduling.exploration import Explorer
from gateway.scheduling.formula import Work
from gateway.scheduling.gearbox import CALIBRATE, Gearbox
from gateway.scheduling.occupancy import Company
from gateway.scheduling.queue import Queue, Ticket
from gateway.scheduling.routing import Options
from gateway.scheduling.runner import Runner
from gateway.scheduling.types import Dispatch, Effect, Reason, Request, Sample, Why

# Fitting is kept off the path of a request, and bounded: this many samples, this often.
LEARN_EVERY_SECONDS = 0.5
LEARN_AT_MOST = 64
# That engines on one device get equal slices of it is only a guess. It is taken to double a
# sample's error, so one that shared its device throughout counts for a quarter.
SHARED_WEIGHT = 0.25
# Clients ask for far more tokens than they expect, so only this many count towards the context.
ANSWER_TOKENS = 256
# An engine is not swapped out this soon after a request that only it could serve.
RECENT_SECONDS = 30.0


class Pool:
    def __init__(self, model: str, prospect: Prospect, effects: list[Effect]) -> None:
        self.model = model
        self.runners: list[Runner] = []
        self.queue = Queue()
        self.demand = Demand()
        self.gearbox = Gearbox()
        self.needed_at: dict[Need, float] = {}
        """When each recent need was last seen."""
        self._explorer = Explorer()
        self._affinity = Affinity()
        self._prospect, self._effects = prospect, effects
        self._options: dict[Need, Options] = {}
        self._contexts: list[float] = []
        self._stale = True
        self._lessons: deque[tuple[Runner, Sample, Company, float]] = deque(maxlen=LEARN_AT_MOST)
        self._learned_at = -math.inf

    def changed(self) -> None:
        """A variant has come, gone or changed state."""
        self._stale = True

    def forget_options(self) -> None:
        self._options.clear()

    def count_foreign(self) -> None:
        self.demand.foreign = sum(runner.occupancy.foreign for runner in self.runners)

    def refresh(self) -> None:
        """Bring the gears up to date with the engines' states and with the load."""
        if self._stale:
            self._stale = False
            self._contexts = sorted({runner.context for runner in self.runners})
            self._explorer.trial = None
            self.count_foreign()
            self.gearbox.regroup(self.runners)
            self._rank()
        elif self.gearbox.level != (level := self.demand.level or 1):
            if self.gearbox.has_choice:
                self._rank()
            else:
                self.gearbox.level = level

    def need_of(self, request: Request) -> Need:
        """Its length is rounded up to a variant's, so that there are few distinct needs."""
        self.refresh()
        tokens = request.prompt_tokens + min(request.max_tokens or 0, ANSWER_TOKENS)
        contexts = self._contexts
        context = contexts[min(bisect_left(contexts, tokens), len(contexts) - 1)]
        return Need(
            request.needs, request.adapter, request.pin, request.min_context, context, request.avoid
        )

    def options(self, need: Need, now: float) -> Options | GatewayError:
        self.refresh()
        if (options := self._options.get(need)) is None:
            found = candidates(self.model, self.runners, need, self._prospect, now)
            if isinstance(found, GatewayError):
                return found
            options = self._options[need] = routing.options_for(need, found, self.gearbox)
        return options

    def dispatch(self, ticket: Ticket, options: Options, now: float) -> bool:
        """Bind it to a slot, unless it should wait."""
        request = ticket.request
        if not options.gears or (choice := self._choose(request, options)) is None:
            return False
        (runner, reason), work = choice, self._work(request)
        runner.occupancy.prompts.tokens_per_second = runner.forecast.reading_speed
        ticket.slot = runner, runner.occupancy.enter(request.prompt_tokens, now)
        seconds = runner.forecast.seconds(work, runner.occupancy.running + runner.occupancy.foreign)
        self._effects.append(Dispatch(request.id, runner.id, reason, seconds))
        return True

    def serve(self, now: float) -> None:
        """Dispatch every waiting request that can go."""
        while self.queue.length:
            for need, line in self.queue.in_order():
                options, ticket = self.options(need, now), line.head()[2]
                if isinstance(options, Options) and self.dispatch(ticket, options, now):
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
        runner, mark = ticket.slot
        company = runner.occupancy.leave(mark, now, answered=sample is not None)
        if sample is None or sample.total_seconds <= 0:
            return
        self._lessons.append((runner, sample, company, runner.forecast.pace))
        if not request.side_task:
            self.demand.learn(sample)
            self.gearbox.answered()
            if request.conversation is not None:
                tokens = sample.prompt_tokens + sample.output_tokens
                self._affinity.remember(request.conversation, runner, tokens)

    @property
    def active(self) -> bool:
        return bool(self.demand.level or self.demand.foreign or self.queue.length or self._lessons)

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
        if not self._lessons:
            return
        while self._lessons:
            runner, sample, company, pace = self._lessons.popleft()
            share = company.device_share
            weight = max(SHARED_WEIGHT, max(0.0, 2 * share - 1) ** 2)
            runner.speed.learn(sample, company.concurrency, weight, pace * share, company.prompts)
        for runner in self.runners:
            runner.speed.typical = self.demand.typical
            runner.speed.refresh()
            if settings := runner.settings:
                runner.forecast = runner.forecast_with(settings, self.demand.typical)
        if not self._stale:
            self._rank()

    def _rank(self) -> None:
        self._effects.extend(self.gearbox.rank(self.demand.level))
        self._options.clear()

    def _work(self, request: Request) -> Work:
        output = self.demand.typical.output
        return Work(request.prompt_tokens, min(request.max_tokens or output, output))

    def _choose(self, request: Request, options: Options) -> tuple[Runner, Reason] | None:
        pinned, trial = request.pin is not None, self._explorer.trial
        if trial and not pinned and trial.runner in options.ready and not request.retry:
            if not routing.has_slot(trial.runner, pinned=False):
                return None
            if request.side_task:
                return trial.runner, routing.SIDE_TASK
            self._explorer.dispatched()
            return trial.runner, CALIBRATE if trial.calibrating else routing.EXPLORE

        gear = routing.soonest(options.gears, self.queue.length, pinned=pinned)
        if gear is None:
            return None
        rush = self.demand.expects_rush or (self.demand.rushing and not gear.occupancy.running)
        if rush and not pinned and self.gearbox.is_passing(gear):
            # Each engine that a rush passes through keeps a share of the device until its last
            # answer ends. By the next tick it is known how large the rush is.
            return None
        if request.side_task and not pinned:
            return gear, routing.SIDE_TASK
        home = None if request.conversation is None else self._affinity.home(request.conversation)
        if home and home.runner is gear:
            home.lost_seconds = 0.0
        elif (
            home
            and home.runner in options.ready
            and routing.has_slot(home.runner, pinned=pinned)
            and worth_staying(home, gear, self._work(request), self.gearbox.level)
        ):
            return home.runner, routing.PINNED if pinned else routing.AFFINITY
        if len(options.gears) > 1 and routing.is_overflow(gear, options.gears):
            return gear, routing.OVERFLOW
        if gear in self.gearbox.on_hope and options.reason.why is Why.FASTEST:
            return gear, CALIBRATE
        return gear, options.reason
