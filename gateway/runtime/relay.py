"""Carries a request to an engine and its answer back, across as many engines as that takes."""

from collections.abc import Awaitable, Callable, Coroutine, Sequence
from functools import partial
from typing import Any, TypeAlias, TypeVar

from msgspec.structs import replace

from engines.constraints.checked import checked
from engines.errors import ContextOverflow, EngineError, Outage
from engines.messages import (
    Delta,
    Embeddings,
    Finish,
    Generation,
    Ranking,
    Tokenization,
    Tokens,
)
from engines.spec import Feature
from engines.transcript import Events, Transcript, is_continuable
from gateway.config.schema import Config
from gateway.errors import Code, GatewayError, drop_tracebacks
from gateway.runtime import batches
from gateway.runtime.context import RequestContext
from gateway.runtime.dispatcher import Dispatcher
from gateway.runtime.events import EventBus
from gateway.runtime.failover import CannotContinue, Failover, Quarantine
from gateway.runtime.health import HealthMonitor
from gateway.runtime.pauses import (
    PauseReached,
    rest_of,
)
from gateway.runtime.prompts import Prompter
from gateway.runtime.quota import Meter, QuotaSpent, batch_tokens
from gateway.runtime.request import Answer, Attempt, Job, Route

T = TypeVar("T")

Emit: TypeAlias = Callable[[Route | Delta], Awaitable[None]]
"""Takes an answer's events. Nothing more is read from the engine until it returns."""


class Relay:
    def __init__(
        self,
        dispatcher: Dispatcher,
        health: HealthMonitor,
        events: EventBus,
        config: Callable[[], Config],
    ) -> None:
        self._dispatcher, self._health, self._events = dispatcher, health, events
        self._config = config
        self._quarantine = Quarantine()

    def stream(self, job: Job, request: Generation, emit: Emit) -> Coroutine[Any, Any, Finish]:
        """Emit a `Route` and then the deltas, and likewise after each failover or pause."""
        return self._answer(job, _new_answer(job, request, restartable=False), emit)

    async def complete(self, job: Job, request: Generation) -> tuple[Route, list[Delta], Finish]:
        answer = _new_answer(job, request, restartable=True)
        routes: list[Route] = []
        deltas: list[Delta] = []

        async def collect(event: Route | Delta) -> None:
            if isinstance(event, Delta):
                deltas.append(event)
                return
            routes.append(event)
            if not answer.transcript.tokens:
                deltas.clear()

        finish = await self._answer(job, answer, collect)
        return routes[-1], deltas, finish

    async def _answer(self, job: Job, answer: Answer, emit: Emit) -> Finish:
        transcript = answer.transcript
        request = transcript.request
        with self._context(job, request, request.body.get("max_tokens")) as context:
            context.answer = answer
            if job.quota:
                context.meter = Meter(job.quota, job.prompt_tokens)
                transcript.request = replace(request, early_usage=True)
                emit = context.meter.counting(emit)
            try:
                while True:
                    attempt = await context.acquire(transcript.tokens)
                    replayed = answer.seeded and transcript.tokens  # Its timing would mislead.
                    try:
                        finish = await _generate(context, attempt, answer, emit)
                    except PauseReached as pause:
                        drop_tracebacks(pause)
                        context.paused(answer, attempt)
                    except EngineError as error:
                        goes_elsewhere = isinstance(error, ContextOverflow | CannotContinue)
                        if answer.restartable and (answer.begins_again or not goes_elsewhere):
                            transcript.clear()
                        begun = transcript.tokens > 0
                        obstacle = self._obstacle(transcript) if begun else None
                        await context.failed(attempt, error, begun, obstacle)
                    else:
                        context.succeeded(attempt, None if replayed else finish.usage)
                        return transcript.settle(finish)
            except QuotaSpent as spent:
                return Finish("length", spent.usage)
            except GatewayError as error:
                no_room = error.code is Code.CONTEXT_LENGTH_EXCEEDED or (
                    error.code is Code.INSUFFICIENT_MEMORY and context.has_overflowed
                )
                if not (no_room and transcript.tokens):
                    raise
                return transcript.settle(Finish("length"))  # The answer has filled every context.
            finally:
                context.usage = transcript.usage

    async def embed(self, job: Job, inputs: Sequence[str | list[int]]) -> tuple[Route, Embeddings]:
        with self._context(job, inputs, max_tokens=1) as context:
            if job.quota:
                lengths = [len(each) for each in inputs]
                context.meter = Meter(job.quota, batch_tokens(job.prompt_tokens, lengths))
            return await batches.embed(partial(_call_part, context), inputs)

    async def rerank(self, job: Job, query: str, documents: Sequence[str]) -> tuple[Route, Ranking]:
        with self._context(job, (query, documents), max_tokens=1) as context:
            if job.quota:
                lengths = [len(query) + len(each) for each in documents]
                context.meter = Meter(job.quota, batch_tokens(job.prompt_tokens, lengths))
            return await batches.rerank(partial(_call_part, context), query, documents)

    async def count_tokens(self, job: Job, request: Generation) -> tuple[Route, int | None]:
        with self._context(job, request, max_tokens=1) as context:
            return await _call(context, lambda engine: engine.count_tokens(request), request)

    async def tokenize(
        self, job: Job, asked: Tokenization, *, literal: bool
    ) -> tuple[Route, Tokens]:
        with self._context(job, asked, max_tokens=1) as context:
            return await _call(context, lambda e: e.tokenize(asked, literal=literal), asked.request)

    async def detokenize(self, job: Job, ids: list[int]) -> tuple[Route, str]:
        with self._context(job, ids, max_tokens=1) as context:
            return await _call(context, lambda engine: engine.detokenize(ids))

    def _context(self, job: Job, content: object, max_tokens: int | None) -> RequestContext:
        scheduler, events = self._dispatcher.scheduler, self._events
        failover = Failover(job, content, scheduler, self._health, self._quarantine, events)
        return RequestContext(job, max_tokens, failover, self._dispatcher, events, self._config)

    def _obstacle(self, transcript: Transcript) -> str | None:
        allowed = self._config().server.continue_streams
        return transcript.obstacle if allowed else "server.continue_streams is off"


