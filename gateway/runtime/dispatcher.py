"""Owns the scheduler, and hands each of its effects to the request or replica that it is for.

All of it runs on the event loop with no `await` between an event and its effects, so the
scheduler's state needs no lock.
"""

import asyncio
from collections.abc import Callable, Iterable
from time import monotonic
from typing import TypeAlias

from gateway.errors import Code, GatewayError
from gateway.runtime.events import EventBus, Shifted
from gateway.runtime.replica import Replica
from gateway.scheduling.scheduler import Scheduler
from gateway.scheduling.types import (
    Abort,
    Dispatch,
    Effect,
    Forget,
    Pause,
    Prepare,
    QueueLimits,
    Reason,
    Reject,
    ReplicaId,
    Request,
    RequestId,
    Sample,
    Shift,
    Sleep,
    Start,
    Stop,
    Wake,
)

EngineCommand: TypeAlias = Prepare | Start | Stop | Sleep | Wake
Pauser: TypeAlias = Callable[[Reason], None]
"""Begins to pause a request. It must not call the scheduler before it returns."""


class Dispatcher:
    def __init__(self, limits: QueueLimits, events: EventBus) -> None:
        self.scheduler = Scheduler(limits)
        self.replicas: dict[ReplicaId, Replica] = {}
        """Every replica that the scheduler knows, including retired ones that still drain."""
        self.commands: asyncio.Queue[tuple[Replica, EngineCommand | Abort]] = asyncio.Queue()
        """The effects that take time, for the supervisor."""
        self.refusal: GatewayError | None = None
        self._events = events
        self._waiting: dict[RequestId, asyncio.Future[Dispatch | Reject]] = {}
        self._pausers: dict[RequestId, Pauser] = {}

    async def acquire(self, request: Request, pause: Pauser) -> Dispatch:
        """Wait for a slot. Whatever happens next, `release` must follow."""
        if self.refusal:
            raise self.refusal
        self._pausers[request.id] = pause
        effects = self.scheduler.submit(request, monotonic())
        if (
            len(effects) == 1
            and type(only := effects[0]) is Dispatch
            and only.request == request.id
        ):
            return only  # A slot was free, as it usually is.
        return await self._wait(request.id, effects)

    async def resume(self, request: RequestId, sample: Sample | None) -> Dispatch:
        """Give up the slot of a request that has been paused, and wait for another."""
        if self.refusal:
            raise self.refusal
        return await self._wait(request, self.scheduler.paused(request, sample, monotonic()))

    async def _wait(self, request: RequestId, effects: list[Effect]) -> Dispatch:
        future = self._waiting[request] = asyncio.get_running_loop().create_future()
        self.apply(effects)
        answer: Dispatch | Reject = await future
        if isinstance(answer, Reject):
            if answer.error.code is not Code.INVALID_REQUEST:
                # Of a client's text, the scheduler is shown only a pin, which it may refuse.
                answer.error.for_log = answer.error.message
            raise answer.error
        return answer

    def release(self, request: RequestId, sample: Sample | None = None) -> None:
        self._waiting.pop(request, None)
        self._pausers.pop(request, None)
        self.apply(self.scheduler.release(request, sample, monotonic()))

    def replicas_of(self, model: str) -> list[Replica]:
        return [replica for replica in self.replicas.values() if replica.spec.model == model]

    def refuse_all(self, error: GatewayError) -> None:
        """Reject every queued request, and every later one."""
        self.refusal, error.for_log = error, error.message
        self.apply([Reject(request, error) for request in self._waiting])

    def apply(self, effects: Iterable[Effect]) -> None:
        for effect in effects:
            match effect:
                case Dispatch() | Reject():
                    future = self._waiting.pop(effect.request, None)
                    if future and not future.cancelled():
                        future.set_result(effect)
                case Pause():
                    self._pausers[effect.request](effect.reason)
                case Shift():
                    self._publish_shift(effect)
                case Forget():
                    del self.replicas[effect.replica]
                case _:
                    self.commands.put_nowait((self.replicas[effect.replica], effect))

    def _publish_shift(self, shift: Shift) -> None:
        source, target = self.replicas.get(shift.source), self.replicas[shift.target].spec
        if source and source.spec.variant != target.variant:
            self._events.publish(
                Shifted(
                    model=target.model,
                    source=source.spec.variant,
                    target=target.variant,
                    reason=shift.reason,
                )
            )
