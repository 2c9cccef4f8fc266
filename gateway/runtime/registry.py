"""The configuration in force, and every model's replicas. Each change to them is one commit."""

import asyncio
import itertools
from collections.abc import (
    AsyncIterator,
    Callable,
    Collection,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import cached_property
from time import monotonic
from typing import Any

from engines.fit import Fit
from engines.spec import Feature, Spec, Task
from gateway.config.schema import Config, ModelConfig, VariantConfig, spec_of, specs_of
from gateway.errors import Code, GatewayError, suggest
from gateway.memory.variant import ResolvedVariant
from gateway.runtime.backend import Backend
from gateway.runtime.dispatcher import Dispatcher
from gateway.runtime.events import EventBus
from gateway.runtime.profiles import Profiles
from gateway.runtime.replica import Replica
from gateway.runtime.request import Model
from gateway.runtime.resolver import Recheck, Resolver
from gateway.runtime.tasks import Tasks, in_thread
from gateway.scheduling.types import Role

# Each commit has the scheduler review every model, so a library's models share them.
MODELS_PER_COMMIT = 25


@dataclass(frozen=True)
class ModelEntry:
    """One model, with every replica of each of its variants."""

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
        return frozenset().union(*(r.resolved.features for r in self.usable or self.replicas))

    @cached_property
    def fallback_features(self) -> frozenset[Feature]:
        local = [r.resolved.features for r in self.usable if r.role is Role.AUTO]
        return self.features.difference(*local) if local else frozenset()

    @cached_property
    def vocabulary(self) -> int:
        """How many token ids the model has, or 0 if some variant's weights do not say."""
        infos = [r.resolved.info for r in self.replicas if r.role is not Role.FALLBACK]
        sizes = [info.vocabulary if info else 0 for info in infos]
        return max(sizes) if sizes and all(sizes) else 0

    @cached_property
    def defaults(self) -> Mapping[str, Any]:
        """One set for the whole model, so that answers do not change with the variant."""
        infos = (replica.resolved.info for replica in self.replicas)
        published = next((info.sampling for info in infos if info and info.sampling), {})
        return {**published, **self.config.defaults}

    def best_for_one_user(self, speed_of: Callable[[Replica], float | None]) -> Replica:
        """The fastest replica that fits, `auto` ones first. A speed of `None` means no fit."""

        def rank(replica: Replica) -> tuple[bool, bool, float]:
            speed = speed_of(replica)
            return speed is not None, replica.role is Role.AUTO, speed or 0.0

        return max(self.usable or self.replicas, key=rank)

    @cached_property
    def by_name(self) -> Mapping[str, Model]:
        """The model under its own name, and those of its aliases, presets and adapters."""
        return {name: self._known_as(name) for name in (self.name, *self.config.other_names)}

    def _known_as(self, name: str) -> Model:
        preset = self.config.presets.get(name)
        adapter = name if name in self.config.adapters else None
        return Model(
            name=self.name,
            adapter=adapter,
            task=self.task,
            defaults=preset.defaults_over(self.defaults) if preset else self.defaults,
            system=preset.system if preset and preset.system is not None else self.config.system,
            features=self.features,
            fallback_features=self.fallback_features,
            vocabulary=self.vocabulary,
        )


def task_of(config: ModelConfig, variants: Sequence[ResolvedVariant]) -> Task:
    return config.task or next((each.task for each in variants if each.info), Task.CHAT)


def roles(config: ModelConfig, variants: Sequence[ResolvedVariant]) -> Iterator[Role]:
    """Each variant's role: as configured, or else a safe default.

    An external server is a fallback, so that prompts stay on this machine. An embedding or rerank
    model has one `auto` variant, as the outputs of two cannot be compared.
    """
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


class ModelRegistry:
    def __init__(
        self,
        config: Config,
        dispatcher: Dispatcher,
        backend: Backend,
        resolver: Resolver,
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
        self._resolver = resolver
        self._ids = itertools.count()
        self._opening: dict[str, asyncio.Task[None]] = {}
        self._lock = asyncio.Lock()
        self._started: set[str] = set()
        """The identities of the variants that have been started, and so have something to save."""
        self._missing_engines: set[str] = set()

    def open(self, on_disk: Collection[str], *, preload_best: bool) -> None:
        """Each model is inspected in its own task, so that a slow hub holds up no other.

        Those `on_disk` may be hundreds, and take turns, so that the server answers meanwhile.
        """
        previous = None
        for model in (name for name in self.config.models if name not in on_disk):
            opening = self._open(model, preload_best, previous)
            self._opening[model] = previous = self._tasks.spawn(opening)
        previous, names = None, list(on_disk)
        for first in range(0, len(names), MODELS_PER_COMMIT):
            batch = names[first : first + MODELS_PER_COMMIT]
            previous = self._tasks.spawn(self._open_batch(batch, previous))
            self._opening |= dict.fromkeys(batch, previous)

    async def model(self, name: str) -> Model:
        owner = self.config.names.get(name)
        if owner is None:
            message = f"There is no model `{name[:200]}`; {suggest(name, self.config.names)}"
            raise GatewayError(Code.MODEL_NOT_FOUND, message, param="model")
        if owner not in self.entries:
            await asyncio.shield(self._opening[owner])
        return self.entries[owner].by_name[name]

    async def change_models(self, models: Mapping[str, ModelConfig], gone: Collection[str]) -> None:
        """Add or replace some models and drop others, and leave the rest as they are."""
        async with self.changing():
            staying = {name: each for name, each in self.config.models.items() if name not in gone}
            config = self.config.with_models({**staying, **models})
            await self.commit([await self.inspect(config, name) for name in models], config)

    def note_start(self, replica: Replica) -> None:
        self._started.add(replica.resolved.identity)

    async def save_profiles(self) -> bool:
        """Returns whether all are stored."""
        scheduler = self._dispatcher.scheduler
        everyone = (replica for entry in self.entries.values() for replica in entry.usable)
        usable = [replica for replica in everyone if replica.resolved.identity in self._started]
        # A variant's replicas share one profile, which comes from the one with most samples.
        usable.sort(key=lambda replica: scheduler.view(replica.id).samples)
        learnt = {r.resolved.identity: (r.spec, scheduler.profile(r.id)) for r in usable}
        return all([await in_thread(self._profiles.save, key, *learnt[key]) for key in learnt])

    async def _open(
        self, model: str, preload_best: bool, previous: asyncio.Task[None] | None
    ) -> None:
        entry = await self.inspect(self.config, model)
        if preload_best:  # Of the first model that can be served.
            if previous:
                await asyncio.wait([previous])
            if not any(variant.preload for _, variant in specs_of(self.config)):
                self._preload_best(entry, await self.capacity())
        await self.commit([entry])

    async def _open_batch(self, models: list[str], previous: asyncio.Task[None] | None) -> None:
        if previous:
            await asyncio.wait([previous])
        await self.commit([await self.inspect(self.config, model) for model in models])

    def _preload_best(self, entry: ModelEntry, capacity: Mapping[str, int]) -> None:
        """Set `preload` on one variant. The scheduler has not seen them yet, so priors decide."""

        def prior_speed(replica: Replica) -> float | None:
            fit, traits = replica.resolved.fit(capacity), replica.resolved.engine.traits
            return fit.pace * traits.speed.get(1, 0) if isinstance(fit, Fit) else None

        best = entry.best_for_one_user(prior_speed)
        if entry.usable and prior_speed(best) is not None:
            old, best.config = best.config, best.config.model_copy(update={"preload": True})
            self.config = self.config.with_variants(lambda v: best.config if v is old else v)

    @asynccontextmanager
    async def changing(self) -> AsyncIterator[None]:
        """Changes are made one at a time, and only after every model has an entry."""
        if self._opening:
            await asyncio.wait(self._opening.values())
        async with self._lock:
            yield

    def stop_retired(self, replicas: Iterable[Replica]) -> None:
        """Do not let these go on serving until their successors are ready. Requests will wait."""
        dispatcher, current = self._dispatcher, self.current_ids()
        for replica in replicas:
            if replica.run and replica.id not in current:
                dispatcher.apply(dispatcher.scheduler.unload(replica.id, monotonic()))

    async def inspect(
        self, config: Config, model: str, recheck: Recheck = Recheck.NOTHING, only: str = ""
    ) -> ModelEntry:
        """Read a model's weights and probe its engines, without putting the result in force.

        An unchanged variant keeps its replicas, and so its running engines. `only` may name the
        one variant to which `recheck` applies.
        """
        settings = config.models[model]
        wanted = [(spec_of(model, settings, n, v), v) for n, v in settings.variants.items()]
        variants = await asyncio.gather(
            *(
                self._resolve(
                    spec, variant, recheck if only in ("", spec.variant) else Recheck.NOTHING
                )
                for spec, variant in wanted
            )
        )
        replicas = []
        for (spec, variant), resolved, role in zip(
            wanted, variants, roles(settings, variants), strict=True
        ):
            kept = [r for r in self.replicas_of(spec) if r.resolved is resolved and r.role is role]
            replicas += kept or [
                Replica(id=next(self._ids), index=i, config=variant, role=role, resolved=resolved)
                for i in range(variant.replicas.max)
            ]
        return ModelEntry(model, settings, replicas)

    async def _resolve(
        self, spec: Spec, variant: VariantConfig, recheck: Recheck
    ) -> ResolvedVariant:
        replicas = [r for r in self.replicas_of(spec) if r.spec == spec and r.config == variant]
        return await self._resolver.resolve(spec, variant, replicas, recheck)

    async def commit(self, entries: Sequence[ModelEntry], config: Config | None = None) -> None:
        """Put these entries in force, and in the same step any new configuration."""
        dispatcher, scheduler = self._dispatcher, self._dispatcher.scheduler
        current = self.current_ids()
        coming = [r for entry in entries for r in entry.replicas if r.id not in current]
        await self.save_profiles()
        load = self._profiles.load
        profiles = await in_thread(lambda: {r: load(r.resolved.identity) for r in coming})

        # After a rollback, some of them may be retired replicas that are still known.
        known = [replica.id for replica in coming if replica.id in dispatcher.replicas]
        new = [replica for replica in coming if replica.id not in known]
        for replica in (replica for replica in new if replica.index == 0):
            self._announce(replica)
        before = self.current_ids()
        self.config = config = config or self.config
        self.entries = {name: each for name, each in self.entries.items() if name in config.models}
        self.entries |= {entry.name: entry for entry in entries}
        dispatcher.replicas |= {replica.id: replica for replica in new}
        specs = [replica.for_scheduler(profiles[replica]) for replica in new]
        scheduler.reinstate(known, monotonic())
        dispatcher.apply(scheduler.add(specs, monotonic()))
        dispatcher.apply(scheduler.retire(sorted(before - self.current_ids()), monotonic()))

    def _announce(self, new: Replica) -> None:
        if cause := new.resolved.unavailable:
            # An engine that nobody asked for by name is missed once, and not for every model.
            if not (new.config.is_alternative and cause in self._missing_engines):
                self._events.warn(f"{new.label} is unavailable: {cause}")
            self._missing_engines.update(filter(None, [new.resolved.missing_engine]))
            return
        if old := next((r for r in self.replicas_of(new.spec) if r.spec == new.spec), None):
            self._resolver.announce(old, new)
        if new.vision_problem:
            self._events.warn(f"{new.label} takes no images. {new.vision_problem}")

    async def capacity(self) -> dict[str, int]:
        return {name: each.capacity_bytes for name, each in (await self._backend.read()).items()}

    def replicas(self) -> list[Replica]:
        return [replica for entry in self.entries.values() for replica in entry.replicas]

    def replicas_of(self, spec: Spec) -> list[Replica]:
        entry = self.entries.get(spec.model)
        return [r for r in entry.replicas if r.spec.variant == spec.variant] if entry else []

    def current_ids(self) -> set[int]:
        return {replica.id for replica in self.replicas()}
