"""What an administrator can ask of a variant."""

import asyncio
from time import monotonic
from weakref import WeakSet

from gateway.errors import Code, GatewayError
from gateway.runtime.catalog import Catalog
from gateway.runtime.dispatcher import Dispatcher
from gateway.runtime.lineup import Lineup
from gateway.runtime.machines import Machines
from gateway.runtime.unit import Unit
from gateway.scheduling.inputs import Role
from gateway.scheduling.views import State
from gateway.spelling import suggest

LOOK_SECONDS = 0.05

_ON_ITS_WAY = (State.STARTING, State.DRAINING, State.STOPPING)


class Controls:
    def __init__(self, catalog: Catalog, dispatcher: Dispatcher, machines: Machines) -> None:
        self._catalog = catalog
        self._machines = machines
        self._dispatcher = dispatcher
        self._scheduler = dispatcher.scheduler
        self._loading: WeakSet[Unit] = WeakSet()
        """Those last asked to load, and not since to unload."""

    async def load(self, model: str, variant: str | None) -> None:
        """Return once it is ready. Without `variant`, that is the best one for one user."""
        lineup = await self._lineup(model)
        unit = self._best(lineup) if variant is None else _named(lineup, variant)[0]
        self._dispatcher.apply(self._scheduler.load(unit.id, monotonic()))
        self._loading.add(unit)
        deadline = monotonic() + self._scheduler.limits.max_wait_seconds
        while (state := self._state(unit)) is not State.READY:
            if state is None or unit not in self._loading:
                message = f"`{unit.spec.variant}` was unloaded or replaced before it was ready."
                raise GatewayError(Code.ENGINE_UNAVAILABLE, message)
            if state in (State.PREPARING, State.STARTING, State.WAKING):
                deadline = monotonic() + self._scheduler.limits.max_wait_seconds
            elif state is State.FAILED or monotonic() > deadline:
                detail = self._scheduler.view(unit.id).detail
                raise GatewayError(
                    Code.ENGINE_UNAVAILABLE, f"`{unit.spec.variant}` did not start: {detail}"
                )
            await asyncio.sleep(LOOK_SECONDS)

    async def unload(self, model: str, variant: str | None) -> None:
        """Return once it has drained and stopped. Without `variant`, all of the model's do."""
        lineup = await self._lineup(model)
        if variant is not None:
            _named(lineup, variant)
        # Those that a reload has retired may be serving still.
        everyone = self._dispatcher.units_of(lineup.name)
        units = [unit for unit in everyone if variant in (None, unit.spec.variant)]
        self._loading -= set(units)
        runs = [(unit, unit.run) for unit in units]
        for unit in units:
            self._dispatcher.apply(self._scheduler.unload(unit.id, monotonic()))
        # New requests may start it again at once, so it is the old run whose end counts.
        while any(  # noqa: ASYNC110 (the scheduler announces nothing; it can only be asked)
            (run and unit.run is run) or self._state(unit) in _ON_ITS_WAY for unit, run in runs
        ):
            await asyncio.sleep(LOOK_SECONDS)

    async def engine_log(self, model: str, variant: str, lines: int = 200, replica: int = 0) -> str:
        copies = _named(await self._lineup(model), variant)
        if not 0 <= replica < len(copies):
            message = f"`{variant}` has no replica {replica}."
            raise GatewayError(Code.INVALID_REQUEST, message, param="replica")
        return await self._machines.log(copies[replica], lines)

    async def _lineup(self, name: str) -> Lineup:
        model = await self._catalog.model(name)
        return self._catalog.lineups[model.name]

    def _best(self, lineup: Lineup) -> Unit:
        def merit(unit: Unit) -> tuple[bool, bool, float]:
            view = self._scheduler.view(unit.id)
            return view.fit is not None, unit.role is Role.AUTO, view.speed.get(1, 0.0)

        return max(lineup.usable or lineup.units, key=merit)

    def _state(self, unit: Unit) -> State | None:
        return self._scheduler.state(unit.id) if unit.id in self._dispatcher.units else None


def _named(lineup: Lineup, variant: str) -> list[Unit]:
    if copies := [unit for unit in lineup.units if unit.spec.variant == variant]:
        return copies
    hint = suggest(variant, lineup.config.variants)
    message = f"`{lineup.name}` has no variant `{variant[:100]}`; {hint}"
    raise GatewayError(Code.INVALID_REQUEST, message, param="variant")
