"""Where engines run. This is the local machine; a cluster adds others behind the same methods."""

import asyncio
import logging
import os
from collections.abc import Mapping
from contextvars import copy_context
from dataclasses import replace
from pathlib import Path

from engines.base import Files, Instance, Launch
from engines.errors import EngineError
from engines.fit import Device, Fit
from engines.progress import Progress
from engines.registry import engine_named
from engines.spec import Spec
from gateway.config.schema import Config, VariantConfig, specs_of
from gateway.memory.devices import Devices
from gateway.memory.variant import ResolvedVariant, resolve
from gateway.runtime.replica import Replica
from gateway.runtime.tasks import Tasks, in_thread
from gateway.scheduling.types import MemoryReading

log = logging.getLogger(__name__)

LOG_TAIL_BYTES = 256 * 2**10


class Backend:
    def __init__(self, progress: Progress) -> None:
        self.devices: dict[str, Device] = {}
        """Each `ResolvedVariant` refers to this mapping, so it is only changed in place."""
        self.grown = asyncio.Event()
        """Set when a variant that could run nowhere may now be able to."""
        self._progress = progress
        self._local: Devices | None = None
        self._in_use = asyncio.Lock()
        self._tuning = Tasks()

    @property
    def problems(self) -> list[str]:
        return list(self._local.problems) if self._local else []

    async def open(self, config: Config) -> None:
        """Called again on each reload."""
        await self.find_devices(config.device_memory)

    async def find_devices(self, declared: Mapping[str, int], node: str = "") -> Devices:
        found = await in_thread(lambda: Devices(declared, node=node))
        async with self._in_use:
            if self._local:
                self._local.close()
            self._local = found
        self.devices.update(found.all)
        return found

    async def close(self) -> None:
        await self._tuning.cancel()
        if self._local:
            self._local.close()

    async def read(self) -> dict[str, MemoryReading]:
        async with self._in_use:
            return await in_thread(self._local.read) if self._local else {}

    async def usage(self, instance: Instance) -> Mapping[str, int]:
        """What an engine's processes hold, on the devices that can tell."""
        async with self._in_use:
            if self._local is None or instance.pid is None:
                return {}
            return await in_thread(self._local.usage, instance.pid)

    async def resolve(self, spec: Spec, variant: VariantConfig) -> ResolvedVariant:
        return await in_thread(resolve, spec, variant, self.devices)

    async def prepare(self, replica: Replica) -> None:
        await self.fetch(replica.spec)

    async def fetch(self, spec: Spec) -> Files:
        prepare = engine_named(spec.engine).prepare
        return await in_thread(copy_context().run, prepare, spec, self._progress)

    async def start(self, replica: Replica, fit: Fit, config: Config) -> Instance:
        return await self.launch(launch_of(replica, fit, config))

    async def launch(self, launch: Launch) -> Instance:
        # Usually cached already. This refills a cache that was emptied after `prepare`.
        files = await self.fetch(launch.spec)
        instance = await engine_named(launch.spec.engine).start(replace(launch, files=files))
        self._tuning.spawn(self._tune(launch.spec))
        return instance

    async def _tune(self, spec: Spec) -> None:
        try:
            await in_thread(engine_named(spec.engine).tune, spec, self._progress)
        except EngineError as error:
            log.warning("%s could not be tuned, and serves as it is. %s", spec.engine, error)

    async def stop(self, instance: Instance) -> None:
        await instance.stop()

    async def log(self, replica: Replica, lines: int) -> str:
        return await in_thread(last_lines, replica.log_file, lines)


def launch_of(replica: Replica, fit: Fit, config: Config) -> Launch:
    """Everything but the files, whose paths only the machine that runs it knows."""
    keys = {each.key for each in config.server.api_keys}
    keys |= {spec.api_key for spec, _ in specs_of(config) if spec.api_key}
    saves = config.limits.max_saved_prompt_bytes and not any(device.node for device in fit.devices)
    return Launch(
        spec=replica.spec,
        info=replica.resolved.info,
        fit=fit,
        files=Files(),
        log_file=replica.log_file,
        timeout_seconds=config.limits.start_timeout,
        withheld=frozenset(name for name, value in os.environ.items() if value in keys),
        saved_prompts=replica.saved_prompts if saves else None,
    )


def last_lines(file: Path, lines: int) -> str:
    try:
        with file.open("rb") as tail:
            tail.seek(max(0, tail.seek(0, os.SEEK_END) - LOG_TAIL_BYTES))
            return "".join(tail.read().decode(errors="replace").splitlines(keepends=True)[-lines:])
    except FileNotFoundError:
        return ""
