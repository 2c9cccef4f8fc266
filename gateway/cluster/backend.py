"""This machine and the other nodes of a Ray cluster, which the runtime sees as more devices.

The gateway's machine is a Ray node too, but gets no agent: its devices keep their plain names,
and its engines are run directly. Only its GPUs are reserved like any others.
"""

import asyncio
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from weakref import WeakKeyDictionary

from engines.base import Files, Instance, Launch
from engines.errors import EngineError, Fault, OutOfMemory, StartFailed
from engines.fit import Fit
from engines.progress import Progress
from engines.spec import Spec
from gateway.cluster import ray_api
from gateway.cluster.compatibility import CompatibilityChecker
from gateway.cluster.membership import Membership
from gateway.cluster.node import SILENT_SECONDS, Node
from gateway.cluster.placement import likely_nodes
from gateway.cluster.remote import RemoteInstance
from gateway.cluster.reservations import GpuHolder, Reservations, reserve
from gateway.config.schema import Config, VariantConfig
from gateway.errors import Code, GatewayError
from gateway.memory.variant import ResolvedVariant
from gateway.runtime.backend import Backend, launch_of
from gateway.runtime.replica import Replica
from gateway.runtime.tasks import Tasks
from gateway.scheduling.types import MemoryReading

POLL_SECONDS = 1.0
# Placing the first engines before the nodes have joined would crowd them on this machine.
NODES_SECONDS = 30.0


