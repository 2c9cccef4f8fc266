"""Carries out the scheduler's orders to engines, and reports how each one went."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from time import monotonic

from engines.errors import EngineError, OutOfMemory, StartFailed
from gateway.config.schema import Config
from gateway.runtime.backend import Backend
from gateway.runtime.dispatcher import Dispatcher, EngineCommand
from gateway.runtime.events import Change, EventBus
from gateway.runtime.health import HealthMonitor, StallDetector
from gateway.runtime.memory_monitor import MemoryMonitor
from gateway.runtime.replica import EngineRun, Replica
from gateway.runtime.tasks import Tasks, in_thread
from gateway.scheduling.types import Effect, Prepare, Reason, Sleep, Start, Stop, Wake, Why

log = logging.getLogger(__name__)


class Supervisor:
    """The scheduler gives a unit one order at a time, and each gets exactly one answer."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        backend: Backend,
        memory: MemoryMonitor,
        health: HealthMonitor,
        events: EventBus,
        config: Callable[[], Config],
    ) -> None:
        self._dispatcher = dispatcher
        self._scheduler = dispatcher.scheduler
        self._backend = backend
        self._memory = memory
        self._health = health
        self._events = events
        self._config = config
        self._tasks = Tasks()

    async def run(self) -> None:
        while True:
            self._tasks.spawn(self._carry_out(*await self._dispatcher.commands.get()))

    async def close(self) -> None:
        """Stop every engine, ready or not. `take_orders` must have ended, or more could start."""
        await self._tasks.cancel()
        await asyncio.gather(*map(self._end, self._dispatcher.replicas.values()))

    async def _carry_out(self, replica: Replica, command: EngineCommand) -> None:
        try:
            match command:
                case Prepare():
                    effects = await self._prepare(replica)
                case Start():
                    effects = await self._start(replica, command)
                case Stop():
                    effects = await self._stop(replica, command)
                case Sleep():
                    effects = await self._sleep(replica, command)
                case Wake():
                    effects = await self._wake(replica, command)
        except Exception as error:
            if not isinstance(error, EngineError | OSError):
                log.exception("%s of `%s` failed", type(command).__name__, replica.spec.variant)
            effects = await self._fail(replica, error)
        self._dispatcher.apply(effects)

    async def _prepare(self, replica: Replica) -> list[Effect]:
        await self._backend.prepare(replica)
        return self._scheduler.prepared(replica.id, monotonic())

    async def _start(self, replica: Replica, command: Start) -> list[Effect]:
        self._record(replica, "starting", command.reason)
        began = monotonic()
        before = await self._memory.read()
        instance = await self._backend.start(replica, command.fit, self._config())
        run = replica.run = EngineRun(instance, command.fit, StallDetector())
        if command.probe:
            await self._health.probe(replica, run)
        await self._memory.measure(run, before)
        await self._remember_footprint(replica, run)
        self._record(replica, "started", command.reason, began)
        for compromise in run.compromises:
            self._events.warn(f"{replica.spec.model} / {replica.spec.variant}: {compromise}")
        if instance.can_sleep:
            self._dispatcher.apply(self._scheduler.can_sleep(replica.id, monotonic()))
        self._tasks.spawn(self._health.await_death(replica, run))
        return self._scheduler.started(
            replica.id, run.measured, instance.loaded.context, monotonic()
        )

    async def _stop(self, replica: Replica, command: Stop) -> list[Effect]:
        began = monotonic()
        # One that died may have given its memory back already, so there is no rise to wait for.
        held = replica.run.measured if replica.run and not replica.run.lost.is_set() else {}
        before = await self._memory.read()
        await self._end(replica)
        await self._memory.await_return(held, before)
        self._record(replica, "stopped", command.reason, began)
        return self._scheduler.stopped(replica.id, monotonic())

    async def _sleep(self, replica: Replica, command: Sleep) -> list[Effect]:
        assert replica.run is not None
        began = monotonic()
        await self._toggle(replica.run, replica.run.instance.sleep)
        replica.run.metrics = None
        self._record(replica, "slept", command.reason, began)
        return self._scheduler.slept(replica.id, replica.run.measured, monotonic())

    async def _wake(self, replica: Replica, command: Wake) -> list[Effect]:
        assert replica.run is not None
        self._record(replica, "waking", command.reason)
        began, run = monotonic(), replica.run
        await self._toggle(run, run.instance.wake)
        self._record(replica, "woke", command.reason, began)
        return self._scheduler.started(
            replica.id, run.measured, run.instance.loaded.context, monotonic()
        )

    async def _toggle(self, run: EngineRun, sleep_or_wake: Callable[[], Awaitable[None]]) -> None:
        before = await self._memory.read()
        async with asyncio.timeout(self._config().limits.start_timeout):
            await sleep_or_wake()
        await self._memory.measure(run, before)
        if run.lost.is_set():  # the scheduler awaits this order's answer, and heeds no other
            raise StartFailed(run.cause)

    async def _fail(self, replica: Replica, error: Exception) -> list[Effect]:
        cause = str(error) or type(error).__name__
        await self._end(replica)
        await self._memory.read()
        self._record(replica, "failed", Reason(Why.FAULT, cause))
        out_of_memory = isinstance(error, OutOfMemory)
        return self._scheduler.failed(replica.id, cause, monotonic(), out_of_memory=out_of_memory)

    async def _end(self, replica: Replica) -> None:
        if run := replica.run:
            run.ending = True
            await self._backend.stop(run.instance)
            replica.run = None

    async def _remember_footprint(self, replica: Replica, run: EngineRun) -> None:
        try:
            await in_thread(replica.resolved.correct, run.fit, run.instance.loaded, run.measured)
        except OSError as error:
            self._events.warn(f"Cannot store the memory that an engine took: {error}")

    def _record(
        self, replica: Replica, what: Change, reason: Reason, began: float | None = None
    ) -> None:
        self._events.publish(replica.changed(what, reason, began and monotonic() - began))
