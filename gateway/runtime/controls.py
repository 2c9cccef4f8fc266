"""The admin commands: load a variant, unload it, and read its engine's log."""

import asyncio
from time import monotonic
from weakref import WeakSet

from gateway.errors import Code, GatewayError, suggest
from gateway.runtime.backend import Backend
from gateway.runtime.dispatcher import Dispatcher
from gateway.runtime.registry import ModelEntry, ModelRegistry
from gateway.runtime.replica import Replica
from gateway.scheduling.types import State

POLL_SECONDS = 0.05

_IN_TRANSITION = (State.STARTING, State.DRAINING, State.STOPPING)


class Controls:
    def __init__(self, registry: ModelRegistry, dispatcher: Dispatcher, backend: Backend) -> None:
        self._registry = registry
        self._backend = backend
        self._dispatcher = dispatcher
        self._scheduler = dispatcher.scheduler
        self._loading: WeakSet[Replica] = WeakSet()
        """The replicas whose last command was to load."""

    async def load(self, model: str, variant: str | None) -> None:
        """Return once it is ready. Without `variant`, that is the best one for one user."""
        entry = await self._entry(model)
        if variant is None:
            replica = entry.best_for_one_user(self._predicted_speed)
        else:
            replica = _named(entry, variant)[0]
        self._dispatcher.apply(self._scheduler.load(replica.id, monotonic()))
        self._loading.add(replica)
        deadline = monotonic() + self._scheduler.limits.max_wait_seconds
        while (state := self._state(replica)) is not State.READY:
            if replica in self._loading and self._has_successor(replica):
                await self.load(model, replica.spec.variant)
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

    async def unload(self, model: str, variant: str | None) -> None:
        """Return once it has drained and stopped. Without `variant`, all of the model's do."""
        entry = await self._entry(model)
        if variant is not None:
            _named(entry, variant)
        # The dispatcher also has the replicas that a reload has retired, which may still serve.
        known = self._dispatcher.replicas_of(entry.name)
        replicas = [replica for replica in known if variant in (None, replica.spec.variant)]
        self._loading -= set(replicas)
        runs = [(replica, replica.run) for replica in replicas]
        for replica in replicas:
            self._dispatcher.apply(self._scheduler.unload(replica.id, monotonic()))
        # New requests may start it again at once, so wait for the end of this run only.
        while any(  # noqa: ASYNC110 (the scheduler has no event to wait for)
            (run and replica.run is run) or self._state(replica) in _IN_TRANSITION
            for replica, run in runs
        ):
            await asyncio.sleep(POLL_SECONDS)

    async def engine_log(self, model: str, variant: str, lines: int = 200, replica: int = 0) -> str:
        copies = _named(await self._entry(model), variant)
        if not 0 <= replica < len(copies):
            message = f"`{variant}` has no replica {replica}."
            raise GatewayError(Code.INVALID_REQUEST, message, param="replica")
        return await self._backend.log(copies[replica], lines)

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


def _named(entry: ModelEntry, variant: str) -> list[Replica]:
    if copies := [replica for replica in entry.replicas if replica.spec.variant == variant]:
        return copies
    hint = suggest(variant, entry.config.variants)
    message = f"`{entry.name}` has no variant `{variant[:100]}`; {hint}"
    raise GatewayError(Code.INVALID_REQUEST, message, param="variant")
