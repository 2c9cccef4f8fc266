"""One request's way through the gateway: its turns on engines, and its line in the journal."""

import asyncio
import itertools
from time import monotonic
from typing import Self

from engines.errors import EngineError
from engines.messages import Usage
from engines.spec import Feature
from gateway.errors import Code, GatewayError, drop_tracebacks
from gateway.runtime.desk import Desk, Turn
from gateway.runtime.events import Served
from gateway.runtime.job import Job, Route
from gateway.runtime.recovery import Recovery
from gateway.scheduling.types import Request, RequestId, Sample

_request_ids = itertools.count()


class Passage:
    """A context manager. However it is left, the slot is freed and the journal is told."""

    def __init__(self, desk: Desk, job: Job, content: object, max_tokens: int | None) -> None:
        self.usage = Usage(0)
        self._desk = desk
        self._job = job
        self._max_tokens = max_tokens
        self._recovery = recovery = Recovery(desk, job, content)
        self._arrived = monotonic()
        self._wait_seconds = 0.0
        self._first_token_seconds: float | None = None
        self._request: RequestId | None = None
        self._turn: Turn | None = None
        self._turnstile: asyncio.Lock | None = None
        self.tools_dropped = False
        if job.tools_optional:
            recovery.needs |= {Feature.TOOLS}
            if not recovery.able():
                recovery.needs -= {Feature.TOOLS}
                self.tools_dropped = True

    def __enter__(self) -> Self:
        return self

    async def board(self, sent_tokens: int = 0) -> Turn:
        """Wait for a slot. To the next engine, what has been sent already is more prompt."""
        job, quarantine = self._job, self._desk.quarantine
        prompt_tokens = job.prompt_tokens + sent_tokens
        dispatcher, queued = self._desk.dispatcher, monotonic()
        self._recovery.check_record()
        try:
            if self._recovery.deaths:
                patience = dispatcher.scheduler.limits.max_wait_seconds
                line = (job.model.name, job.pin)  # a pinned one may have a restart to wait for
                self._turnstile = await quarantine.line_up(line, patience)
            while True:
                dispatch = await dispatcher.acquire(self._next_request(prompt_tokens))
                replica = dispatcher.replicas.get(dispatch.replica)
                if replica and replica.run and not replica.run.lost.is_set():
                    break
                self._release()  # it died between the dispatch and now
                await asyncio.sleep(0)
        finally:
            self._wait_seconds += monotonic() - queued
        self._recovery.check_length(replica)
        watch = replica.run.stalls.begin(prompt_tokens)
        self._turn = Turn(replica, replica.run, dispatch, watch, monotonic())
        return self._turn

    def answering(self, turn: Turn) -> Route:
        """The engine has produced its first event."""
        turn.first_event = monotonic()
        turn.run.stalls.prompt_read(turn.watch)
        if self._first_token_seconds is None:
            self._first_token_seconds = turn.first_event - self._arrived
        self._leave_turnstile()
        return Route(turn.replica.spec.variant, turn.dispatch.reason, self.tools_dropped)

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
            turn.run.stalls.prompt_timed(read_tokens, sample.first_token_seconds)
        self._release(sample)

    async def recover(
        self, turn: Turn, error: EngineError, *, begun: bool = False, obstacle: str | None = None
    ) -> None:
        """Return if the request may board again, else raise what the client should hear.

        `begun` says that part of the answer has been sent, and `obstacle` why no engine could
        carry on from it.
        """
        drop_tracebacks(error)
        await self._recovery.after(turn, error, begun, obstacle)
        self._release()

    def _next_request(self, prompt_tokens: int) -> Request:
        job, recovery = self._job, self._recovery
        self._request = next(_request_ids)
        return Request(
            id=self._request,
            model=job.model.name,
            prompt_tokens=prompt_tokens,
            max_tokens=self._max_tokens,
            min_context=recovery.min_context,
            needs=recovery.needs,
            adapter=job.model.adapter,
            pin=job.pin,
            avoid=recovery.avoid,
            retry=bool(recovery.avoid),
            conversation=job.conversation,
            side_task=job.side_task,
            priority=job.priority,
            client=job.client,
            size_bytes=job.size_bytes,
        )

    def _release(self, sample: Sample | None = None) -> None:
        if turn := self._turn:
            turn.run.stalls.end(turn.watch)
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
        self._desk.events.publish(
            Served(
                id=job.id,
                model=job.model.name,
                variant=turn.replica.spec.variant if turn else "",
                engine=turn.replica.spec.engine if turn else "",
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
