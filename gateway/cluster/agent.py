"""The actor that runs on each node. It runs engines there as a lone gateway does on its own."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from engines.base import Files, Instance, Launch
from engines.errors import EngineError, Fault
from engines.fit import Device
from engines.folders import state_dir
from engines.progress import Progress
from engines.registry import engine_named
from engines.spec import Spec
from gateway.cluster import ray_api
from gateway.cluster.remote import InstanceInfo, NodeServer
from gateway.runtime.backend import Backend, last_lines
from gateway.runtime.tasks import Tasks, in_thread
from gateway.scheduling.types import MemoryReading


def obstacle_to(spec: Spec) -> str | None:
    """Why this machine cannot run it. Blocks."""
    engine = engine_named(spec.engine)
    try:
        engine.probe(spec)
        engine.inspect(spec)
    except EngineError as error:
        return str(error)
    return None


class Agent:
    """Engines are known by keys that the gateway chooses, so that it can cancel a start."""

    def __init__(self) -> None:
        ray_api.restore_environment()
        self._machine = Backend(Progress())
        self._tasks = Tasks()
        self._starts: dict[str, asyncio.Task[Instance]] = {}
        self._instances: dict[str, Instance] = {}

    async def version(self) -> str:
        return version("gearshift")

    async def listen(self, host: str, port: int, secret: str) -> str:
        self._server = NodeServer(self._instances, secret, self._stop_all)
        return await self._server.open(host, port)

    async def find_devices(
        self, declared: Mapping[str, int], node: str, ray_gpus: int
    ) -> tuple[Mapping[str, Device], dict[str, str | None]]:
        """The devices, and which of them each of Ray's GPUs is."""
        found = await self._machine.find_devices(declared, node)
        return found.all, {gpu: found.known_as(gpu) for gpu in ray_api.gpus_of_ray(ray_gpus)}

    async def read(self) -> tuple[dict[str, MemoryReading], list[str]]:
        return await self._machine.read(), self._machine.problems

    async def obstacle_to(self, spec: Spec) -> str | None:
        return await in_thread(obstacle_to, spec)

    async def fetch(self, spec: Spec) -> Files:
        return await self._machine.fetch(spec)

    async def start(self, key: str, launch: Launch, ray_address: str) -> InstanceInfo:
        launch = ray_api.with_cluster(launch, ray_address)
        launch = replace(launch, log_file=_log_file(launch.log_file.name))
        starting = self._starts[key] = asyncio.create_task(self._machine.launch(launch))
        try:
            instance = self._instances[key] = await starting
        finally:
            del self._starts[key]
        return InstanceInfo(instance.loaded, instance.pid, instance.can_sleep)

    async def usage(self, key: str) -> Mapping[str, int]:
        return await self._machine.usage(self._instance(key))

    async def sleep(self, key: str) -> None:
        await self._instance(key).sleep()

    async def wake(self, key: str) -> None:
        await self._instance(key).wake()

    async def wait(self, key: str) -> str:
        return await self._instance(key).wait()

    async def stop(self, key: str) -> None:
        if starting := self._starts.get(key):
            starting.cancel()
            await asyncio.wait([starting])
        if instance := self._instances.pop(key, None):
            await instance.stop()

    async def log(self, name: str, lines: int) -> str:
        return await in_thread(last_lines, _log_file(name), lines)

    def _stop_all(self) -> None:
        for key in [*self._starts, *self._instances]:
            self._tasks.spawn(self.stop(key))

    def _instance(self, key: str) -> Instance:
        if (instance := self._instances.get(key)) is None:
            raise Fault("The engine has stopped.")
        return instance


def _log_file(name: str) -> Path:
    return state_dir() / "logs" / name
