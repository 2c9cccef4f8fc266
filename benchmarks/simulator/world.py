"""Plays the runtime's part in simulated time: carries out effects, and reports how they went."""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from heapq import heappop, heappush
from itertools import count
from operator import attrgetter
from typing import Any

from benchmarks.simulator.hardware import GIB, Batch, Card, Engine, Job, PromptCache
from gateway.errors import GatewayError
from gateway.scheduling.scheduler import Scheduler
from gateway.scheduling.types import (
    Dispatch,
    Effect,
    MemoryReading,
    Pause,
    Prepare,
    Prior,
    QueueLimits,
    Reason,
    Reject,
    ReplicaSpec,
    Request,
    Sample,
    Sleep,
    Start,
    Stop,
    Wake,
)

TICK_SECONDS = 0.25
STOP_SECONDS = 0.5
SLEEPING_BYTES = GIB // 2
# The spread of the time that equal requests take.
NOISE = 0.1


@dataclass
class Answer:
    request: Request
    tokens: int
    sent_at: float
    then: Callable[[], None] | None = None
    speedup: float = 1.0
    """How many times as fast as prose an engine that speculates would write it, alone."""
    luck: float = 1.0
    """How many times as long as usual it takes, on any engine."""
    engine: str | None = None
    replica: int | None = None
    reason: Reason | None = None
    error: GatewayError | None = None
    dispatched_at: float = math.inf
    first_token_at: float = math.inf
    finished_at: float = math.inf
    written_tokens: int = 0
    """Before it was last paused."""
    pauses: int = 0


