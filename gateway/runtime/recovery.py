"""What has gone wrong for one request, and whether it may try another engine."""

import asyncio
from contextlib import suppress

from engines.errors import ContextOverflow, EngineError, Refused
from engines.spec import Feature
from gateway.errors import Code, GatewayError
from gateway.runtime.desk import Desk, Turn
from gateway.runtime.events import FailedOver
from gateway.runtime.job import Job
from gateway.runtime.replica import Replica
from gateway.scheduling.types import ReplicaId

MAX_FAULTS = 3
DEATH_NOTICE_SECONDS = 0.5  # a dying engine's socket closes a moment before its exit is seen


class Recovery:
    """Its public attributes narrow down which engine may have the request next."""

    def __init__(self, desk: Desk, job: Job, content: object) -> None:
        self.needs = job.needs
        self.avoid: frozenset[ReplicaId] = frozenset()
        self.min_context = 0
        self.deaths = 0
        self._desk = desk
        self._job = job
        self._content = content
        self._faults = 0
        self._overflows: dict[ReplicaId, ContextOverflow] = {}

    def check_record(self) -> None:
        """Take up what is known of this same request from an earlier sending, or refuse it."""
        known = self._desk.quarantine.check(self._job.model.name, self._content)
        self.deaths = max(self.deaths, known)

    def check_length(self, replica: Replica) -> None:
        """It is sent back to a variant that found it too long only if no other could take it."""
        if overflow := self._overflows.get(replica.id):
            raise _too_long(overflow)

    async def after(
        self, turn: Turn, error: EngineError, begun: bool, obstacle: str | None
    ) -> None:
        """Return if the request may try again, else raise what the client should hear."""
        self.avoid |= {turn.replica.id}
        if isinstance(error, ContextOverflow):
            self._overflowed(turn, error)
        elif isinstance(error, Refused):
            raise GatewayError(Code.INVALID_REQUEST, str(error))
        else:
            await self._faulted(turn, error, begun, obstacle)

    def _overflowed(self, turn: Turn, error: ContextOverflow) -> None:
        error.context = error.context or turn.replica.context
        self._overflows[turn.replica.id] = error
        self.min_context = max(error.prompt_tokens or 0, error.context or 0) + 1
        untried = (replica.context for replica in self.able() if replica.id not in self._overflows)
        if not any(context is None or context >= self.min_context for context in untried):
            raise _too_long(error)

    async def _faulted(
        self, turn: Turn, error: EngineError, begun: bool, obstacle: str | None
    ) -> None:
        run, spec = turn.run, turn.replica.spec
        # The slot is kept meanwhile, so that nothing more is sent to an engine that may be dead.
        with suppress(TimeoutError):
            await asyncio.wait_for(run.lost.wait(), DEATH_NOTICE_SECONDS)
        self._faults += 1
        self.deaths += run.lost.is_set()
        cause = run.cause or str(error)
        if not run.lost.is_set():
            self._desk.health.note_fault(turn.replica, run)
        elif self.deaths >= MAX_FAULTS or (
            self.deaths > 1 and (run.running_at_loss == 1 or not turn.first_event)
        ):
            self._desk.quarantine.remember(spec.model, self._content, self.deaths, guilty=True)
            raise _failed(turn, cause, f"engines have died {self.deaths} times on it", None)

        if begun:
            self.needs |= {Feature.CONTINUATION}
            obstacle = obstacle or (None if self.able() else "no variant can continue an answer")
        if self._faults >= MAX_FAULTS:
            obstacle = f"it has failed {self._faults} times"
        if obstacle:
            if self.deaths:
                self._desk.quarantine.remember(spec.model, self._content, self.deaths, guilty=False)
            raise _failed(turn, cause, obstacle, retry_seconds=1.0)
        self._desk.events.publish(
            FailedOver(
                id=self._job.id,
                model=spec.model,
                variant=spec.variant,
                engine=spec.engine,
                continued=begun,
                cause=cause,
            )
        )

    def able(self) -> list[Replica]:
        entry = self._desk.registry.entries.get(self._job.model.name)
        candidates = entry.candidates(self._job.pin) if entry else []
        return [replica for replica in candidates if self.needs <= replica.resolved.features]


def _failed(turn: Turn, cause: str, obstacle: str, retry_seconds: float | None) -> GatewayError:
    message = (
        f"The variant `{turn.replica.spec.variant}` failed, and the request could not be moved to "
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
