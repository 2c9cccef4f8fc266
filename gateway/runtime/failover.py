"""Decides whether a request that has failed may try another engine.

It also keeps one poisonous request from killing every engine in turn. When an engine dies, all its
requests are suspects. They are retried one at a time, each until its first token, so that a second
death points at one of them. That is remembered for a while, because the client will send it again.
"""

import asyncio
import hashlib
from collections.abc import Hashable
from contextlib import suppress
from time import monotonic
from typing import NamedTuple
from weakref import WeakValueDictionary

import msgspec

from engines.errors import ContextOverflow, EngineError, Outage, Refused, Shortage, Unenforceable
from engines.offload import if_large
from engines.spec import Feature
from gateway.errors import Code, GatewayError
from gateway.runtime.events import EventBus, FailedOver
from gateway.runtime.health import HealthMonitor
from gateway.runtime.replica import Replica
from gateway.runtime.request import Attempt, Job
from gateway.scheduling.scheduler import Scheduler
from gateway.scheduling.types import ReplicaId

MAX_FAULTS = 3
DEATH_NOTICE_SECONDS = 0.5  # a dying engine's socket closes a moment before its exit is seen
QUARANTINE_SECONDS = 600.0


class CannotContinue(EngineError):
    """This engine's prompt would not hold all of the answer so far. Another's may."""


class _Record(NamedTuple):
    deaths: int
    guilty: bool
    until: float


class Quarantine:
    """The requests that engines have lately died on."""

    def __init__(self) -> None:
        self._locks: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()
        self._records: dict[bytes, _Record] = {}

    async def lock(self, job: Job, timeout_seconds: float) -> asyncio.Lock | None:
        """Wait behind the other suspects. Returns the lock to release, or `None` on a timeout."""
        # Pinned requests have their own lock, since they may have to wait for a restart.
        lock = self._locks.setdefault((job.model.name, job.pin), asyncio.Lock())
        try:
            async with asyncio.timeout(timeout_seconds):
                await lock.acquire()
        except TimeoutError:
            return None
        return lock

    @property
    def is_empty(self) -> bool:
        return not self._records

    def remember(self, fingerprint: bytes, deaths: int, *, guilty: bool) -> None:
        self._records[fingerprint] = _Record(deaths, guilty, monotonic() + QUARANTINE_SECONDS)

    def check(self, fingerprint: bytes) -> int:
        """Refuse a guilty request. For any other, return how many engines have died on it."""
        now = monotonic()
        self._records = {key: each for key, each in self._records.items() if each.until > now}
        record = self._records.get(fingerprint)
        if record and record.guilty:
            message = (
                f"Engines keep dying on this very request, so it is refused for another "
                f"{record.until - now:.0f} s. The cause is in the engine's log."
            )
            raise GatewayError(Code.ENGINE_UNAVAILABLE, message, for_log=message)
        return record.deaths if record else 0


