"""Starts, stops, sleeps and wakes engines as the scheduler commands, and reports the outcome."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from time import monotonic

from engines import activity
from engines.errors import EngineError, Fault, OutOfMemory, Shortage, StartFailed
from engines.own_trouble import as_shortage, fair_timeout
from engines.saved_prompts import PromptStore
from gateway.runtime.backend import Backend
from gateway.runtime.dispatcher import Dispatcher, EngineCommand
from gateway.runtime.events import Change, EventBus
from gateway.runtime.health import HealthMonitor
from gateway.runtime.memory_monitor import MemoryMonitor
from gateway.runtime.registry import ModelRegistry
from gateway.runtime.reloads import Reloader
from gateway.runtime.replica import EngineRun, Replica
from gateway.runtime.stalls import StallDetector
from gateway.runtime.tasks import Tasks, in_thread
from gateway.runtime.watcher import VariantWatcher
from gateway.scheduling.lifecycle import OVERDUE_SECONDS
from gateway.scheduling.types import (
    Abort,
    Effect,
    MemoryReading,
    Prepare,
    Reason,
    Sleep,
    Start,
    Stop,
    Wake,
    Why,
)

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
# A warden gives up on its engine after a minute, so this is for a warden or a node that has hung.
STOP_SECONDS = 70.0


@dataclass(eq=False)
class _Work:
    """A command that is being carried out."""

    command: EngineCommand
    devices: frozenset[str]
    activity: "activity.Activity" = field(default_factory=activity.Activity)
    scope: asyncio.Timeout = field(default_factory=lambda: asyncio.timeout(None))
    began: bool = False
    failure: str = ""
    """Why it has been ended."""
    withdrawn: Reason | None = None
    """Set if that was the scheduler's wish, and so no fault."""
    overlapped: bool = False
    """Another engine changed on one of its devices meanwhile, as it may beside an overdue one."""

    def end(self, cause: str) -> None:
        if not self.failure:
            self.failure = cause
            self.activity.abort()
            if self.began:
                self.scope.reschedule(0)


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
        reloader: Reloader,
        watcher: VariantWatcher,
    ) -> None:
        self._dispatcher = dispatcher
        self._scheduler = dispatcher.scheduler
        self._backend = backend
        self._memory = memory
        self._health = health
        self._events = events
        self._registry = registry
        self._reloader = reloader
        self._watcher = watcher
        self._tasks = Tasks()
        self._work: dict[Replica, _Work] = {}
        self._prompts = PromptStore(lambda: registry.config.limits.max_saved_prompt_bytes)

    async def take_commands(self) -> None:
        self._tasks.spawn(in_thread(self._prompts.remove_abandoned))
        self._tasks.every(POLL_SECONDS, self._watch_activity)
        self._tasks.every(POLL_SECONDS, self._tidy_prompts)
        while True:
            replica, command = await self._dispatcher.commands.get()
            if not isinstance(command, Abort):
                self._tasks.spawn(self._execute(replica, self._begin(replica, command)))
            elif work := self._work.get(replica):
                work.withdrawn = command.reason
                work.end(command.reason.text)

    async def close(self) -> None:
        """Stop every engine, ready or not. Cancel `take_commands` first, or more could start."""
        await self._tasks.cancel()
        await asyncio.gather(*map(self._stop_engine, self._dispatcher.replicas.values()))
        await in_thread(self._prompts.close)

    def _begin(self, replica: Replica, command: EngineCommand) -> _Work:
        fit = command.fit if isinstance(command, Start) else replica.run and replica.run.fit
        work = _Work(
            command, frozenset(device.name for device in fit.devices) if fit else frozenset()
        )
        for other in self._work.values():
            if other.devices & work.devices:
                other.overlapped = work.overlapped = True
        self._work[replica], replica.activity = work, work.activity
        return work

    async def _execute(self, replica: Replica, work: _Work) -> None:
        activity.follow(work.activity)
        try:
            effects = await self._carry_out(replica, work)
        except Exception as error:
            if not isinstance(error, EngineError | OSError):
                name = type(work.command).__name__
                log.exception("%s of `%s` failed", name, replica.spec.variant)
            effects = await self._fail(replica, work, error)
        del self._work[replica]
        replica.activity = None
        self._dispatcher.apply(effects)

    async def _carry_out(self, replica: Replica, work: _Work) -> list[Effect]:
        if work.failure:
            raise StartFailed(work.failure)
        try:
            async with work.scope:
                work.began = True
                match command := work.command:
                    case Prepare():
                        await self._backend.prepare(replica)
                        return self._scheduler.prepared(replica.id, monotonic())
                    case Start():
                        return await self._start(replica, command)
                    case Stop():
                        return await self._stop(replica, command)
                    case Sleep():
                        return await self._sleep(replica, command)
                    case Wake():
                        return await self._wake(replica, command)
        except (TimeoutError, activity.Aborted):
            if not work.failure:
                raise
            raise StartFailed(work.failure) from None
        finally:
            work.began = False

    async def _watch_activity(self) -> None:
        for replica, work in list(self._work.items()):
            if not isinstance(work.command, Prepare | Start):
                continue
            seconds = await in_thread(work.activity.inactive_seconds)
            if self._work.get(replica) is not work:
                continue
            now, limits = monotonic(), self._registry.config.limits
            self._dispatcher.apply(self._scheduler.observe_inactivity(replica.id, seconds, now))
            if seconds < OVERDUE_SECONDS:
                continue
            if isinstance(work.command, Prepare) and seconds >= limits.start_timeout:
                work.end(f"Its conversion or install did nothing for {seconds:.0f} s.")
            elif (
                isinstance(work.command, Start)
                and replica.forerunners
                and seconds >= limits.stall_timeout
            ):
                work.end(f"It showed no sign of loading for {seconds:.0f} s.")

    async def _tidy_prompts(self) -> None:
        """A reload may have removed a replica, or lowered the limit."""
        replicas = self._dispatcher.replicas.values()
        await self._prompts.keep_only({replica.saved_prompts for replica in replicas})

    async def _start(self, replica: Replica, command: Start) -> list[Effect]:
        self._registry.note_start(replica)
        if not await self._watcher.confirm(replica):
            return await self._abandon(replica)
        self._publish(replica, "starting", command.reason)
        began = monotonic()
        before = await self._memory.read()
        replica.saved_prompts = self._prompts.share_for(replica.saved_prompts)
        instance = await self._backend.start(replica, command.fit, self._registry.config)
        run = replica.run = EngineRun(instance, command.fit, StallDetector())
        if not await self._watcher.confirm(replica):  # They may have changed as it loaded them.
            return await self._abandon(replica)
        if command.probe or replica.forerunners:
            await self._health.probe(replica, run)
        by_difference = await self._measure(replica, run, before)
        await self._remember_footprint(replica, run, by_difference)
        self._publish(replica, "started", command.reason, began)
        for compromise in run.compromises:
            self._events.warn(f"{replica.label}: {compromise}")
        if instance.can_sleep:
            self._dispatcher.apply(self._scheduler.can_sleep(replica.id, monotonic()))
        self._reloader.started(replica)
        self._scheduler.saves_prompts(replica.id, instance.saves_prompts)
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
        if (run := replica.run) and command.may_return and not run.lost.is_set():
            run.ending = True
            await run.instance.save_prompts()
        kept = replica.saved_prompts is not None and bool(replica.saved_prompts.files)
        self._scheduler.saves_prompts(replica.id, kept)
        before = await self._memory.read()
        await self._stop_engine(replica)
        await self._memory.wait_until_freed(held, before)
        self._publish(replica, "stopped", command.reason, began)
        return self._scheduler.stopped(replica.id, monotonic())

    async def _sleep(self, replica: Replica, command: Sleep) -> list[Effect]:
        assert replica.run is not None
        began = monotonic()
        await self._toggle(replica, replica.run, replica.run.instance.sleep)
        replica.run.metrics = None
        self._publish(replica, "slept", command.reason, began)
        return self._scheduler.slept(replica.id, replica.run.measured, monotonic())

    async def _wake(self, replica: Replica, command: Wake) -> list[Effect]:
        assert replica.run is not None
        self._publish(replica, "waking", command.reason)
        began, run = monotonic(), replica.run
        await self._toggle(replica, run, run.instance.wake)
        self._publish(replica, "woke", command.reason, began)
        return self._scheduler.started(
            replica.id, run.measured, run.instance.loaded.context, monotonic()
        )

    async def _toggle(
        self, replica: Replica, run: EngineRun, sleep_or_wake: Callable[[], Awaitable[None]]
    ) -> None:
        before = await self._memory.read()
        try:
            async with fair_timeout(self._registry.config.limits.start_timeout):
                await sleep_or_wake()
        except Fault as error:  # The cause is logged, and this engine has seen requests.
            raise StartFailed(error.for_log) from None
        await self._measure(replica, run, before)
        if run.lost.is_set():  # the scheduler ignores a crash until this command has an outcome
            raise StartFailed(run.cause)

    async def _measure(
        self, replica: Replica, run: EngineRun, before: Mapping[str, MemoryReading]
    ) -> dict[str, int]:
        """A change in free memory says nothing of an engine unless it alone has changed."""
        if self._work[replica].overlapped:
            before, run.measured = {}, {}
        return await self._memory.measure(run, before)

    async def _fail(self, replica: Replica, work: _Work, error: Exception) -> list[Effect]:
        cause = str(error) or type(error).__name__
        await self._stop_engine(replica)
        await self._memory.read()
        if work.withdrawn:
            self._publish(replica, "stopped", work.withdrawn)
        else:
            self._publish(replica, "failed", Reason(Why.FAULT, cause))
        out_of_memory = isinstance(error, OutOfMemory)
        tries_again = out_of_memory and self._scheduler.can_shrink(replica.id)
        ours = isinstance(error.__cause__, Shortage) or as_shortage(error)
        # It comes first, or the requests that wait for this start would be refused.
        if replica.forerunners and not (work.withdrawn or tries_again or ours):
            await self._reloader.roll_back(replica, cause)
        return self._scheduler.failed(replica.id, cause, monotonic(), out_of_memory=out_of_memory)

    async def _stop_engine(self, replica: Replica) -> None:
        if run := replica.run:
            run.ending = True
            try:
                await asyncio.wait_for(self._backend.stop(run.instance), STOP_SECONDS)
            except TimeoutError:  # What it still holds now counts as another program's.
                self._events.warn(f"{replica.label} has not stopped, and is left as it is.")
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
