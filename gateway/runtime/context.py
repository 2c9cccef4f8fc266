"""One request in flight: its slot, its attempts and pauses, and the record of how it went."""

import asyncio
import itertools
from collections.abc import Callable
from time import monotonic
from typing import Self
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from engines.errors import ContextOverflow, EngineError
from engines.messages import (
    Embeddings,
    Generation,
    Ranking,
    Usage,
)
from engines.spec import Feature
from engines.truncation import Truncator
from gateway.config.schema import Config
from gateway.errors import Code, GatewayError, drop_tracebacks
from gateway.runtime import batches
from gateway.runtime.dispatcher import Dispatcher
from gateway.runtime.events import EventBus, Served
from gateway.runtime.failover import Failover
from gateway.runtime.pauses import (
    PendingPause,
    can_go_on,
    paused_event,
    resumed_event,
    sample_of,
)
from gateway.runtime.prompts import Prompter, PromptRules
from gateway.runtime.quota import CUT_SHORT, Meter
from gateway.runtime.replica import EngineRun
from gateway.runtime.request import Answer, Attempt, Job, Route
from gateway.scheduling.types import Reason, Request, RequestId, Role, Sample, Why

SEEDED = Reason(Why.PINNED, "a seeded answer keeps its variant")

_request_ids = itertools.count()
_rules: WeakKeyDictionary[EngineRun, PromptRules] = WeakKeyDictionary()


