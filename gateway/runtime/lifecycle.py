"""Carries out the scheduler's orders to engines, and reports how each one went."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from time import monotonic

from engines.errors import EngineError, OutOfMemory, StartFailed
from gateway.config.schema import Config
from gateway.runtime.background import Tasks, in_thread
from gateway.runtime.dispatcher import Dispatcher, Order
from gateway.runtime.gauge import Gauge
from gateway.runtime.health import Health
from gateway.runtime.journal import Change, Journal
from gateway.runtime.machines import Machines
from gateway.runtime.unit import Run, Unit
from gateway.scheduling.effects import Effect, Prepare, Reason, Sleep, Start, Stop, Wake, Why

log = logging.getLogger(__name__)


class Lifecycle:
    """The scheduler gives a unit one order at a time, and each gets exactly one answer."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        machines: Machines,
        gauge: Gauge,
        health: Health,
        journal: Journal,
        config: Callable[[], Config],
    ) -> None:
        self._dispatcher = dispatcher
        self._scheduler = dispatcher.scheduler
        self._machines = machines
        self._gauge = gauge
        self._health = health
        self._journal = journal
        self._config = config
        self._tasks = Tasks()

    async def take_orders(self) -> None:
        while True:
            self._tasks.spawn(self._carry_out(*await self._dispatcher.orders.get()))

    async def close(self) -> None:
        """Stop every engine, ready or not. `take_orders` must have ended, or more could start."""
        await self._tasks.cancel()
        await asyncio.gather(*map(self._end, self._dispatcher.units.values()))

    async def _carry_out(self, unit: Unit, order: Order) -> None:
        try:
            match order:
                case Prepare():
                    effects = await self._prepare(unit)
                case Start():
                    effects = await self._start(unit, order)
                case Stop():
                    effects = await self._stop(unit, order)
                case Sleep():
                    effects = await self._sleep(unit, order)
                case Wake():
                    effects = await self._wake(unit, order)
        except Exception as error:
            if not isinstance(error, EngineError | OSError):
                log.exception("%s of `%s` failed", type(order).__name__, unit.spec.variant)
            effects = await self._fail(unit, error)
        self._dispatcher.apply(effects)

    async def _prepare(self, unit: Unit) -> list[Effect]:
        await self._machines.prepare(unit)
        return self._scheduler.prepared(unit.id, monotonic())

    async def _start(self, unit: Unit, order: Start) -> list[Effect]:
        self._record(unit, "starting", order.reason)
        began = monotonic()
        before = await self._gauge.read()
        instance = await self._machines.start(unit, order.fit, self._config())
        run = unit.run = Run(instance, order.fit)
        if order.probe:
            await self._health.probe(unit, run)
        await self._gauge.measure(run, before)
        await self._remember_footprint(unit, run)
        self._record(unit, "started", order.reason, began)
        for compromise in run.compromises:
            self._journal.warn(f"{unit.spec.model} / {unit.spec.variant}: {compromise}")
        if instance.can_sleep:
            self._dispatcher.apply(self._scheduler.can_sleep(unit.id, monotonic()))
        self._tasks.spawn(self._health.await_death(unit, run))
        return self._scheduler.started(unit.id, run.measured, instance.loaded.context, monotonic())

    async def _stop(self, unit: Unit, order: Stop) -> list[Effect]:
        began = monotonic()
        # One that died may have given its memory back already, so there is no rise to wait for.
        held = unit.run.measured if unit.run and not unit.run.lost.is_set() else {}
        before = await self._gauge.read()
        await self._end(unit)
        await self._gauge.await_return(held, before)
        self._record(unit, "stopped", order.reason, began)
        return self._scheduler.stopped(unit.id, monotonic())

    async def _sleep(self, unit: Unit, order: Sleep) -> list[Effect]:
        assert unit.run is not None
        began = monotonic()
        await self._toggle(unit.run, unit.run.instance.sleep)
        unit.run.signals = None
        self._record(unit, "slept", order.reason, began)
        return self._scheduler.slept(unit.id, unit.run.measured, monotonic())

    async def _wake(self, unit: Unit, order: Wake) -> list[Effect]:
        assert unit.run is not None
        self._record(unit, "waking", order.reason)
        began, run = monotonic(), unit.run
        await self._toggle(run, run.instance.wake)
        self._record(unit, "woke", order.reason, began)
        return self._scheduler.started(
            unit.id, run.measured, run.instance.loaded.context, monotonic()
        )

    async def _toggle(self, run: Run, sleep_or_wake: Callable[[], Awaitable[None]]) -> None:
        before = await self._gauge.read()
        async with asyncio.timeout(self._config().limits.start_timeout):
            await sleep_or_wake()
        await self._gauge.measure(run, before)
        if run.lost.is_set():  # the scheduler awaits this order's answer, and heeds no other
            raise StartFailed(run.cause)

    async def _fail(self, unit: Unit, error: Exception) -> list[Effect]:
        cause = str(error) or type(error).__name__
        await self._end(unit)
        await self._gauge.read()
        self._record(unit, "failed", Reason(Why.FAULT, cause))
        out_of_memory = isinstance(error, OutOfMemory)
        return self._scheduler.failed(unit.id, cause, monotonic(), out_of_memory=out_of_memory)

    async def _end(self, unit: Unit) -> None:
        if run := unit.run:
            run.ending = True
            await self._machines.stop(run.instance)
            unit.run = None

    async def _remember_footprint(self, unit: Unit, run: Run) -> None:
        try:
            await in_thread(unit.blueprint.correct, run.fit, run.instance.loaded, run.measured)
        except OSError as error:
            self._journal.warn(f"Cannot store the memory that an engine took: {error}")

    def _record(self, unit: Unit, what: Change, reason: Reason, began: float | None = None) -> None:
        self._journal.write(unit.changed(what, reason, began and monotonic() - began))
