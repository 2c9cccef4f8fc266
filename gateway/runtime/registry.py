"""Every model's replicas, kept in step with the configuration, the engines and the weights."""

import asyncio
import itertools
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from time import monotonic
from typing import Any

from engines.fit import Fit, NoFit
from engines.installs.environment import revision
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
from gateway.runtime.resolver import FileChange, Recheck, Resolver
from gateway.runtime.rollback import put_on_trial, template_problem, with_variant
from gateway.runtime.tasks import Tasks, in_thread
from gateway.scheduling.types import Role, State

# An engine may be installed, or the hub come back, while the gateway runs.
FIRST_RECHECK_SECONDS = 10.0
LONGEST_RECHECK_SECONDS = 300.0
WATCH_SECONDS = 2.0
# A mistake in an engine's flags shows within this time, even in one that must first import torch.
TRIAL_REPLY_SECONDS = 15.0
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

    def known_as(self, name: str) -> Model:
        """The model under its own name, an alias, or the name of a preset or an adapter."""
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
        events: EventBus,
        tasks: Tasks,
    ) -> None:
        self.config = config
        self.entries: dict[str, ModelEntry] = {}
        """By model. One is missing until its weights have first been read."""
        self.rollbacks: list[str] = []
        """What has gone back to its old settings since the last reload, and why."""
        self._dispatcher = dispatcher
        self._backend = backend
        self._events = events
        self._tasks = tasks
        self._profiles = Profiles()
        self._resolver = Resolver(backend, events)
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
        self._tasks.every(WATCH_SECONDS, self._watch_files)
        self._tasks.spawn(self._recheck_unavailable())
        self._tasks.spawn(self._watch_installs(revision()))

    async def model(self, name: str) -> Model:
        owner = self.config.names.get(name)
        if owner is None:
            message = f"There is no model `{name[:200]}`; {suggest(name, self.config.names)}"
            raise GatewayError(Code.MODEL_NOT_FOUND, message, param="model")
        if owner not in self.entries:
            await asyncio.shield(self._opening[owner])
        return self.entries[owner].known_as(name)

    async def reload(self, config: Config, accepted: Callable[[], Awaitable[object]]) -> None:
        """`accepted` is awaited once nothing can refuse the change, just before it is made."""
        async with self._changing():
            inspections = (self._inspect(config, name, Recheck.RELOAD) for name in config.models)
            entries = await asyncio.gather(*inspections)
            await self._refuse_regressions(config, entries)
            await accepted()
            for replica in (replica for entry in entries for replica in entry.usable):
                await self._resolver.accept(replica, replacing=True)
                put_on_trial(replica, self._replicas(replica.spec))
            await self._commit(entries, config)
            self.rollbacks = []
            self._dispatcher.apply(self._dispatcher.scheduler.abort_hung(monotonic()))
            # Every vector made after this reload must come from the weights that it has accepted.
            everyone = self._dispatcher.replicas.values()
            self._stop_retired([r for r in everyone if r.resolved.task is Task.EMBEDDING])

    async def await_trials(self) -> list[str]:
        """Give the starts that a reload has begun a short time to fail. Returns `rollbacks`."""
        scheduler, deadline = self._dispatcher.scheduler, monotonic() + TRIAL_REPLY_SECONDS
        trials = [r for entry in self.entries.values() for r in entry.replicas if r.forerunners]

        def is_undecided(replica: Replica) -> bool:
            if not (replica.forerunners and replica.id in self._dispatcher.replicas):
                return False
            return scheduler.is_wanted(replica.id) or scheduler.state(replica.id) is State.STARTING

        while any(map(is_undecided, trials)) and monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        return self.rollbacks

    def started(self, replica: Replica) -> None:
        replica.has_started = True
        for copy in self._replicas(replica.spec):
            if copy.resolved is replica.resolved:
                copy.forerunners = ()

    async def roll_back(self, failed: Replica, cause: str) -> None:
        """Put its forerunners back in its place. Requests that wait for it then go to them."""
        async with self._changing():
            spec, old = failed.spec, failed.forerunners
            if not old or failed not in self._replicas(spec):
                return
            serves = (
                any(replica.run for replica in old) and old[0].resolved.task is not Task.EMBEDDING
            )
            if not serves and await self._resolver.is_outdated(old[0].resolved):
                return  # The files that they need have been replaced.
            config = with_variant(self.config, spec.model, spec.variant, old[0].config)
            settings = config.models[spec.model]
            others = [
                r for r in self.entries[spec.model].replicas if r.spec.variant != spec.variant
            ]
            order = list(settings.variants)
            replicas = sorted([*others, *old], key=lambda r: order.index(r.spec.variant))
            await self._commit([ModelEntry(spec.model, settings, replicas)], config)
            message = f"{failed.label} has gone back to its old settings, as the new ones failed."
            self.rollbacks.append(f"{message} {cause}")
            self._events.warn(self.rollbacks[-1])

    async def change_models(self, models: Mapping[str, ModelConfig], gone: Collection[str]) -> None:
        """Add or replace some models and drop others, and leave the rest as they are."""
        async with self._changing():
            staying = {name: each for name, each in self.config.models.items() if name not in gone}
            config = self.config.with_models({**staying, **models})
            await self._commit([await self._inspect(config, name) for name in models], config)

    async def confirm(self, replica: Replica) -> bool:
        """False if its files are not those that it was planned for. It then has a successor."""
        self._started.add(replica.resolved.identity)
        if not await self._resolver.is_outdated(replica.resolved):
            await self._resolver.accept(replica, replacing=False)
            return True
        await self._take_files(replica)
        return replica.id in self._current_ids()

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
        entry = await self._inspect(self.config, model)
        if preload_best:  # Of the first model that can be served.
            if previous:
                await asyncio.wait([previous])
            if not any(variant.preload for _, variant in specs_of(self.config)):
                self._preload_best(entry, await self._capacity())
        await self._commit([entry])

    async def _open_batch(self, models: list[str], previous: asyncio.Task[None] | None) -> None:
        if previous:
            await asyncio.wait([previous])
        await self._commit([await self._inspect(self.config, model) for model in models])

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
    async def _changing(self) -> AsyncIterator[None]:
        """Changes are made one at a time, and only after every model has an entry."""
        if self._opening:
            await asyncio.wait(self._opening.values())
        async with self._lock:
            yield

    async def _watch_installs(self, known: object) -> None:
        """Change over to an engine that has been tuned or upgraded, as in a reload."""
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            if (latest := await in_thread(revision)) == known:
                continue
            known = latest
            async with self._changing():
                await self._recheck(list(self.entries), Recheck.INSTALL)

    async def _watch_files(self) -> None:
        """A running engine keeps the files that it loaded, unless they are being overwritten."""
        firsts = [r for e in self.entries.values() for r in e.replicas if r.index == 0]
        for first in await self._resolver.worth_polling(firsts):
            replicas = self._replicas(first.spec)
            change = await self._resolver.poll(replicas) if first in replicas else None
            if change is FileChange.REPLACED and any(replica.run for replica in replicas):
                self._resolver.announce_waiting(first)
            elif change:
                await self._take_files(first)
                if change is FileChange.OVERWRITTEN:
                    self._stop_retired(replicas)

    def _stop_retired(self, replicas: Iterable[Replica]) -> None:
        """Do not let these go on serving until their successors are ready. Requests will wait."""
        dispatcher, current = self._dispatcher, self._current_ids()
        for replica in replicas:
            if replica.run and replica.id not in current:
                dispatcher.apply(dispatcher.scheduler.unload(replica.id, monotonic()))

    async def _take_files(self, replica: Replica) -> None:
        async with self._changing():
            if replica.id in self._current_ids():
                spec = replica.spec
                entry = await self._inspect(self.config, spec.model, Recheck.FILES, spec.variant)
                await self._commit([entry])

    async def _recheck_unavailable(self) -> None:
        seconds = FIRST_RECHECK_SECONDS
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._backend.grown.wait(), seconds)
            self._backend.grown.clear()
            seconds = min(2 * seconds, LONGEST_RECHECK_SECONDS)
            async with self._changing():
                lacking = [n for n, e in self.entries.items() if len(e.usable) < len(e.replicas)]
                await self._recheck(lacking, Recheck.NOTHING)

    async def _recheck(self, models: Iterable[str], recheck: Recheck) -> None:
        for model in models:
            entry = await self._inspect(self.config, model, recheck)
            if entry.replicas != self.entries[model].replicas:
                await self._commit([entry])

    async def _inspect(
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
            kept = [r for r in self._replicas(spec) if r.resolved is resolved and r.role is role]
            replicas += kept or [
                Replica(id=next(self._ids), index=i, config=variant, role=role, resolved=resolved)
                for i in range(variant.replicas.max)
            ]
        return ModelEntry(model, settings, replicas)

    async def _resolve(
        self, spec: Spec, variant: VariantConfig, recheck: Recheck
    ) -> ResolvedVariant:
        replicas = [r for r in self._replicas(spec) if r.spec == spec and r.config == variant]
        return await self._resolver.resolve(spec, variant, replicas, recheck)

    async def _refuse_regressions(self, config: Config, entries: Sequence[ModelEntry]) -> None:
        """A mistyped path, device or size must not take down a variant that works."""
        capacity, same_devices = await self._capacity(), config.devices == self.config.devices

        def problem(resolved: ResolvedVariant) -> str | None:
            fit = resolved.fit(capacity) if same_devices else None
            return resolved.unavailable or (fit.reason if isinstance(fit, NoFit) else None)

        for new in (replica for entry in entries for replica in entry.replicas):
            old = next((replica.resolved for replica in self._replicas(new.spec)), None)
            if old is None or problem(old):
                continue
            cause = problem(new.resolved)
            if not cause and new.spec.chat_template and new.resolved is not old:
                cause = await in_thread(template_problem, old, new.resolved)
            if cause:
                raise GatewayError(Code.INVALID_REQUEST, f"{new.label} would stop working: {cause}")
        # A variant that is named after an inferred engine can change its name with its weights.
        for entry in (entry for entry in entries if entry.name in self.entries):
            before = (problem(replica.resolved) for replica in self.entries[entry.name].replicas)
            causes = [problem(replica.resolved) for replica in entry.replicas]
            if all(causes) and not all(before):
                message = f"{entry.name} would stop working: {causes[0]}"
                raise GatewayError(Code.INVALID_REQUEST, message)

    async def _commit(self, entries: Sequence[ModelEntry], config: Config | None = None) -> None:
        """Put these entries in force, and in the same step any new configuration."""
        dispatcher, scheduler = self._dispatcher, self._dispatcher.scheduler
        current = self._current_ids()
        coming = [r for entry in entries for r in entry.replicas if r.id not in current]
        await self.save_profiles()
        load = self._profiles.load
        profiles = await in_thread(lambda: {r: load(r.resolved.identity) for r in coming})

        # After a rollback, some of them may be retired replicas that are still known.
        known = [replica.id for replica in coming if replica.id in dispatcher.replicas]
        new = [replica for replica in coming if replica.id not in known]
        for replica in (replica for replica in new if replica.index == 0):
            self._announce(replica)
        before = self._current_ids()
        self.config = config = config or self.config
        self.entries = {name: each for name, each in self.entries.items() if name in config.models}
        self.entries |= {entry.name: entry for entry in entries}
        dispatcher.replicas |= {replica.id: replica for replica in new}
        specs = [replica.for_scheduler(profiles[replica]) for replica in new]
        scheduler.reinstate(known, monotonic())
        dispatcher.apply(scheduler.add(specs, monotonic()))
        dispatcher.apply(scheduler.retire(sorted(before - self._current_ids()), monotonic()))

    def _announce(self, new: Replica) -> None:
        if cause := new.resolved.unavailable:
            # An engine that nobody asked for by name is missed once, and not for every model.
            if not (new.config.is_alternative and cause in self._missing_engines):
                self._events.warn(f"{new.label} is unavailable: {cause}")
            self._missing_engines.update(filter(None, [new.resolved.missing_engine]))
            return
        if old := next((r for r in self._replicas(new.spec) if r.spec == new.spec), None):
            self._resolver.announce(old, new)
        if new.vision_problem:
            self._events.warn(f"{new.label} takes no images. {new.vision_problem}")

    async def _capacity(self) -> dict[str, int]:
        return {name: each.capacity_bytes for name, each in (await self._backend.read()).items()}

    def _replicas(self, spec: Spec) -> list[Replica]:
        entry = self.entries.get(spec.model)
        return [r for r in entry.replicas if r.spec.variant == spec.variant] if entry else []

    def _current_ids(self) -> set[int]:
        return {replica.id for entry in self.entries.values() for replica in entry.replicas}
