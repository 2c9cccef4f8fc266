"""Turns a configuration into units, and the next configuration into as few changes as it can."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from time import monotonic
from typing import Any

from engines.fit import NoFit
from engines.installs.environment import revision
from engines.spec import Feature, Spec, Task
from gateway.config.schema import Config, ModelConfig, VariantConfig, specs_of
from gateway.errors import Code, GatewayError, suggest
from gateway.memory.variant import ResolvedVariant
from gateway.runtime.backend import Backend
from gateway.runtime.dispatcher import Dispatcher
from gateway.runtime.events import EventBus, Notice
from gateway.runtime.job import Model
from gateway.runtime.profiles import Profiles
from gateway.runtime.replica import Replica
from gateway.runtime.tasks import Tasks, in_thread
from gateway.scheduling.types import Prior, ReplicaSpec, Role

DEFAULT_IDLE_SECONDS = 15 * 60.0


@dataclass(frozen=True)
class ModelEntry:
    name: str
    config: ModelConfig
    replicas: Sequence[Replica]

    @cached_property
    def usable(self) -> list[Replica]:
        return [replica for replica in self.replicas if not replica.resolved.unavailable]

    @cached_property
    def task(self) -> Task:
        return task_of(self.config, [replica.resolved for replica in self.replicas])

    @cached_property
    def features(self) -> frozenset[Feature]:
        return frozenset().union(
            *(replica.resolved.features for replica in self.usable or self.replicas)
        )

    @cached_property
    def defaults(self) -> Mapping[str, Any]:
        """One set for the whole model, so that answers do not change with the variant."""
        infos = (replica.resolved.info for replica in self.replicas)
        published = next((info.sampling for info in infos if info and info.sampling), {})
        return {**published, **self.config.defaults}

    def known_as(self, name: str) -> Model:
        """The model under its own name, an alias, or the name of an adapter."""
        adapter = name if name in self.config.adapters else None
        return Model(
            name=self.name,
            adapter=adapter,
            task=self.task,
            defaults=self.defaults,
            features=self.features,
        )

    def candidates(self, pin: str | None) -> list[Replica]:
        """The units that a request might be sent to."""
        if pin is not None:
            return [replica for replica in self.usable if replica.spec.variant == pin]
        return [replica for replica in self.usable if replica.role is not Role.PINNED]


def task_of(config: ModelConfig, variants: Sequence[ResolvedVariant]) -> Task:
    return config.task or next((each.task for each in variants if each.info), Task.CHAT)


def roles(config: ModelConfig, variants: Sequence[ResolvedVariant]) -> Iterator[Role]:
    """Prompts do not leave the machine unasked, and vectors do not change their meaning."""
    one_only = task_of(config, variants) is not Task.CHAT
    served = any(variant.role is Role.AUTO for variant in config.variants.values())
    for variant, resolved in zip(config.variants.values(), variants, strict=True):
        if variant.role:
            yield variant.role
        elif one_only and served:
            yield Role.PINNED
        else:
            served = True
            yield Role.FALLBACK if resolved.engine.traits.external else Role.AUTO


def for_scheduler(replica: Replica, profile: Mapping[str, Any] | None) -> ReplicaSpec:
    config, resolved = replica.config, replica.resolved
    traits = resolved.engine.traits
    return ReplicaSpec(
        id=replica.id,
        model=replica.spec.model,
        name=replica.spec.variant,
        index=replica.index,
        fit=resolved.fit,
        role=replica.role,
        features=resolved.features,
        adapters=frozenset(config.lora),
        prior=Prior(
            speed=config.speed or traits.speed,
            prompt_speed=None if config.speed else traits.prompt_speed,
            stated=bool(config.speed),
            start_seconds=traits.start_seconds if config.start_time is None else config.start_time,
        ),
        profile=profile,
        preload=config.preload and replica.index == 0,
        resident=replica.index < config.replicas.min,
        idle_seconds=_idle_seconds(replica),
        unavailable=resolved.unavailable,
    )


def _idle_seconds(replica: Replica) -> float | None:
    stays = replica.config.preload and replica.index == 0
    match replica.config.idle_timeout:
        case None:
            return None if stays else DEFAULT_IDLE_SECONDS
        case "never":
            return None
        case seconds:
            return seconds


# An engine may be installed, or the hub come back, while the gateway runs.
FIRST_RECHECK_SECONDS = 10.0
LONGEST_RECHECK_SECONDS = 300.0
WATCH_INSTALLS_SECONDS = 2.0


class ModelRegistry:
    def __init__(
        self,
        config: Config,
        dispatcher: Dispatcher,
        backend: Backend,
        events: EventBus,
        tasks: Tasks,
    ) -> None:
        self.config = config
        self.entries: dict[str, ModelEntry] = {}
        """By model. One is missing until its weights have first been read."""
        self._dispatcher = dispatcher
        self._backend = backend
        self._events = events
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
        if owner not in self.entries:
            await asyncio.shield(self._first_surveys[owner])
        return self.entries[owner].known_as(name)

    async def change_to(self, config: Config, accepted: Callable[[], Awaitable[object]]) -> None:
        """`accepted` is awaited once nothing can refuse the change, just before it is made."""
        await asyncio.wait(self._first_surveys.values())
        async with self._changing:
            entries = await asyncio.gather(*(self._survey(config, name) for name in config.models))
            await self._refuse_regressions(config, entries)
            await accepted()
            await self._adopt(config, entries)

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
                    for model in list(self.entries):
                        await self._refresh(model, reprobe=True)

    async def _recheck_unavailable(self) -> None:
        seconds = FIRST_RECHECK_SECONDS
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._backend.grown.wait(), seconds)
            self._backend.grown.clear()
            await asyncio.wait(self._first_surveys.values())
            seconds = min(2 * seconds, LONGEST_RECHECK_SECONDS)
            async with self._changing:
                for entry in list(self.entries.values()):
                    if len(entry.usable) < len(entry.replicas):
                        await self._refresh(entry.name)

    async def _survey(self, config: Config, model: str, *, reprobe: bool = False) -> ModelEntry:
        """Read a model's weights and probe its engines, changing nothing yet.

        A variant that is as it was keeps its units, and so its running engine.
        """
        settings = config.models[model]
        wanted = [(spec, variant) for spec, variant in specs_of(config) if spec.model == model]
        variants = await asyncio.gather(*(self._resolve(*each, reprobe) for each in wanted))
        replicas = []
        for (spec, variant), resolved, role in zip(
            wanted, variants, roles(settings, variants), strict=True
        ):
            kept = [u for u in self._replicas(spec) if u.resolved is resolved and u.role is role]
            replicas += kept or [
                Replica(
                    id=next(self._ids),
                    index=index,
                    config=variant,
                    role=role,
                    resolved=resolved,
                )
                for index in range(variant.replicas.max)
            ]
        return ModelEntry(model, settings, replicas)

    async def _refuse_regressions(self, config: Config, entries: Sequence[ModelEntry]) -> None:
        """A slip in a path, a device or a size must not take down a variant that works."""
        room = {name: each.capacity_bytes for name, each in (await self._backend.read()).items()}
        same_devices = config.devices == self.config.devices

        def problem(resolved: ResolvedVariant) -> str | None:
            fit = resolved.fit(room) if same_devices else None
            return resolved.unavailable or (fit.reason if isinstance(fit, NoFit) else None)

        for replica in (replica for entry in entries for replica in entry.replicas):
            works = any(not problem(old.resolved) for old in self._replicas(replica.spec)[:1])
            if works and (cause := problem(replica.resolved)):
                message = (
                    f"{replica.spec.model} / {replica.spec.variant} would stop working: {cause}"
                )
                raise GatewayError(Code.INVALID_REQUEST, message)

    async def _adopt(self, config: Config, entries: Sequence[ModelEntry]) -> None:
        """Put a configuration in force with these lineups, all in one step."""
        dispatcher, scheduler = self._dispatcher, self._dispatcher.scheduler
        new = [u for entry in entries for u in entry.replicas if u.id not in dispatcher.replicas]
        await self.save_profiles()
        profiles = {u.id: await in_thread(self._profiles.load, u.resolved.identity) for u in new}

        before = self._current_ids()
        self.config = config
        self.entries = {name: each for name, each in self.entries.items() if name in config.models}
        self.entries |= {entry.name: entry for entry in entries}
        dispatcher.replicas |= {replica.id: replica for replica in new}
        variants = [for_scheduler(replica, profiles[replica.id]) for replica in new]
        dispatcher.apply(scheduler.add(variants, monotonic()))
        dispatcher.apply(scheduler.retire(sorted(before - self._current_ids()), monotonic()))
        for replica in new:
            if replica.index == 0 and (cause := replica.resolved.unavailable):
                name = f"{replica.spec.model} / {replica.spec.variant}"
                self._events.warn(f"{name} is unavailable: {cause}")

    async def save_profiles(self) -> bool:
        """Returns whether all are stored."""
        scheduler = self._dispatcher.scheduler
        usable = [replica for entry in self.entries.values() for replica in entry.usable]
        # Copies of a variant share an identity, and the best measured speaks for them.
        usable.sort(key=lambda replica: scheduler.view(replica.id).samples)
        learnt = {u.resolved.identity: (u.spec, scheduler.profile(u.id)) for u in usable}
        return all([await in_thread(self._profiles.save, key, *learnt[key]) for key in learnt])

    async def _resolve(self, spec: Spec, variant: VariantConfig, reprobe: bool) -> ResolvedVariant:
        same = [u for u in self._replicas(spec) if u.spec == spec and u.config == variant]
        old = same[0].resolved if same else None
        if old and not old.unavailable and not reprobe:
            return old
        new = await self._backend.resolve(spec, variant)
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
        self._events.publish(Notice(level="info", message=message))
        return new

    def _replicas(self, spec: Spec) -> list[Replica]:
        entry = self.entries.get(spec.model)
        return [u for u in entry.replicas if u.spec.variant == spec.variant] if entry else []

    def _current_ids(self) -> set[int]:
        return {replica.id for entry in self.entries.values() for replica in entry.replicas}
