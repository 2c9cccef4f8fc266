"""Watches running engines for crashes, stalls and repeated errors, and polls their metrics.

There is no timer per token. Each request notes when it began to wait, and a periodic check
interrupts those that have waited too long, allowing for the time that long prompts take.
"""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import TypeVar

from engines.errors import Fault, Outage, Refused, StartFailed
from gateway.config.schema import Config
from gateway.errors import GatewayError
from gateway.runtime.dispatcher import Dispatcher
from gateway.runtime.events import EventBus
from gateway.runtime.replica import EngineRun, Replica
from gateway.runtime.tasks import Tasks
from gateway.scheduling.types import Reason, State, Why

T = TypeVar("T")

SHORT_PROMPT_TOKENS = 256  # read within any sensible timeout, and too few to time a speed by
UNMEASURED_PROMPT_SPEED = 2.0  # tokens a second: a 70B model that runs wholly on the CPU
PROMPT_SPEED_MARGIN = 4  # attention slows as a prompt grows, and lengths are only estimates
MEDIA_SECONDS = 600.0  # a small model on a CPU cuts one image into tiles that take 150 s
FAULTS_BEFORE_A_PROBE = 3
TRUSTED_TIMEOUTS = 5
METRICS_SECONDS = 2.0  # llama-server answers between batches, which a long prompt makes slow


class Watch:
    """Times one request's waits for an engine. Inside `with`, a wait can be interrupted."""

    def __init__(self, detector: "StallDetector", prompt_tokens: int, media: bool) -> None:
        self._detector = detector
        self.prompt_tokens, self.media = prompt_tokens, media
        self.reading_prompt = True
        self.began = monotonic()
        self.waiting_since: float | None = None
        """`None` while the request waits for its client, not for the engine."""
        self._task: asyncio.Task[object] | None = None
        self._error: Exception | None = None

    def __enter__(self) -> None:
        self._task, self.waiting_since = asyncio.current_task(), monotonic()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        task, self._task, self.waiting_since = self._task, None, None
        if isinstance(error, Refused):
            self.heard()
        elif self._error and kind is asyncio.CancelledError and task and task.uncancel() == 0:
            raise self._error from None

    def listen(self) -> None:
        """The client has taken the engine's latest event, so the wait for the next begins."""
        if self._detector.aborted:
            raise self._detector.aborted
        self._detector.last_event = self.waiting_since = monotonic()

    def heard(self) -> None:
        self._detector.last_event, self.waiting_since = monotonic(), None

    async def wait(self, engine: Awaitable[T]) -> T:
        """Await the engine, in a way that can be interrupted."""
        with self:
            answer = await engine
        self.heard()
        return answer

    def interrupt(self, error: Exception) -> None:
        """Raise `error` from the wait in progress, if there is one."""
        if self._task and self.waiting_since is not None and self._error is None:
            self._error = error
            self._task.cancel()


class StallDetector:
    """Tells an engine that has hung from one that is reading a long prompt."""

    def __init__(self) -> None:
        self.watches: set[Watch] = set()
        self.last_event = 0.0
        self.aborted: Exception | None = None
        self._last_prompt_read = 0.0
        self._first_unanswered = 0.0
        self._withheld_tokens = 0
        self._prompt_speed: float | None = None

    def begin(self, prompt_tokens: int, *, media: bool = False) -> Watch:
        self.watches.add(watch := Watch(self, prompt_tokens, media))
        return watch

    def end(self, watch: Watch) -> None:
        if self._first_unanswered <= self.last_event < watch.began:
            self._first_unanswered = watch.began
        self.prompt_read(watch)
        self.watches.discard(watch)

    def interrupt_all(self, error: Exception) -> None:
        for watch in self.watches:
            watch.interrupt(error)

    def abort(self, error: Exception) -> None:
        """Interrupt every request: now if it waits for the engine, or else when it next does."""
        self.aborted = error
        self.interrupt_all(error)

    def prompt_read(self, watch: Watch) -> None:
        """A long prompt holds up the other requests, so their timeouts restart after it."""
        if watch.reading_prompt and (watch.media or watch.prompt_tokens > SHORT_PROMPT_TOKENS):
            self._last_prompt_read = monotonic()
        watch.reading_prompt = False

    def withheld(self, tokens: int) -> None:
        """Take the engine's count of tokens written but not streamed. A rise is progress."""
        if tokens > self._withheld_tokens:
            self._withheld_tokens = tokens
            self.last_event = self._last_prompt_read = monotonic()

    def prompt_timed(self, tokens: int, seconds: float) -> None:
        if tokens >= SHORT_PROMPT_TOKENS and seconds > 0:
            self._prompt_speed = min(tokens / seconds, self._prompt_speed or float("inf"))

    def needs_probe(self, timeout_seconds: float) -> bool:
        """True if it has long been silent, but each client left before it was overdue."""
        return self.last_event < self._first_unanswered < monotonic() - timeout_seconds

    def overdue(self, timeout_seconds: float) -> list[Watch]:
        """A prompt can hold up every answer, so each timeout is extended for unread prompts."""
        unread = sum(
            max(0, watch.prompt_tokens - SHORT_PROMPT_TOKENS)
            for watch in self.watches
            if watch.reading_prompt
        )
        speed = self._prompt_speed
        seconds = (
            unread * PROMPT_SPEED_MARGIN / speed if speed else unread / UNMEASURED_PROMPT_SPEED
        )
        seconds += MEDIA_SECONDS * any(w.media and w.reading_prompt for w in self.watches)
        cutoff = monotonic() - timeout_seconds - seconds
        if self._last_prompt_read > cutoff:
            return []
        return [w for w in self.watches if w.waiting_since and w.waiting_since < cutoff]


