"""Turns a configuration into units, and the next configuration into as few changes as it can."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from time import monotonic

from engines.fit import NoFit
from engines.installs.environment import revision
from engines.spec import Spec
from gateway.config.schema import Config, VariantConfig
from gateway.config.specs import specs_of
from gateway.errors import Code, GatewayError
from gateway.memory.blueprint import Blueprint
from gateway.runtime.background import Tasks, in_thread
from gateway.runtime.dispatcher import Dispatcher
from gateway.runtime.job import Model
from gateway.runtime.journal import Journal, Notice
from gateway.runtime.lineup import Lineup, for_scheduler, roles
from gateway.runtime.machines import Machines
from gateway.runtime.profiles import Profiles
from gateway.runtime.unit import Unit
from gateway.spelling import suggest

# An engine may be installed, or the hub come back, while the gateway runs.
FIRST_RECHECK_SECONDS = 10.0
LONGEST_RECHECK_SECONDS = 300.0
WATCH_INSTALLS_SECONDS = 2.0


class Catalog:
    def __init__(
        self,
        config: Config,
        dispatcher: Dispatcher,
        machines: Machines,
        journal: Journal,
        tasks: Tasks,
    ) -> None:
        self.config = config
        self.lineups: dict[str, Lineup] = {}
        """By model. One is missing until its weights have first been read."""
        self._dispatcher = dispatcher
        self._machines = machines
        self._journal = journal
        self._tasks = tasks
        self._profiles = Profiles()
        self._ids = itertools.count()
        self._first_surveys: dict[str, asyncio.Task[None]] = {}
        self._changing = asyncio.Lock()

    def open(self) -> None:
        """Each model is surveyed on its own, so that a slow hub holds up no other."""
        for model in self.config.models:
            self._first_surveys[model] = self._tasks.spawn(self._refresh(model))
        self._tasks.spawn(self._recheck_unavailable())
        self._tasks.spawn(self._follow_installs(revision()))

    async def model(self, name: str) -> Model:
        owner = self.config.names.get(name)
        if owner is None:
            message = f"There is no model `{name[:200]}`; {suggest(name, self.config.names)}"
            raise GatewayError(Code.MODEL_NOT_FOUND, message, param="model")
        if owner not in self.lineups:
            await asyncio.shield(self._first_surveys[owner])
        return self.lineups[owner].known_as(name)

    async def change_to(self, config: Config, accepted: Callable[[], Awaitable[object]]) -> None:
        """`accepted` is awaited once nothing can refuse the change, just before it is made."""
        await asyncio.wait(self._first_surveys.values())
        async with self._changing:
            lineups = await asyncio.gather(*(self._survey(config, name) for name in config.models))
            await self._refuse_regressions(config, lineups)
            await accepted()
            await self._adopt(config, lineups)

    async def _refresh(self, model: str, *, reprobe: bool = False) -> None:
        await self._adopt(self.config, [await self._survey(self.config, model, reprobe=reprobe)])

    async def _follow_installs(self, known: object) -> None:
        """Variants change over to a tuned or upgraded engine as they would in a reload."""
        while True:
            await asyncio.sleep(WATCH_INSTALLS_SECONDS)
            if (now := await in_thread(revision)) != known:
                known = now
                await asyncio.wait(self._first_surveys.values())
                async with self._changing:
                    for model in list(self.lineups):
                        await self._refresh(model, reprobe=True)

    async def _recheck_unavailable(self) -> None:
        seconds = FIRST_RECHECK_SECONDS
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._machines.grown.wait(), seconds)
            self._machines.grown.clear()
            await asyncio.wait(self._first_surveys.values())
            seconds = min(2 * seconds, LONGEST_RECHECK_SECONDS)
            async with self._changing:
                for lineup in list(self.lineups.values()):
                    if len(lineup.usable) < len(lineup.units):
                        await self._refresh(lineup.name)

    async def _survey(self, config: Config, model: str, *, reprobe: bool = False) -> Lineup:
        """Read a model's weights and probe its engines, changing nothing yet.

        A variant that is as it was keeps its units, and so its running engine.
        """
        settings = config.models[model]
        wanted = [(spec, variant) for spec, variant in specs_of(config) if spec.model == model]
        blueprints = await asyncio.gather(*(self._blueprint(*each, reprobe) for each in wanted))
        units = []
        for (spec, variant), blueprint, role in zip(
            wanted, blueprints, roles(settings, blueprints), strict=True
        ):
            kept = [u for u in self._units(spec) if u.blueprint is blueprint and u.role is role]
            units += kept or [
                Unit(
                    id=next(self._ids),
                    replica=replica,
                    config=variant,
                    role=role,
                    blueprint=blueprint,
                )
                for replica in range(variant.replicas.max)
            ]
        return Lineup(model, settings, units)

    async def _refuse_regressions(self, config: Config, lineups: Sequence[Lineup]) -> None:
        """A slip in a path, a device or a size must not take down a variant that works."""
        room = {name: each.capacity_bytes for name, each in (await self._machines.read()).items()}
        same_devices = config.devices == self.config.devices

        def problem(blueprint: Blueprint) -> str | None:
            fit = blueprint.fit(room) if same_devices else None
            return blueprint.unavailable or (fit.reason if isinstance(fit, NoFit) else None)

        for unit in (unit for lineup in lineups for unit in lineup.units):
            works = any(not problem(old.blueprint) for old in self._units(unit.spec)[:1])
            if works and (cause := problem(unit.blueprint)):
                message = f"{unit.spec.model} / {unit.spec.variant} would stop working: {cause}"
                raise GatewayError(Code.INVALID_REQUEST, message)

    async def _adopt(self, config: Config, lineups: Sequence[Lineup]) -> None:
        """Put a configuration in force with these lineups, all in one step."""
        dispatcher, scheduler = self._dispatcher, self._dispatcher.scheduler
        new = [u for lineup in lineups for u in lineup.units if u.id not in dispatcher.units]
        await self.save_profiles()
        profiles = {u.id: await in_thread(self._profiles.load, u.blueprint.identity) for u in new}

        before = self._current_ids()
        self.config = config
        self.lineups = {name: each for name, each in self.lineups.items() if name in config.models}
        self.lineups |= {lineup.name: lineup for lineup in lineups}
        dispatcher.units |= {unit.id: unit for unit in new}
        variants = [for_scheduler(unit, profiles[unit.id]) for unit in new]
        dispatcher.apply(scheduler.add(variants, monotonic()))
        dispatcher.apply(scheduler.retire(sorted(before - self._current_ids()), monotonic()))
        for unit in new:
            if unit.replica == 0 and (cause := unit.blueprint.unavailable):
                name = f"{unit.spec.model} / {unit.spec.variant}"
                self._journal.warn(f"{name} is unavailable: {cause}")

    async def save_profiles(self) -> bool:
        """Returns whether all are stored."""
        scheduler = self._dispatcher.scheduler
        usable = [unit for lineup in self.lineups.values() for unit in lineup.usable]
        # Copies of a variant share an identity, and the best measured speaks for them.
        usable.sort(key=lambda unit: scheduler.view(unit.id).samples)
        learnt = {u.blueprint.identity: (u.spec, scheduler.profile(u.id)) for u in usable}
        return all([await in_thread(self._profiles.save, key, *learnt[key]) for key in learnt])

    async def _blueprint(self, spec: Spec, variant: VariantConfig, reprobe: bool) -> Blueprint:
        same = [u for u in self._units(spec) if u.spec == spec and u.config == variant]
        old = same[0].blueprint if same else None
        if old and not old.unavailable and not reprobe:
            return old
        new = await self._machines.draw(spec, variant)
        if old is None or old.unavailable:
            return old if old and old.unavailable == new.unavailable else new
        # Only this machine's installs are watched, so only its engines are compared.
        local = [u for u in same if u.run and not any(d.node for d in u.run.fit.devices)]
        outdated = any(
            u.run and u.run.instance.loaded.build not in (None, new.build) for u in local
        )
        if new.unavailable or (new.version == old.version and not outdated):
            old.build = old.build if new.unavailable else new.build
            return old
        message = f"{spec.model} / {spec.variant} changes over to {new.build}."
        self._journal.write(Notice(level="info", message=message))
        return new

    def _units(self, spec: Spec) -> list[Unit]:
        lineup = self.lineups.get(spec.model)
        return [u for u in lineup.units if u.spec.variant == spec.variant] if lineup else []

    def _current_ids(self) -> set[int]:
        return {unit.id for lineup in self.lineups.values() for unit in lineup.units}