class RequestContext:
    """One request in flight. However its `with` ends, the slot is freed and `Served` published."""

    def __init__(
        self,
        job: Job,
        max_tokens: int | None,
        failover: Failover,
        dispatcher: Dispatcher,
        events: EventBus,
        config: Callable[[], Config],
    ) -> None:
        self.usage = Usage(0)
        self.answer: Answer | None = None
        """Set if it is a generation."""
        self.meter: Meter | None = None
        """Set if it is charged to a quota."""
        self._job, self._max_tokens, self._failover = job, max_tokens, failover
        self._dispatcher, self._events, self._config = dispatcher, events, config
        self._arrived = monotonic()
        self._wait_seconds = 0.0
        self._part_tokens = self._batch_bytes = 0
        self._first_token_seconds: float | None = None
        self._prompt_seconds = 0.0
        self._request: RequestId | None = None
        self._attempt: Attempt | None = None
        self._prompter: Prompter | None = None
        self._pausing: asyncio.Task[None] | None = None
        self._paused_sample: Sample | None = None
        self._sent_tokens = 0
        self._wants: frozenset[Feature] = frozenset()
        if job.tools_optional or job.outline.media:
            self._weigh_wants(job.wants)

    def __enter__(self) -> Self:
        return self

    async def acquire(self, sent_tokens: int = 0) -> Attempt:
        """Wait for a slot. After a failover or a pause, the tokens already sent count as prompt."""
        prompt_tokens, queued = self._job.prompt_tokens + sent_tokens, monotonic()
        self._sent_tokens = sent_tokens
        try:
            if self._request is None:
                await self._failover.enter_quarantine()
            while True:
                if self._request is None:
                    request = self._next_request(prompt_tokens)
                    dispatch = await self._dispatcher.acquire(request, self._pause)
                else:
                    dispatch = await self._dispatcher.resume(self._request, self._paused_sample)
                replica = self._dispatcher.replicas.get(dispatch.replica)
                if replica and replica.run and not replica.run.lost.is_set():
                    break
                self._release()  # it died between the dispatch and now
                await asyncio.sleep(0)
        finally:
            self._wait_seconds += monotonic() - queued
        self._failover.check_refused(replica.id)
        if self.meter:
            self.meter.start()
        answer = self.answer
        if answer and answer.continuable and Feature.CONTINUATION not in replica.resolved.features:
            self._cannot_continue(answer, dispatch.request)
        media = bool(self._job.outline.media) and Feature.VISION in replica.resolved.features
        watch = replica.run.stalls.begin(self._part_tokens or prompt_tokens, media=media)
        if self._failover.pin != self._job.pin:
            dispatch = replace(dispatch, reason=SEEDED)
        self._attempt = Attempt(replica, replica.run, dispatch, watch, monotonic())
        return self._attempt

    async def prompter(self, attempt: Attempt, request: Generation | None) -> Prompter:
        """What fits prompts to the attempt's engine. An encoder has no `request`."""
        run, job = attempt.run, self._job
        rules = _rules.get(run) or _rules.setdefault(run, PromptRules())
        prompter = Prompter(run.instance, rules, job, attempt.replica.resolved.features)
        self._prompter = prompter
        if not prompter.is_ready(request):
            await attempt.watch.wait(prompter.learn(request))
            attempt.began = monotonic()  # Or the scheduler would think the engine slow.
        return prompter

    def begin_part(self, tokens: int, held_bytes: int) -> None:
        """The next attempt is at this part of a batch, whose results will take `held_bytes`."""
        self._failover.begin_part()
        most_bytes = self._config().limits.max_queued_bytes  # so that it can at least wait alone
        self._part_tokens = tokens
        self._batch_bytes = min(self._job.size_bytes + held_bytes, most_bytes)

    def end_part(self, route: Route, answer: Embeddings | Ranking) -> batches.Answered:
        assert self._attempt
        self.usage = Usage(self.usage.prompt_tokens + answer.usage.prompt_tokens)
        return batches.Answered(
            answer, route, self._attempt.replica, monotonic() - self._attempt.began
        )

    def cutting(self, prompter: Prompter) -> Prompter | Truncator:
        """It cuts a long input if the client has asked for that."""
        if self._job.truncation is None or self._attempt is None:
            return prompter
        longest = self._dispatcher.scheduler.max_context(self._attempt.replica.id)
        may_grow = longest != self.context_of(self._attempt)
        return Truncator(prompter, self._job.truncation, longest, may_grow=may_grow)

    def check_room(self, attempt: Attempt, answer: Answer, usage: Usage | None) -> None:
        """Raise `ContextOverflow` if a lowered context has cut the answer, and it can go on."""
        context, transcript = self.context_of(attempt), answer.transcript
        # Engines keep a token or two of the context for themselves.
        filled = usage and context and usage.prompt_tokens + usage.completion_tokens >= context - 2
        if not (usage and filled and transcript.has_budget_after(usage)):
            return
        if context == self._dispatcher.scheduler.max_context(attempt.replica.id):
            return
        continues = answer.continuable and self._config().server.continue_streams
        if transcript.obstacle or not continues:
            if not answer.restartable:
                return
            transcript.clear()
        raise ContextOverflow("The answer has filled the context.", context=context)

    @property
    def has_overflowed(self) -> bool:
        return self._failover.min_context > 0

    def context_of(self, attempt: Attempt) -> int | None:
        return self._dispatcher.scheduler.context(attempt.replica.id)

    def answering(self, attempt: Attempt) -> Route:
        """Call when the engine has produced its first event."""
        attempt.first_event = monotonic()
        attempt.run.stalls.prompt_read(attempt.watch)
        if self._first_token_seconds is None:
            self._first_token_seconds = attempt.first_event - self._arrived
            self._prompt_seconds = attempt.first_event - attempt.began
        self._failover.leave_quarantine()
        if self.answer and self.answer.paused_at:
            self._events.publish(resumed_event(self._job, self.answer, attempt))
            self.answer.paused_at = None
        assert self._prompter is not None
        return Route(
            attempt.replica.spec.variant,
            attempt.dispatch.reason,
            self._prompter.tools_dropped,
            self._prompter.replaced,
            self._arrived + self._first_token_seconds,
            self._prompt_seconds,
        )

    def succeeded(self, attempt: Attempt, usage: Usage | None) -> None:
        """`usage` is the engine's own count. Without it, the scheduler learns no speed."""
        attempt.run.faults_in_a_row = 0
        sample = None
        if usage and attempt.first_event:
            sample = Sample(
                prompt_tokens=usage.prompt_tokens,
                cached_tokens=usage.cached_tokens,
                output_tokens=usage.completion_tokens,
                first_token_seconds=attempt.first_event - attempt.began,
                total_seconds=monotonic() - attempt.began,
            )
            read_tokens = usage.prompt_tokens - usage.cached_tokens
            attempt.run.stalls.prompt_timed(read_tokens, sample.first_token_seconds)
        self._release(sample)

    async def failed(
        self, attempt: Attempt, error: EngineError, begun: bool = False, obstacle: str | None = None
    ) -> None:
        """Free the slot if the request may try again, else raise the error for the client."""
        drop_tracebacks(error)
        if begun:
            self._failover.follow(attempt.replica, self._wants)
        await self._failover.failed(attempt, error, begun, obstacle)
        self._release()

    def paused(self, answer: Answer, attempt: Attempt) -> None:
        """The attempt has ended for a pause. The next `acquire` gives up its slot."""
        if self._request is None:
            return  # That was done while it waited for its client.
        transcript = answer.transcript
        if answer.restartable and answer.begins_again:
            transcript.clear()
        if transcript.tokens:
            self._failover.follow(attempt.replica, self._wants)
        self._failover.stay_if_seeded(attempt.replica)
        answer.paused_on, answer.paused_at = attempt.replica, monotonic()
        answer.longest_context = max(answer.longest_context, self.context_of(attempt) or 0)
        self._paused_sample = sample_of(answer, attempt, self._sent_tokens)
        self._events.publish(paused_event(self._job, answer, attempt))
        self._end_attempt()

    def _pause(self, reason: Reason) -> None:
        self._pausing = asyncio.create_task(self._take_off_engine(reason))

    async def _take_off_engine(self, reason: Reason) -> None:
        answer, attempt, prompter = self.answer, self._attempt, self._prompter
        assert answer and attempt
        transcript = answer.transcript
        keeps_text = bool(attempt.first_event and transcript.tokens) and not (
            answer.restartable and answer.begins_again
        )
        if not self._config().server.continue_streams or (
            keeps_text and not (prompter and await can_go_on(transcript, prompter))
        ):
            self._cannot_continue(answer, attempt.dispatch.request)
        elif await PendingPause(reason, transcript).stop(attempt, keeps_text=keeps_text):
            # No slot is kept for a client that is not reading. It queues again once it is.
            self.paused(answer, attempt)
            self._release()

    def _cannot_continue(self, answer: Answer, request: RequestId) -> None:
        answer.continuable = False
        self._dispatcher.scheduler.cannot_continue(request, begins_again=self._is_pausable(answer))

    def _is_pausable(self, answer: Answer) -> bool:
        return (answer.continuable or answer.restartable) and self._config().server.continue_streams

    def _weigh_wants(self, wants: frozenset[Feature]) -> None:
        """With no fallback to keep the prompt from, it waits for a variant that has them."""
        failover, replicas = self._failover, self._dispatcher.replicas
        failover.needs -= wants
        if any(replicas[id].role is Role.FALLBACK for id in failover.eligible(failover.needs)):
            self._wants = wants
            return
        for want in sorted(wants):
            if failover.eligible(failover.needs | {want}):
                failover.needs |= {want}

    def _next_request(self, prompt_tokens: int) -> Request:
        job, failover, answer = self._job, self._failover, self.answer
        resumed = answer is not None and answer.paused_on is not None
        self._request = next(_request_ids)
        return Request(
            id=self._request,
            model=job.model.name,
            prompt_tokens=prompt_tokens,
            max_tokens=self._max_tokens,
            min_context=failover.min_context,
            needs=failover.needs,
            wants=self._wants,
            adapter=job.model.adapter,
            pin=failover.pin,
            avoid=failover.avoid,
            retry=resumed or bool(failover.avoid),
            pausable=answer is not None and self._is_pausable(answer),
            begins_again=answer is not None and answer.begins_again,
            seeded=job.seeded,
            resumed=resumed,
            conversation=job.conversation,
            prefixes=job.prefixes,
            side_task=job.side_task,
            priority=job.priority,
            client=job.client,
            size_bytes=max(job.size_bytes, self._batch_bytes),
        )

    def _end_attempt(self) -> None:
        if attempt := self._attempt:
            attempt.run.stalls.end(attempt.watch)
        if pausing := self._pausing:
            self._pausing = None
            pausing.cancel()
        self._failover.leave_quarantine()

    def _release(self, sample: Sample | None = None) -> None:
        self._end_attempt()
        if (request := self._request) is not None:
            self._request = None
            self._dispatcher.release(request, sample)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._release()
        job, attempt, meter = self._job, self._attempt, self.meter
        cause = error.for_log if isinstance(error, GatewayError) else ""
        if error and attempt and self._part_tokens:  # A batch costs the parts that it got to.
            self.usage = Usage(self.usage.prompt_tokens + self._part_tokens)
        elif meter and (error or meter.cut_short):
            self.usage, cause = meter.usage, cause if error else CUT_SHORT
        served = Served(
            id=job.id,
            trace_id=job.trace_id,
            model=job.model.name,
            variant=attempt.replica.spec.variant if attempt else "",
            engine=attempt.replica.spec.engine if attempt else "",
            reason=attempt.dispatch.reason if attempt else None,
            outcome=_outcome(error),
            cause=cause,
            client=job.client,
            prompt_tokens=self.usage.prompt_tokens,
            cached_tokens=self.usage.cached_tokens,
            output_tokens=self.usage.completion_tokens,
            wait_seconds=self._wait_seconds,
            first_token_seconds=self._first_token_seconds,
            total_seconds=monotonic() - self._arrived,
            predicted_seconds=attempt.dispatch.predicted_seconds if attempt else None,
            tools_dropped=self._prompter is not None and self._prompter.tools_dropped,
        )
        if meter:
            meter.settle(served)
        self._events.publish(served)
        if job.model.granted_as and isinstance(error, GatewayError):
            raise job.model.concealed_in(error) from None


def _outcome(error: BaseException | None) -> str:
    if error is None:
        return "ok"
    if isinstance(error, GatewayError):
        return error.code
    return Code.INTERNAL_ERROR if isinstance(error, Exception) else "cancelled"
