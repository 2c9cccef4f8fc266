"""Polls device memory for the scheduler, and measures how much each engine holds."""

import asyncio
from collections.abc import Mapping
from time import monotonic

from engines.fit import DeviceKind
from engines.sizing import format_bytes
from gateway.memory.corrections import plausible
from gateway.runtime.backend import Backend
from gateway.runtime.dispatcher import Dispatcher
from gateway.runtime.events import EventBus
from gateway.runtime.replica import EngineRun
from gateway.scheduling.types import MemoryReading

FREE_SECONDS = 10.0  # drivers free a dead process's memory within a second or two
FREED_SHARE = 0.8  # other programs allocate meanwhile, so not every byte is seen to come back


class MemoryMonitor:
    def __init__(self, backend: Backend, dispatcher: Dispatcher, events: EventBus) -> None:
        self.readings: Mapping[str, MemoryReading] = {}
        self._backend = backend
        self._dispatcher = dispatcher
        self._events = events
        self._problems: list[str] = []
        self._lock = asyncio.Lock()

    async def read(self) -> Mapping[str, MemoryReading]:
        async with self._lock:  # an older reading must never replace a newer one
            self.readings = await self._backend.read()
            scheduler = self._dispatcher.scheduler
            self._dispatcher.apply(scheduler.observe_devices(self.readings, monotonic()))
        known, self._problems = self._problems, self._backend.problems
        for problem in self._problems:
            if problem not in known:
                self._events.warn(problem)
        return self.readings

    async def measure(self, run: EngineRun, before: Mapping[str, MemoryReading]) -> dict[str, int]:
        """Note what an engine holds after it has started, slept or woken.

        If a GPU does not report usage by process, the change in its free memory is used, and is
        returned too. A device has only one start or stop at a time, but other programs allocate
        when they like: a rise far beyond the plan is left to count as theirs.
        """
        usage = await self._backend.usage(run.instance)
        await self.read()
        by_process = {name: size for name, size in usage.items() if name in run.fit.footprint}
        by_difference = {
            device.name: run.measured.get(device.name, 0) - freed
            for device in run.fit.devices
            if device.kind is not DeviceKind.CPU
            and device.name not in by_process
            and (freed := self._freed(device.name, before)) is not None
        }
        held = by_difference | by_process
        for name, size in by_difference.items():
            planned = run.fit.footprint.get(name, 0)
            if size > planned and not plausible(size - planned, planned):
                held[name] = planned
        unsized = run.fit.offered_bytes is not None  # Then it matters that it took nothing.
        run.measured = {name: max(0, size) for name, size in held.items() if size > 0 or unsized}
        return {name: size for name, size in by_difference.items() if size > 0}

    async def wait_until_freed(
        self, held: Mapping[str, int], before: Mapping[str, MemoryReading]
    ) -> None:
        """Wait until the GPU memory of an engine that has just ended is free again."""
        devices = self._backend.devices
        on_gpus = {n: size for n, size in held.items() if devices[n].kind is not DeviceKind.CPU}
        deadline = monotonic() + FREE_SECONDS
        while True:
            await self.read()
            unfreed = [
                f"{format_bytes(size - freed)} on {name}"
                for name, size in on_gpus.items()
                if size
                and (freed := self._freed(name, before)) is not None
                and freed < FREED_SHARE * size
            ]
            if not unfreed:
                return
            if monotonic() > deadline:
                self._events.warn(
                    f"An engine has stopped, but {', '.join(unfreed)} is still in use."
                )
                return
            await asyncio.sleep(0.1)

    def _freed(self, device: str, before: Mapping[str, MemoryReading]) -> int | None:
        """How much more is free than before, if the device can be read."""
        old, new = before.get(device), self.readings.get(device)
        if old is None or new is None or old.free_bytes is None or new.free_bytes is None:
            return None
        return new.free_bytes - old.free_bytes