def _new_answer(job: Job, request: Generation, *, restartable: bool) -> Answer:
    # A stated limit on the prompt's length would count the answer so far, and cut more for it.
    limited = job.truncation and job.truncation.prompt_tokens
    able = Feature.CONTINUATION in job.model.features and is_continuable(request) and not limited
    return Answer(Transcript(request, job.prompt_tokens), restartable, job.seeded, able)


async def _generate(
    context: RequestContext, attempt: Attempt, answer: Answer, emit: Emit
) -> Finish:
    """Relay what one engine writes of the answer. Every token passes through this loop."""
    transcript, watch, replica = answer.transcript, attempt.watch, attempt.replica
    request = transcript.request
    engine = await context.prompter(attempt, request)
    generate: Callable[[Generation], Events] = context.cutting(engine).generate
    if request.constraint or request.strict_tools:
        generate = partial(checked, generate, working=watch.listen)
    if transcript.tokens:
        events = rest_of(answer, attempt, engine, generate, context.context_of(attempt))
    else:
        events = generate(request)
    attempt.events = events
    with watch:
        try:
            async for event in events:
                watch.waiting_since = None  # An engine that waits for the client has not stalled.
                if attempt.needs_attention:
                    attempt.needs_attention = attempt.pause is not None
                    if attempt.first_event is None:
                        await emit(context.answering(attempt))
                    if attempt.pause:
                        attempt.pause.check(event)
                if not isinstance(event, Delta):
                    watch.heard()
                    if event.reason == "length":
                        context.check_room(attempt, answer, event.usage)
                    return event
                transcript.add(event)
                replica.output_tokens += 1
                await emit(event)
                watch.listen()
        finally:
            attempt.events = None
            await events.aclose()
    if attempt.pause and attempt.pause.reached:
        raise PauseReached
    raise Outage("The engine's stream ended before its answer did.")


async def _call(
    context: RequestContext,
    ask: Callable[[Prompter], Awaitable[T]],
    request: Generation | None = None,
) -> tuple[Route, T]:
    """Relay a request whose answer comes in one piece."""
    while True:
        attempt = await context.acquire()
        try:
            engine = await context.prompter(attempt, request)
            answer = await attempt.watch.wait(ask(engine))
        except EngineError as error:
            await context.failed(attempt, error)
            continue
        route = context.answering(attempt)
        context.succeeded(attempt, None)
        return route, answer


async def _call_part(
    context: RequestContext, ask: batches.Ask, tokens: int, held_bytes: int
) -> batches.Answered:
    context.begin_part(tokens, held_bytes)
    route, answer = await _call(context, lambda engine: ask(context.cutting(engine)))
    return context.end_part(route, answer)