class World:
    def __init__(
        self,
        cards: Mapping[str, float],
        scheduler: Scheduler | None = None,
        *,
        seed: int = 0,
        limits: QueueLimits | None = None,
    ) -> None:
        """`cards` gives each device's GiB."""
        self.now = 0.0
        self.cards = {name: Card(gib) for name, gib in cards.items()}
        self.scheduler = scheduler or Scheduler(limits or QueueLimits())
        self.engines: list[Engine] = []
        """By replica id."""
        self.answers: list[Answer] = []
        """By request id."""
        self.log: list[tuple[float, Effect]] = []
        """Every effect that is not about a request."""
        self.start_failures: dict[str, str] = {}
        self._running: dict[int, tuple[Card, Batch]] = {}
        self._pausers: dict[int, Callable[[], None]] = {}
        self._caches: dict[int, PromptCache] = {}
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._order, self._ticks = count(), count(1)
        self._random = random.Random(seed)
        self.read_devices()
        self.after(TICK_SECONDS, self._tick)

    def add(self, *engines: Engine, model: str = "m", **settings: Any) -> list[int]:
        """Unless `settings` has another `prior`, each is described truly."""
        return self.add_specs([self.spec(engine, model, **settings) for engine in engines])

    def spec(self, engine: Engine, model: str = "m", **settings: Any) -> ReplicaSpec:
        self.engines.append(engine)
        prior = Prior(
            speed=engine.speed,
            prompt_speed=engine.prompt_speed,
            stated=True,
            start_seconds=engine.start_seconds,
        )
        id = len(self.engines) - 1
        return replace(
            ReplicaSpec(id=id, model=model, name=engine.name, fit=engine.fit, prior=prior),
            **settings,
        )

    def add_specs(self, specs: Sequence[ReplicaSpec]) -> list[int]:
        self.apply(self.scheduler.add(specs, self.now))
        return [spec.id for spec in specs]

    def send(
        self,
        tokens: int = 128,
        then: Callable[[], None] | None = None,
        *,
        model: str = "m",
        prompt_tokens: int = 64,
        shared_tokens: int | None = None,
        speedup: float = 1.0,
        **fields: Any,
    ) -> Answer:
        """Without `shared_tokens`, the prompt begins with all of its conversation so far."""
        request = Request(id=len(self.answers), model=model, prompt_tokens=prompt_tokens, **fields)
        luck = self._random.lognormvariate(0, NOISE)
        answer = Answer(request, tokens, self.now, then, speedup, luck)
        self.answers.append(answer)
        if request.conversation is not None and shared_tokens is not None:
            for cache in self._caches.values():
                cache.cut(request.conversation, shared_tokens)
        self.apply(self.scheduler.submit(request, self.now))
        return answer

    def after(self, seconds: float, event: Callable[[], None]) -> None:
        heappush(self._timers, (self.now + seconds, next(self._order), event))

    def run(self, seconds: float) -> None:
        until, due = self.now + seconds, attrgetter("next_event_at")
        while True:
            card = min(self.cards.values(), key=due)
            timer_at = self._timers[0][0] if self._timers else math.inf
            self.now = min(until, timer_at, card.next_event_at)
            if card.next_event_at == self.now:
                card.pop_event()()
            elif timer_at == self.now:
                heappop(self._timers)[2]()
            else:
                return

    def read_devices(self) -> None:
        readings = {
            name: MemoryReading(card.total_bytes, max(0, card.free_bytes), card.total_bytes)
            for name, card in self.cards.items()
        }
        self.apply(self.scheduler.observe_devices(readings, self.now))

    def apply(self, effects: Sequence[Effect]) -> None:
        for effect in effects:
            if isinstance(effect, Dispatch):
                self._dispatch(effect)
            elif isinstance(effect, Pause):
                self.after(0, partial(self._pause, effect.request))
            elif isinstance(effect, Reject):
                answer = self.answers[effect.request]
                answer.error, answer.finished_at = effect.error, self.now
                if answer.then:
                    self.after(1.0, answer.then)
            else:
                self.log.append((self.now, effect))
                self._carry_out(effect)

    def _tick(self) -> None:
        if next(self._ticks) % 4 == 0:
            self.read_devices()
        self.apply(self.scheduler.tick(self.now))
        self.after(TICK_SECONDS, self._tick)

    def _carry_out(self, effect: Effect) -> None:
        scheduler = self.scheduler
        match effect:
            case Prepare(id):
                self._report(0, lambda: scheduler.prepared(id, self.now))
            case Start(id) if cause := self.start_failures.get(self.engines[id].name):
                self._report(0.5, lambda: scheduler.failed(id, cause, self.now))
            case Start(id, fit):
                engine = self.engines[id]
                self._running[id] = self.cards[fit.devices[0].name], Batch(engine)
                self._caches[id] = PromptCache(engine.cache_tokens)
                if engine.wake_seconds is not None:
                    scheduler.can_sleep(id, self.now)
                self._bring_up(id, engine.start_seconds)
            case Wake(id):
                self._bring_up(id, self.engines[id].wake_seconds or 0)
            case Stop(id):
                self.after(STOP_SECONDS, lambda: self._hold(id, 0))
                self._report(STOP_SECONDS, lambda: scheduler.stopped(id, self.now))
            case Sleep(id):
                card = self._running[id][0]
                held = {name: SLEEPING_BYTES for name in self.cards if self.cards[name] is card}
                self.after(STOP_SECONDS, lambda: self._hold(id, SLEEPING_BYTES))
                self._report(STOP_SECONDS, lambda: scheduler.slept(id, held, self.now))

    def _bring_up(self, id: int, seconds: float) -> None:
        self._hold(id, int(self.engines[id].gib * GIB))
        assert self._running[id][0].free_bytes >= 0, f"{self.engines[id].name} ran out of memory"
        self._report(seconds, lambda: self.scheduler.started(id, {}, None, self.now))

    def _hold(self, id: int, size: int) -> None:
        self._running[id][0].held[id] = size

    def _report(self, seconds: float, event: Callable[[], list[Effect]]) -> None:
        def report() -> None:
            self.read_devices()
            self.apply(event())

        self.after(seconds, report)

    def _pause(self, request: int) -> None:
        if pause := self._pausers.pop(request, None):
            pause()

    def _dispatch(self, dispatch: Dispatch) -> None:
        answer, id, began = self.answers[dispatch.request], dispatch.replica, self.now
        request, (card, batch) = answer.request, self._running[id]
        answer.engine, answer.replica, answer.reason = batch.engine.name, id, dispatch.reason
        answer.dispatched_at = min(answer.dispatched_at, began)
        prompt_tokens = request.prompt_tokens + answer.written_tokens
        tokens, first_token_at = answer.tokens - answer.written_tokens, math.inf
        # A request of no conversation is still cached, which helps if it is paused.
        cache = self._caches[id]
        key = -1 - request.id if request.conversation is None else request.conversation
        cached = min(prompt_tokens, cache.get(key))

        def sample(output_tokens: int) -> Sample:
            return Sample(
                prompt_tokens=prompt_tokens,
                cached_tokens=cached,
                output_tokens=output_tokens,
                first_token_seconds=first_token_at - began,
                total_seconds=self.now - began,
            )

        def first_token() -> None:
            nonlocal first_token_at
            first_token_at = self.now
            cache.put(key, prompt_tokens)
            answer.first_token_at = min(answer.first_token_at, self.now)

        def pause() -> None:
            written = min(tokens - 1, int(tokens * card.remove(batch, job, self.now)))
            written *= not request.begins_again
            answer.written_tokens += written
            answer.pauses += 1
            so_far = sample(written) if written else None
            if written:
                cache.put(key, prompt_tokens + written)
            self.apply(self.scheduler.paused(request.id, so_far, self.now))

        def finish() -> None:
            answer.finished_at = self.now
            del self._pausers[request.id]
            cache.put(key, prompt_tokens + tokens)
            self.apply(self.scheduler.release(request.id, sample(tokens), self.now))
            if answer.then:
                answer.then()

        read, written = (prompt_tokens - cached) * answer.luck, tokens * answer.luck
        job = Job(read, written, first_token, finish, answer.speedup)
        self._pausers[request.id] = pause
        card.add(batch, job, self.now)