class ClusterBackend(Backend):
    def __init__(self, ray_address: str, port: int | None, progress: Progress) -> None:
        super().__init__(progress)
        self._ray_address = ray_address
        self._joined = False
        self._declared: Mapping[str, int] = {}
        self._membership = Membership(port, self._set_up)
        self._compatibility = CompatibilityChecker()
        self._tasks = Tasks()
        self._cleanups: dict[Instance, ExitStack] = {}
        self._last_node: WeakKeyDictionary[Replica, str] = WeakKeyDictionary()

    @property
    def problems(self) -> list[str]:
        theirs = [
            f"On {n.name}: {problem}" for n in self._membership.ready for problem in n.problems
        ]
        return [*super().problems, *self._membership.problems.values(), *theirs]

    @property
    def taken(self) -> set[str]:
        """The GPUs that other Ray jobs hold."""
        return {
            name for reservations in self._reservations().values() for name in reservations.taken
        }

    async def open(self, config: Config) -> None:
        self._declared, joining = config.device_memory, not self._joined
        if joining:
            await self._join()
        found = await self.find_devices(self._declared)
        self._own.names = {gpu: found.known_as(gpu) for gpu in self._own.names}
        await asyncio.gather(*map(self._declare, self._membership.ready))
        if joining:
            await self._await_nodes()

    async def close(self) -> None:
        await self._tasks.cancel()
        await self._membership.close()
        await ray_api.leave()
        await super().close()

    async def read(self) -> dict[str, MemoryReading]:
        readings, taken = await self.read_all(), self.taken
        return {name: reading for name, reading in readings.items() if name not in taken}

    async def read_all(self) -> dict[str, MemoryReading]:
        """Like `read`, but with the GPUs that are `taken` too."""
        await asyncio.gather(*(node.refresh() for node in self._membership.ready))
        readings = await super().read()
        for node in self._membership.ready:
            readings |= node.readings
        return readings

    async def usage(self, instance: Instance) -> Mapping[str, int]:
        if isinstance(instance, RemoteInstance):
            return await instance.usage()
        return await super().usage(instance)

    async def resolve(self, spec: Spec, variant: VariantConfig) -> ResolvedVariant:
        resolved = await super().resolve(spec, variant)
        if not (resolved.spec_error or resolved.engine.traits.external):
            await self._compatibility.add(resolved, list(self._membership.nodes.values()))
        return resolved

    async def prepare(self, replica: Replica) -> None:
        nodes = likely_nodes(replica.resolved, replica.index, await self.read())
        for node in filter(None, nodes):  # a node's own progress is not relayed
            self._progress.say(
                f"Preparing {replica.spec.model} / {replica.spec.variant} on {node}."
            )
        await asyncio.gather(*(self._fetch_on(node, replica) for node in nodes))

    async def start(self, replica: Replica, fit: Fit, config: Config) -> Instance:
        """An engine that spans nodes is started on the first, and finds the others through Ray."""
        launch = launch_of(replica, fit, config)
        if not fit.devices:
            return await self.launch(launch)
        first, *others = nodes = list(dict.fromkeys(device.node for device in fit.devices))
        files = await asyncio.gather(*(self._fetch_on(node, replica) for node in nodes))
        if any(each != files[0] for each in files):
            paths = " and ".join(str(each.weights) for each in files)
            raise StartFailed(f"Its weights must have one path on every node, and have {paths}.")

        self._last_node[replica] = first
        with ExitStack() as cleanup:
            async with reserve(self._reservations(), fit.devices, cleanup):
                other_nodes_lost = [self._node(name).lost for name in others if name]
                with self._attributing_errors(first, replica.resolved):
                    instance = await self._launch_on(first, launch)
            if other_nodes_lost:
                cleanup.callback(
                    self._tasks.spawn(_stop_with_any(other_nodes_lost, instance)).cancel
                )
            self._cleanups[instance] = cleanup.pop_all()
        return instance

    async def stop(self, instance: Instance) -> None:
        with self._cleanups.pop(instance, ExitStack()):
            await instance.stop()

    async def log(self, replica: Replica, lines: int) -> str:
        if not (name := self._last_node.get(replica)):
            return await super().log(replica, lines)
        try:
            return str(await self._node(name).call("log", replica.log_file.name, lines))
        except Fault as error:
            message = f"That log is on another node. {error}"
            raise GatewayError(Code.ENGINE_UNAVAILABLE, message) from None

    async def _join(self) -> None:
        self._ray_address, own_id = await ray_api.join(self._ray_address)
        self._joined = True
        own = next(member for member in await ray_api.members() if member.id == own_id)
        self._own = Reservations(own)
        if own.gpus:
            probe = await ray_api.spawn(GpuHolder, own)
            self._own.names = dict.fromkeys(await ray_api.call(probe.gpus_of_ray, own.gpus))

    async def _await_nodes(self) -> None:
        refresh = partial(self._membership.refresh, self._own.member.id)
        await refresh()
        await self._own.reconcile((await ray_api.free_gpus())[self._own.member.id])
        self._tasks.every(POLL_SECONDS, refresh)
        self._tasks.every(POLL_SECONDS, self._reconcile_reservations)
        self._tasks.every(POLL_SECONDS, lambda: self._compatibility.recheck(self._membership.ready))
        with suppress(TimeoutError):
            async with asyncio.timeout(NODES_SECONDS):
                while not self._membership.settled:  # noqa: ASYNC110 (derived, not announced)
                    await asyncio.sleep(0.05)

    async def _set_up(self, node: Node) -> None:
        await self._compatibility.check_node(node)
        await node.find_devices(self._declared)
        self.devices.update(node.devices)
        await node.reservations.reconcile((await ray_api.free_gpus()).get(node.member.id, 0))
        await node.refresh(SILENT_SECONDS)
        self.grown.set()

    async def _declare(self, node: Node) -> None:
        try:
            await node.find_devices(self._declared)
            self.devices.update(node.devices)
        except (Fault, TimeoutError):
            node.mark_lost("it did not take the new configuration")

    async def _reconcile_reservations(self) -> None:
        free_gpus = await ray_api.free_gpus()
        for reservations in self._reservations().values():
            self._tasks.spawn(reservations.reconcile(free_gpus.get(reservations.member.id, 0)))

    def _reservations(self) -> dict[str, Reservations]:
        return {"": self._own} | {node.name: node.reservations for node in self._membership.ready}

    def _node(self, name: str) -> Node:
        if (node := self._membership.nodes.get(name)) is None:
            raise Fault(f"The node {name} has left the cluster.")
        return node

    async def _fetch_on(self, node: str, replica: Replica) -> Files:
        with self._attributing_errors(node, replica.resolved):
            if not node:
                return await self.fetch(replica.spec)
            files: Files = await self._node(node).call("fetch", replica.spec)
            return files

    async def _launch_on(self, node: str, launch: Launch) -> Instance:
        if node:
            return await self._node(node).start(launch, self._ray_address)
        return await self.launch(ray_api.with_cluster(launch, self._ray_address))

    @contextmanager
    def _attributing_errors(self, node: str, resolved: ResolvedVariant) -> Iterator[None]:
        """Name the node in an error, and prefer another next time, as this one may be at fault."""
        try:
            yield
        except EngineError as error:
            if not isinstance(error, OutOfMemory):
                self._compatibility.record_failure(resolved, node)
            if node:
                error.args = (f"On {node}: {error}",)
            raise


async def _stop_with_any(
    other_nodes_lost: Collection[asyncio.Future[str]], instance: Instance
) -> None:
    """An engine that has lost some of its layers might hang rather than die."""
    await asyncio.wait(other_nodes_lost, return_when=asyncio.FIRST_COMPLETED)
    await instance.stop()