class HealthMonitor:
    def __init__(
        self, dispatcher: Dispatcher, events: EventBus, tasks: Tasks, config: Callable[[], Config]
    ) -> None:
        self._dispatcher = dispatcher
        self._scheduler = dispatcher.scheduler
        self._events = events
        self._tasks = tasks
        self._config = config
        self._probing: set[EngineRun] = set()

    async def watch_exit(self, replica: Replica, run: EngineRun) -> None:
        self._mark_lost(replica, run, await run.instance.wait())

    def check_stalls(self) -> None:
        timeout_seconds = self._config().limits.stall_timeout
        cause = f"It produced nothing for over {timeout_seconds:g} s (limits.stall_timeout)."
        for replica, run in self._serving():
            if run.stalls.needs_probe(timeout_seconds):
                self._suspect(replica, run)
            if not (overdue := run.stalls.overdue(timeout_seconds)):
                continue
            # A hung engine may keep reporting its last metrics, so they are trusted only so long.
            trusted = not run.stalls.overdue(TRUSTED_TIMEOUTS * timeout_seconds)
            metrics = run.metrics if trusted else None
            busy_elsewhere = metrics and metrics.running > len(run.stalls.watches)
            if monotonic() - run.stalls.last_event > timeout_seconds and not busy_elsewhere:
                self._mark_lost(replica, run, cause)
            elif not (metrics and metrics.waiting):
                # The engine works, and has no queue of its own to explain the silence.
                for watch in overdue:
                    watch.interrupt(Outage(cause))

    def note_fault(self, replica: Replica, run: EngineRun) -> None:
        """Repeated errors may come from one bad request, so they only trigger a probe."""
        run.faults_in_a_row += 1
        if run.faults_in_a_row >= FAULTS_BEFORE_A_PROBE:
            self._suspect(replica, run)

    async def probe(self, replica: Replica, run: EngineRun) -> None:
        """Raise `StartFailed` unless the engine answers a tiny request. A refusal counts."""
        try:
            async with asyncio.timeout(self._config().limits.stall_timeout):
                await run.instance.try_out(replica.resolved.task)
        except (Fault, TimeoutError) as error:
            raise StartFailed(f"It failed a test request: {str(error) or 'no answer'}") from error

    async def poll_metrics(self) -> None:
        await asyncio.gather(*(self._poll(replica, run) for replica, run in self._serving()))

    async def _poll(self, replica: Replica, run: EngineRun) -> None:
        try:
            async with asyncio.timeout(METRICS_SECONDS):
                run.metrics = await run.instance.metrics()
        except TimeoutError:
            run.metrics = None
        if run.metrics and replica.run is run:
            run.stalls.withheld(run.metrics.withheld)
            self._dispatcher.apply(
                self._scheduler.observe_metrics(replica.id, run.metrics, monotonic())
            )

    def _suspect(self, replica: Replica, run: EngineRun) -> None:
        if run not in self._probing:
            self._probing.add(run)
            self._tasks.spawn(self._probe_suspect(replica, run))

    async def _probe_suspect(self, replica: Replica, run: EngineRun) -> None:
        """The probe is timed like any request, so it may wait behind a long prompt."""
        watch = run.stalls.begin(prompt_tokens=1)
        try:
            await watch.wait(run.instance.try_out(replica.resolved.task))
            run.faults_in_a_row = 0
        except Fault as error:
            self._mark_lost(replica, run, f"It failed a test request: {error.for_log}")
        except GatewayError:
            pass  # the server is stopping
        finally:
            run.stalls.end(watch)
            self._probing.discard(run)

    def _mark_lost(self, replica: Replica, run: EngineRun, cause: str) -> None:
        if run.ending or run.lost.is_set():
            return
        run.cause, run.running_at_loss = cause, len(run.stalls.watches)
        run.lost.set()
        self._events.publish(replica.changed("died", Reason(Why.FAULT, cause)))
        self._dispatcher.apply(self._scheduler.crashed(replica.id, cause, monotonic()))
        run.stalls.interrupt_all(Outage(cause))

    def _serving(self) -> list[tuple[Replica, EngineRun]]:
        return [
            (replica, replica.run)
            for replica in self._dispatcher.replicas.values()
            if replica.run and self._scheduler.state(replica.id) in (State.READY, State.DRAINING)
        ]
