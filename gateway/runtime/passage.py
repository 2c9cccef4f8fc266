"""One request's way through the gateway: its turns on engines, and what follows a bad one."""

import asyncio
import itertools
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import Self

from engines.errors import ContextOverflow, EngineError, Refused
from engines.messages import Usage
from engines.spec import Feature
from gateway.errors import Code, GatewayError
from gateway.runtime.catalog import Catalog
from gateway.runtime.dispatcher import Dispatcher
from gateway.runtime.health import Health
from gateway.runtime.job import Job, Route
from gateway.runtime.journal import FailedOver, Journal, Served
from gateway.runtime.quarantine import Quarantine
from gateway.runtime.stalls import Attempt
from gateway.runtime.unit import Run, Unit
from gateway.scheduling.effects import Dispatch
from gateway.scheduling.inputs import Request, RequestId, Sample, VariantId

MAX_FAULTS = 3
DEATH_NOTICE_SECONDS = 0.5  # a dying engine's socket closes a moment before its exit is seen

_request_ids = itertools.count()


@dataclass(frozen=True)
class Desk:
    """What every passage shares."""

    catalog: Catalog
    dispatcher: Dispatcher
    health: Health
    journal: Journal
    quarantine: Quarantine


@dataclass(slots=True)
class Turn:
    """A slot on an engine."""

    unit: Unit
    run: Run
    dispatch: Dispatch
    attempt: Attempt
    began: float
    first_event: float | None = None


