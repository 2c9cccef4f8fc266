"""Where engines run. This is the local machine; a cluster adds others behind the same methods."""

import asyncio
import os
from collections.abc import Mapping

from engines.base import Instance, Launch
from engines.fit import Device, Fit
from engines.progress import Progress
from gateway.config.schema import Config
from gateway.config.specs import specs_of
from gateway.memory.devices import Devices
from gateway.runtime.background import in_thread
from gateway.runtime.unit import Unit
from gateway.scheduling.inputs import Reading


class Machines:
    def __init__(self, progress: Progress) -> None:
        self.devices: dict[str, Device] = {}
        """Blueprints keep this very mapping, so it is only ever changed in place."""
        self._progress = progress
        self._local: Devices | None = None
        self._in_use = asyncio.Lock()

    @property
    def problems(self) -> list[str]:
        return list(self._local.problems) if self._local else []

    async def open(self, config: Config) -> None:
        """Find the devices. Called again on each reload."""
        found = await in_thread(Devices, config.device_memory)
        async with self._in_use:
            if self._local:
                self._local.close()
            self._local = found
        self.devices.update(found.all)

    async def close(self) -> None:
        if self._local:
            self._local.close()

    async def read(self) -> dict[str, Reading]:
        async with self._in_use:
            return await in_thread(self._local.read) if self._local else {}

    def reserve_bytes(self, device: str) -> int:
        """What a reading leaves out of the device's free memory."""
        return self._local.reserve_bytes(device) if self._local else 0

    async def usage(self, instance: Instance) -> Mapping[str, int]:
        """What an engine's processes hold, on the devices that can tell."""
        async with self._in_use:
            if self._local is None or instance.pid is None:
                return {}
            return await in_thread(self._local.usage, instance.pid)

    async def prepare(self, unit: Unit) -> None:
        await in_thread(unit.blueprint.engine.prepare, unit.spec, self._progress)

    async def start(self, unit: Unit, fit: Fit, config: Config) -> Instance:
        engine = unit.blueprint.engine
        launch = Launch(
            spec=unit.spec,
            shape=unit.blueprint.shape,
            fit=fit,
            # Quick by now, and it mends a cache that was emptied since the variant was prepared.
            files=await in_thread(engine.prepare, unit.spec, self._progress),
            log_file=unit.log_file,
            timeout_seconds=config.limits.start_timeout,
            withheld=_variables_with_keys(config),
        )
        return await engine.start(launch)


def _variables_with_keys(config: Config) -> frozenset[str]:
    keys = {each.key for each in config.server.api_keys}
    keys |= {spec.api_key for spec, _ in specs_of(config) if spec.api_key}
    return frozenset(name for name, value in os.environ.items() if value in keys)