class Failover:
    """One request's failures. Its public attributes limit which replica may have it next."""

    def __init__(
        self,
        job: Job,
        content: object,
        scheduler: Scheduler,
        health: HealthMonitor,
        quarantine: Quarantine,
        events: EventBus,
    ) -> None:
        self.needs = job.needs
        self.avoid: frozenset[ReplicaId] = frozenset()
        self.min_context = 0
        self.pin = job.pin
        self._job, self._content = job, content
        self._scheduler, self._health = scheduler, health
        self._quarantine, self._events = quarantine, events
        self._faults = self._deaths = 0
        self._refusals: dict[ReplicaId, GatewayError] = {}
        """From replicas that cannot take this request, though another might."""
        self._lock: asyncio.Lock | None = None
        self._digest = b""

    def begin_part(self) -> None:
        """Each part of a batch has its own faults, and waits its turn like a new request."""
        self.avoid, self._faults, self._deaths = frozenset(), 0, 0

    def eligible(self, needs: frozenset[Feature], min_context: int = 0) -> list[ReplicaId]:
        model, pin = self._job.model, self.pin
        return self._scheduler.eligible(
            model.name, needs, adapter=model.adapter, pin=pin, min_context=min_context
        )

    async def enter_quarantine(self) -> None:
        """Refuse a guilty request, and make a suspect wait for the others. The rest pass."""
        if not self._quarantine.is_empty:
            self._deaths = max(self._deaths, self._quarantine.check(await self._fingerprint()))
        if self._deaths:
            timeout_seconds = self._scheduler.limits.max_wait_seconds
            self._lock = await self._quarantine.lock(self._job, timeout_seconds)

    def leave_quarantine(self) -> None:
        if self._lock:
            self._lock.release()
            self._lock = None

    def check_refused(self, replica: ReplicaId) -> None:
        """Being sent back to a replica that refused it means that no other could take it."""
        if refusal := self._refusals.get(replica):
            raise refusal

    def follow(self, replica: Replica, wants: frozenset[Feature]) -> None:
        """The answer has begun there. Its headers have gone, so nothing more can be left out."""
        self.needs |= {Feature.CONTINUATION} | (wants & replica.resolved.features)
        self.stay_if_seeded(replica)

    def stay_if_seeded(self, replica: Replica) -> None:
        if self._job.seeded:
            self.pin = replica.spec.variant

    async def failed(
        self, attempt: Attempt, error: EngineError, begun: bool, obstacle: str | None
    ) -> None:
        """Return if the request may try again, else raise the error for the client.

        `begun` is true if part of the answer has been sent. `obstacle` says why no engine could
        continue from it.
        """
        if isinstance(error, Shortage):
            cause = str(error)
            raise GatewayError(Code.ENGINE_UNAVAILABLE, cause, retry_seconds=1.0, for_log=cause)
        if isinstance(error, ContextOverflow):
            self._overflowed(attempt.replica, error)
            return
        self.avoid |= {attempt.replica.id}
        if isinstance(error, CannotContinue):
            # An engine that has failed it is now a better hope than one that cannot go on.
            self.avoid = frozenset({*self._refusals, attempt.replica.id})
            self._try_the_others(attempt.replica, _cannot_continue())
        elif isinstance(error, Unenforceable) and not begun:
            self._try_the_others(attempt.replica, GatewayError(Code.INVALID_REQUEST, str(error)))
        elif isinstance(error, Refused):
            raise GatewayError(Code.INVALID_REQUEST, str(error))
        else:
            await self._faulted(attempt, error, begun, obstacle)

    async def _fingerprint(self) -> bytes:
        self._digest = self._digest or await if_large(_digest_of, self._job, self._content)
        return self._digest

    def _overflowed(self, replica: Replica, error: ContextOverflow) -> None:
        running_with = self._scheduler.context(replica.id) or 0
        longest = self._scheduler.max_context(replica.id) or 0
        context = error.context or running_with
        self.min_context = max(error.prompt_tokens or 0, context) + 1
        if running_with < self.min_context <= longest:
            return  # Its context was lowered to fit, and the scheduler will restart it with more.
        self.avoid |= {replica.id}
        limit = longest if longest > running_with else context
        self._try_the_others(replica, _too_long(replica, error, limit or None))

    def _try_the_others(self, replica: Replica, refusal: GatewayError) -> None:
        self._refusals[replica.id] = refusal
        if all(other in self._refusals for other in self.eligible(self.needs, self.min_context)):
            raise refusal

    async def _faulted(
        self, attempt: Attempt, error: EngineError, begun: bool, obstacle: str | None
    ) -> None:
        run, spec = attempt.run, attempt.replica.spec
        # The slot is kept meanwhile, so that nothing more is sent to an engine that may be dead.
        with suppress(TimeoutError):
            await asyncio.wait_for(run.lost.wait(), DEATH_NOTICE_SECONDS)
        self._faults += 1
        self._deaths += run.lost.is_set()
        cause = Outage(run.cause) if run.cause else error
        if not run.lost.is_set():
            self._health.note_fault(attempt.replica, run)
        elif self._deaths >= MAX_FAULTS or (
            self._deaths > 1 and (run.running_at_loss == 1 or not attempt.first_event)
        ):
            self._quarantine.remember(await self._fingerprint(), self._deaths, guilty=True)
            raise _failed(attempt, cause, f"engines have died {self._deaths} times on it", None)

        if begun and not (obstacle or self.eligible(self.needs)):
            obstacle = "no variant can continue an answer"
        if self._faults >= MAX_FAULTS:
            obstacle = f"it has failed {self._faults} times"
        if obstacle:
            if self._deaths:
                self._quarantine.remember(await self._fingerprint(), self._deaths, guilty=False)
            raise _failed(attempt, cause, obstacle, retry_seconds=1.0)
        self._events.publish(
            FailedOver(
                id=self._job.id,
                model=spec.model,
                variant=spec.variant,
                engine=spec.engine,
                continued=begun,
                cause=cause.for_log,
            )
        )


def _digest_of(job: Job, content: object) -> bytes:
    return hashlib.sha256(msgspec.json.encode([job.model.name, content])).digest()


def _failed(
    attempt: Attempt, cause: EngineError, obstacle: str, retry_seconds: float | None
) -> GatewayError:
    what = (
        f"The variant `{attempt.replica.spec.variant}` failed, and the request could not be moved "
        f"to another because {obstacle}."
    )
    return GatewayError(
        Code.ENGINE_UNAVAILABLE,
        f"{what} {cause}",
        retry_seconds=retry_seconds,
        for_log=f"{what} {cause.for_log}",
    )


def _cannot_continue() -> GatewayError:
    message = (
        "The answer was interrupted, and no variant can continue it from where it was, as when it "
        "was still reasoning. Send the request again."
    )
    return GatewayError(Code.ENGINE_UNAVAILABLE, message, retry_seconds=1.0, for_log=message)


def _too_long(replica: Replica, error: ContextOverflow, context: int | None) -> GatewayError:
    if context is None:
        return GatewayError(Code.CONTEXT_LENGTH_EXCEEDED, str(error))
    length = str(error.prompt_tokens or "more")
    if error.prompt_tokens == context:
        length += ", which leaves no room for an answer"
    advice = "Shorten the prompt, or send `truncate: true` to have it cut."
    if (info := replica.resolved.info) is None:
        advice += " Or start that variant's server with a longer context."
    elif info.trained_context > context:
        advice += (
            f" Or raise the `context` of the variant `{replica.spec.variant}`, up to "
            f"{info.trained_context}."
        )
    return GatewayError(
        Code.CONTEXT_LENGTH_EXCEEDED,
        f"This model's maximum context length is {context} tokens, and the prompt has {length}. "
        + advice,
    )