class Passage:
    """A context manager. However it is left, the slot is freed and the journal is told."""

    def __init__(self, desk: Desk, job: Job, content: object, max_tokens: int | None) -> None:
        self.usage = Usage(0)
        self._desk = desk
        self._job = job
        self._content = content
        self._max_tokens = max_tokens
        self._needs = job.needs
        self._arrived = monotonic()
        self._wait_seconds = 0.0
        self._first_token_seconds: float | None = None
        self._request: RequestId | None = None
        self._turn: Turn | None = None
        self._turnstile: asyncio.Lock | None = None
        self._avoid: frozenset[VariantId] = frozenset()
        self._faults = 0
        self._deaths = 0
        self._overflows: dict[VariantId, ContextOverflow] = {}
        self._min_context = 0
        self.tools_dropped = False
        if job.tools_optional:
            self._needs |= {Feature.TOOLS}
            if not self._able():
                self._needs -= {Feature.TOOLS}
                self.tools_dropped = True

    def __enter__(self) -> Self:
        return self

    async def board(self, sent_tokens: int = 0) -> Turn:
        """Wait for a slot. To the next engine, what has been sent already is more prompt."""
        job, quarantine = self._job, self._desk.quarantine
        prompt_tokens = job.prompt_tokens + sent_tokens
        dispatcher, queued = self._desk.dispatcher, monotonic()
        self._deaths = max(self._deaths, quarantine.check(job.model.name, self._content))
        try:
            if self._deaths:
                patience = dispatcher.scheduler.limits.max_wait_seconds
                line = (job.model.name, job.pin)  # a pinned one may have a restart to wait for
                self._turnstile = await quarantine.line_up(line, patience)
            while True:
                dispatch = await dispatcher.acquire(self._next_request(prompt_tokens))
                unit = dispatcher.units.get(dispatch.variant)
                if unit and unit.run and not unit.run.lost.is_set():
                    break
                self._release()  # it died between the dispatch and now
                await asyncio.sleep(0)
        finally:
            self._wait_seconds += monotonic() - queued
        if overflow := self._overflows.get(unit.id):
            raise _too_long(overflow)
        attempt = unit.run.pulse.begin(prompt_tokens)
        self._turn = Turn(unit, unit.run, dispatch, attempt, monotonic())
        return self._turn

    def answering(self, turn: Turn) -> Route:
        """The engine has produced its first event."""
        turn.first_event = monotonic()
        turn.run.pulse.prompt_read(turn.attempt)
        if self._first_token_seconds is None:
            self._first_token_seconds = turn.first_event - self._arrived
        self._leave_turnstile()
        return Route(turn.unit.spec.variant, turn.dispatch.reason, self.tools_dropped)

    def succeeded(self, turn: Turn, usage: Usage | None) -> None:
        """`usage` is the engine's own for this turn; without it, the turn teaches nothing."""
        turn.run.faults_in_a_row = 0
        sample = None
        if usage and turn.first_event:
            sample = Sample(
                prompt_tokens=usage.prompt_tokens,
                cached_tokens=usage.cached_tokens,
                output_tokens=usage.completion_tokens,
                first_token_seconds=turn.first_event - turn.began,
                total_seconds=monotonic() - turn.began,
            )
            read_tokens = usage.prompt_tokens - usage.cached_tokens
            turn.run.pulse.prompt_timed(read_tokens, sample.first_token_seconds)
        self._release(sample)

    async def recover(
        self, turn: Turn, error: EngineError, *, begun: bool = False, obstacle: str | None = None
    ) -> None:
        """Return if the request may board again, else raise what the client should hear.

        `begun` says that part of the answer has been sent, and `obstacle` why no engine could
        carry on from it.
        """
        self._avoid |= {turn.unit.id}
        if isinstance(error, ContextOverflow):
            self._overflowed(turn, error)
        elif isinstance(error, Refused):
            raise GatewayError(Code.INVALID_REQUEST, str(error))
        else:
            await self._faulted(turn, error, begun, obstacle)
        self._release()

    def _overflowed(self, turn: Turn, error: ContextOverflow) -> None:
        error.context = error.context or turn.unit.context
        self._overflows[turn.unit.id] = error
        self._min_context = max(error.prompt_tokens or 0, error.context or 0) + 1
        untried = (unit.context for unit in self._able() if unit.id not in self._overflows)
        if not any(context is None or context >= self._min_context for context in untried):
            raise _too_long(error)

    async def _faulted(
        self, turn: Turn, error: EngineError, begun: bool, obstacle: str | None
    ) -> None:
        run, spec = turn.run, turn.unit.spec
        # The slot is kept meanwhile, so that nothing more is sent to an engine that may be dead.
        with suppress(TimeoutError):
            await asyncio.wait_for(run.lost.wait(), DEATH_NOTICE_SECONDS)
        self._faults += 1
        self._deaths += run.lost.is_set()
        cause = run.cause or str(error)
        if not run.lost.is_set():
            self._desk.health.note_fault(turn.unit, run)
        elif self._deaths >= MAX_FAULTS or (
            self._deaths > 1 and (run.aboard == 1 or not turn.first_event)
        ):
            self._desk.quarantine.remember(spec.model, self._content, self._deaths, guilty=True)
            raise _failed(turn, cause, f"engines have died {self._deaths} times on it", None)

        if begun:
            self._needs |= {Feature.CONTINUATION}
            obstacle = obstacle or (None if self._able() else "no variant can continue an answer")
        if self._faults >= MAX_FAULTS:
            obstacle = f"it has failed {self._faults} times"
        if obstacle:
            if self._deaths:
                self._desk.quarantine.remember(
                    spec.model, self._content, self._deaths, guilty=False
                )
            raise _failed(turn, cause, obstacle, retry_seconds=1.0)
        self._desk.journal.write(
            FailedOver(
                id=self._job.id,
                model=spec.model,
                variant=spec.variant,
                engine=spec.engine,
                continued=begun,
                cause=cause,
            )
        )

    def _able(self) -> list[Unit]:
        lineup = self._desk.catalog.lineups.get(self._job.model.name)
        candidates = lineup.candidates(self._job.pin) if lineup else []
        return [unit for unit in candidates if self._needs <= unit.blueprint.features]

    def _next_request(self, prompt_tokens: int) -> Request:
        job = self._job
        self._request = next(_request_ids)
        return Request(
            id=self._request,
            model=job.model.name,
            prompt_tokens=prompt_tokens,
            max_tokens=self._max_tokens,
            min_context=self._min_context,
            needs=self._needs,
            adapter=job.model.adapter,
            pin=job.pin,
            avoid=self._avoid,
            retry=bool(self._avoid),
            conversation=job.conversation,
            side_task=job.side_task,
            priority=job.priority,
            client=job.client,
            size_bytes=job.size_bytes,
        )

    def _release(self, sample: Sample | None = None) -> None:
        if turn := self._turn:
            turn.run.pulse.end(turn.attempt)
        if (request := self._request) is not None:
            self._request = None
            self._desk.dispatcher.release(request, sample)
        self._leave_turnstile()

    def _leave_turnstile(self) -> None:
        if self._turnstile:
            self._turnstile.release()
            self._turnstile = None

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._release()
        job, turn = self._job, self._turn
        self._desk.journal.write(
            Served(
                id=job.id,
                model=job.model.name,
                variant=turn.unit.spec.variant if turn else "",
                engine=turn.unit.spec.engine if turn else "",
                reason=turn.dispatch.reason if turn else None,
                outcome=_outcome(error),
                cause=_cause(error),
                client=job.client,
                prompt_tokens=self.usage.prompt_tokens,
                cached_tokens=self.usage.cached_tokens,
                output_tokens=self.usage.completion_tokens,
                wait_seconds=self._wait_seconds,
                first_token_seconds=self._first_token_seconds,
                total_seconds=monotonic() - self._arrived,
                predicted_seconds=turn.dispatch.predicted_seconds if turn else None,
                tools_dropped=self.tools_dropped,
            )
        )


def _outcome(error: BaseException | None) -> str:
    if error is None:
        return "ok"
    if isinstance(error, GatewayError):
        return error.code
    return Code.INTERNAL_ERROR if isinstance(error, Exception) else "cancelled"


def _cause(error: BaseException | None) -> str:
    theirs = (Code.INVALID_REQUEST, Code.CONTEXT_LENGTH_EXCEEDED)
    return error.message if isinstance(error, GatewayError) and error.code not in theirs else ""


def _failed(turn: Turn, cause: str, obstacle: str, retry_seconds: float | None) -> GatewayError:
    message = (
        f"The variant `{turn.unit.spec.variant}` failed, and the request could not be moved to "
        f"another because {obstacle}. {cause}"
    )
    return GatewayError(Code.ENGINE_UNAVAILABLE, message, retry_seconds=retry_seconds)


def _too_long(error: ContextOverflow) -> GatewayError:
    if error.context is None:
        return GatewayError(Code.CONTEXT_LENGTH_EXCEEDED, str(error))
    length = f"has {error.prompt_tokens}" if error.prompt_tokens else "has more"
    return GatewayError(
        Code.CONTEXT_LENGTH_EXCEEDED,
        f"This model's maximum context length is {error.context} tokens, and the prompt {length}. "
        "Shorten the prompt, or raise `context` for one of the model's variants.",
    )
