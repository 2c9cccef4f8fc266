"""Starts, stops, sleeps and wakes engines as the scheduler commands, and reports the outcome."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from time import monotonic

from engines.errors import EngineError, Fault, OutOfMemory, StartFailed
from gateway.runtime.backend import Backend
from gateway.runtime.dispatcher import Dispatcher, EngineCommand
from gateway.runtime.events import Change, EventBus
from gateway.runtime.health import HealthMonitor, StallDetector
from gateway.runtime.memory_monitor import MemoryMonitor
from gateway.runtime.registry import ModelRegistry
from gateway.runtime.replica import EngineRun, Replica
from gateway.runtime.tasks import Tasks, in_thread
from gateway.scheduling.types import Effect, Prepare, Reason, Sleep, Start, Stop, Wake, Why

log = logging.getLogger(__name__)


class Supervisor:
    """The scheduler gives a replica one command at a time, and is told one outcome for each."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        backend: Backend,
        memory: MemoryMonitor,
        health: HealthMonitor,
        events: EventBus,
        registry: ModelRegistry,
    ) -> None:
        self._dispatcher = dispatcher
        self._scheduler = dispatcher.scheduler
        self._backend = backend
        self._memory = memory
        self._health = health
        self._events = events
        self._registry = registry
        self._tasks = Tasks()

    async def take_commands(self) -> None:
        while True:
            self._tasks.spawn(self._execute(*await self._dispatcher.commands.get()))

    async def close(self) -> None:
        """Stop every engine, ready or not. Cancel `take_commands` first, or more could start."""
        await self._tasks.cancel()
        await asyncio.gather(*map(self._stop_engine, self._dispatcher.replicas.values()))

    async def _execute(self, replica: Replica, command: EngineCommand) -> None:
        try:
            match command:
                case Prepare():
                    await self._backend.prepare(replica)
                    effects = self._scheduler.prepared(replica.id, monotonic())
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

    async def _start(self, replica: Replica, command: Start) -> list[Effect]:
        if not await self._registry.confirm(replica):
            return await self._abandon(replica)
        self._publish(replica, "starting", command.reason)
        began = monotonic()
        before = await self._memory.read()
        instance = await self._backend.start(replica, command.fit, self._registry.config)
        run = replica.run = EngineRun(instance, command.fit, StallDetector())
        if not await self._registry.confirm(replica):  # They may have changed as it loaded them.
            return await self._abandon(replica)
        if command.probe:
            await self._health.probe(replica, run)
        by_difference = await self._memory.measure(run, before)
        await self._remember_footprint(replica, run, by_difference)
        self._publish(replica, "started", command.reason, began)
        for compromise in run.compromises:
            self._events.warn(f"{replica.label}: {compromise}")
        if instance.can_sleep:
            self._dispatcher.apply(self._scheduler.can_sleep(replica.id, monotonic()))
        self._tasks.spawn(self._health.watch_exit(replica, run))
        return self._scheduler.started(
            replica.id, run.measured, instance.loaded.context, monotonic()
        )

    async def _abandon(self, replica: Replica) -> list[Effect]:
        """End the start of a replica that has been replaced. Its requests go to its successor."""
        await self._stop_engine(replica)
        await self._memory.read()
        return self._scheduler.failed(replica.id, "its files have changed", monotonic())

    async def _stop(self, replica: Replica, command: Stop) -> list[Effect]:
        began = monotonic()
        # An engine that died may have freed its memory already, so there is nothing to wait for.
        held = replica.run.measured if replica.run and not replica.run.lost.is_set() else {}
        before = await self._memory.read()
        await self._stop_engine(replica)
        await self._memory.wait_until_freed(held, before)
        self._publish(replica, "stopped", command.reason, began)
        return self._scheduler.stopped(replica.id, monotonic())

    async def _sleep(self, replica: Replica, command: Sleep) -> list[Effect]:
        assert replica.run is not None
        began = monotonic()
        await self._toggle(replica.run, replica.run.instance.sleep)
        replica.run.metrics = None
        self._publish(replica, "slept", command.reason, began)
        return self._scheduler.slept(replica.id, replica.run.measured, monotonic())

    async def _wake(self, replica: Replica, command: Wake) -> list[Effect]:
        assert replica.run is not None
        self._publish(replica, "waking", command.reason)
        began, run = monotonic(), replica.run
        await self._toggle(run, run.instance.wake)
        self._publish(replica, "woke", command.reason, began)
        return self._scheduler.started(
            replica.id, run.measured, run.instance.loaded.context, monotonic()
        )

    async def _toggle(self, run: EngineRun, sleep_or_wake: Callable[[], Awaitable[None]]) -> None:
        before = await self._memory.read()
        try:
            async with asyncio.timeout(self._registry.config.limits.start_timeout):
                await sleep_or_wake()
        except Fault as error:  # The cause is logged, and this engine has seen requests.
            raise StartFailed(error.for_log) from None
        await self._memory.measure(run, before)
        if run.lost.is_set():  # the scheduler ignores a crash until this command has an outcome
            raise StartFailed(run.cause)

    async def _fail(self, replica: Replica, error: Exception) -> list[Effect]:
        cause = str(error) or type(error).__name__
        await self._stop_engine(replica)
        await self._memory.read()
        self._publish(replica, "failed", Reason(Why.FAULT, cause))
        out_of_memory = isinstance(error, OutOfMemory)
        return self._scheduler.failed(replica.id, cause, monotonic(), out_of_memory=out_of_memory)

    async def _stop_engine(self, replica: Replica) -> None:
        if run := replica.run:
            run.ending = True
            await self._backend.stop(run.instance)
            replica.run = None

    async def _remember_footprint(
        self, replica: Replica, run: EngineRun, by_difference: Mapping[str, int]
    ) -> None:
        try:
            loaded = run.instance.loaded
            await in_thread(replica.resolved.correct, run.fit, loaded, run.measured, by_difference)
        except OSError as error:
            self._events.warn(f"Cannot store the memory that an engine took: {error}")

    def _publish(
        self, replica: Replica, what: Change, reason: Reason, began: float | None = None
    ) -> None:
        self._events.publish(replica.changed(what, reason, began and monotonic() - began))
