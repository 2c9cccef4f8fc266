"""The admin commands: load a replica, unload it, and read its engine's log."""

import asyncio
from contextlib import suppress
from time import monotonic
from weakref import WeakSet

from msgspec import Struct

from engines.process.output import as_plain_text
from gateway.errors import Code, GatewayError, suggest
from gateway.runtime.backend import Backend
from gateway.runtime.dispatcher import Dispatcher
from gateway.runtime.registry import ModelEntry, ModelRegistry
from gateway.runtime.replica import Replica
from gateway.runtime.tasks import Tasks
from gateway.scheduling.types import State

POLL_SECONDS = 0.05

_IN_TRANSITION = (State.DRAINING, State.STOPPING)


class Eviction(Struct, frozen=True):
    model: str
    variant: str
    replica: int
    running: int
    """The requests that it would finish first."""


class LoadPlan(Struct, frozen=True):
    """The replica that a load would start, and those that it would stop or put to sleep."""

    model: str
    variant: str
    replica: int
    evicts: list[Eviction]


class Controls:
    def __init__(
        self, registry: ModelRegistry, dispatcher: Dispatcher, backend: Backend, tasks: Tasks
    ) -> None:
        self._registry = registry
        self._backend = backend
        self._tasks = tasks
        self._dispatcher = dispatcher
        self._scheduler = dispatcher.scheduler
        self._loading: WeakSet[Replica] = WeakSet()
        """The replicas whose last command was to load."""

    async def plan_load(
        self, model: str, variant: str | None, index: int | None = None
    ) -> LoadPlan:
        """Changes nothing, and raises what `load` would."""
        replica = await self._to_load(model, variant, index)
        evictions = []
        for id in self._scheduler.evictions(replica.id, monotonic()):
            victim, running = self._dispatcher.replicas[id], self._scheduler.view(id).running
            evictions.append(
                Eviction(victim.spec.model, victim.spec.variant, victim.index, running)
            )
        return LoadPlan(replica.spec.model, replica.spec.variant, replica.index, evictions)

    async def load(
        self, model: str, variant: str | None, index: int | None = None, *, wait: bool = True
    ) -> None:
        """Return once it is ready. Without `variant`, that is the best one for one user."""
        replica = await self._to_load(model, variant, index)
        self._dispatcher.apply(self._scheduler.load(replica.id, monotonic()))
        self._loading.add(replica)
        if wait:
            await self._until_ready(replica)
        else:
            self._tasks.spawn(self._see_through(replica))

    async def unload(
        self, model: str, variant: str | None, index: int | None = None, *, wait: bool = True
    ) -> None:
        """Return once it has drained and stopped. What is not named is unloaded too."""
        entry = await self._entry(model)
        _named(entry, variant, index)
        # The dispatcher also has the replicas that a reload has retired, which may still serve.
        replicas = [
            replica
            for replica in self._dispatcher.replicas_of(entry.name)
            if variant in (None, replica.spec.variant) and index in (None, replica.index)
        ]
        self._loading -= set(replicas)
        runs = [(replica, replica.run, replica.activity) for replica in replicas]
        for replica in replicas:
            self._dispatcher.apply(self._scheduler.unload(replica.id, monotonic()))
        # New requests may start it again at once, so wait for the end of this run or start only.
        while wait and any(  # noqa: ASYNC110 (the scheduler has no event to wait for)
            (run and replica.run is run)
            or (activity and replica.activity is activity)
            or self._state(replica) in _IN_TRANSITION
            for replica, run, activity in runs
        ):
            await asyncio.sleep(POLL_SECONDS)

    async def engine_log(self, model: str, variant: str, lines: int = 200, replica: int = 0) -> str:
        [named] = _named(await self._entry(model), variant, replica)
        return as_plain_text(await self._backend.log(named, lines))

    async def _to_load(self, model: str, variant: str | None, index: int | None) -> Replica:
        entry = await self._entry(model)
        named = _named(entry, variant, index)
        return entry.best_for_one_user(self._predicted_speed) if variant is None else named[0]

    async def _until_ready(self, replica: Replica) -> None:
        deadline = monotonic() + self._scheduler.limits.max_wait_seconds
        while (state := self._state(replica)) is not State.READY:
            if replica in self._loading and self._has_successor(replica):
                await self.load(replica.spec.model, replica.spec.variant, replica.index)
                return
            if state is None or replica not in self._loading:
                message = f"`{replica.spec.variant}` was unloaded or replaced before it was ready."
                raise GatewayError(Code.ENGINE_UNAVAILABLE, message)
            if state in (State.PREPARING, State.STARTING, State.WAKING):
                deadline = monotonic() + self._scheduler.limits.max_wait_seconds
            elif state is State.FAILED or monotonic() > deadline:
                detail = self._scheduler.view(replica.id).detail
                raise GatewayError(
                    Code.ENGINE_UNAVAILABLE, f"`{replica.spec.variant}` did not start: {detail}"
                )
            await asyncio.sleep(POLL_SECONDS)

    async def _see_through(self, replica: Replica) -> None:
        """Nobody waits, but a successor must still be loaded. A failure shows in the status."""
        with suppress(GatewayError):
            await self._until_ready(replica)

    async def _entry(self, name: str) -> ModelEntry:
        model = await self._registry.model(name)
        return self._registry.entries[model.name]

    def _has_successor(self, replica: Replica) -> bool:
        """True if it was replaced under the same settings, as when its files have changed."""
        entry = self._registry.entries.get(replica.spec.model)
        current = entry.replicas if entry else []
        return replica not in current and any(other.spec == replica.spec for other in current)

    def _predicted_speed(self, replica: Replica) -> float | None:
        view = self._scheduler.view(replica.id)
        return view.speed.get(1, 0.0) if view.fit else None

    def _state(self, replica: Replica) -> State | None:
        return (
            self._scheduler.state(replica.id) if replica.id in self._dispatcher.replicas else None
        )


def _named(entry: ModelEntry, variant: str | None, index: int | None) -> list[Replica]:
    """All of the model's replicas, those of one variant, or just one."""
    if variant is None and index is not None:
        message = "`replica` counts within a variant, so give `variant` too."
        raise GatewayError(Code.INVALID_REQUEST, message, param="variant")
    copies = [replica for replica in entry.replicas if variant in (None, replica.spec.variant)]
    if variant is not None and not copies:
        hint = suggest(variant, entry.config.variants)
        message = f"`{entry.name}` has no variant `{variant[:100]}`; {hint}"
        raise GatewayError(Code.INVALID_REQUEST, message, param="variant")
    if index is not None and not 0 <= index < len(copies):
        message = f"`{variant}` has no replica {index}. They count from 0 to {len(copies) - 1}."
        raise GatewayError(Code.INVALID_REQUEST, message, param="replica")
    return copies if index is None else [copies[index]]
