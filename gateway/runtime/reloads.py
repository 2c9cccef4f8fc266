"""Puts a new configuration in force, and takes a variant back to its old settings if they fail.

Only its engine can tell whether `args` are right, and it may have no room to try them until the old
engine has stopped. So a successor keeps hold of its forerunners until it has started and answered.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from time import monotonic

from engines.errors import BadWeights
from engines.fit import NoFit
from engines.spec import Task
from gateway.config.schema import Config, VariantConfig
from gateway.errors import Code, GatewayError
from gateway.memory.variant import ResolvedVariant
from gateway.runtime.dispatcher import Dispatcher
from gateway.runtime.events import EventBus
from gateway.runtime.registry import ModelEntry, ModelRegistry
from gateway.runtime.replica import Replica
from gateway.runtime.resolver import Recheck, Resolver
from gateway.runtime.tasks import in_thread
from gateway.scheduling.types import State

# A mistake in an engine's flags shows within this time, even in one that must first import torch.
TRIAL_REPLY_SECONDS = 15.0


class Reloader:
    def __init__(
        self, registry: ModelRegistry, resolver: Resolver, dispatcher: Dispatcher, events: EventBus
    ) -> None:
        self.rollbacks: list[str] = []
        """What has gone back to its old settings since the last reload, and why."""
        self._registry, self._resolver = registry, resolver
        self._dispatcher, self._events = dispatcher, events

    async def reload(self, config: Config, accepted: Callable[[], Awaitable[object]]) -> None:
        """`accepted` is awaited once nothing can refuse the change, just before it is made."""
        registry = self._registry
        async with registry.changing():
            inspections = (registry.inspect(config, name, Recheck.RELOAD) for name in config.models)
            entries = await asyncio.gather(*inspections)
            await self._refuse_regressions(config, entries)
            await accepted()
            for replica in (replica for entry in entries for replica in entry.usable):
                await self._resolver.accept(replica, replacing=True)
                _put_on_trial(replica, registry.replicas_of(replica.spec))
            await registry.commit(entries, config)
            self.rollbacks = []
            self._dispatcher.apply(self._dispatcher.scheduler.abort_hung(monotonic()))
            # Every vector made after this reload must come from the weights that it has accepted.
            everyone = self._dispatcher.replicas.values()
            registry.stop_retired([r for r in everyone if r.resolved.task is Task.EMBEDDING])

    async def await_trials(self) -> list[str]:
        """Give the starts that a reload has begun a short time to fail. Returns `rollbacks`."""
        scheduler, deadline = self._dispatcher.scheduler, monotonic() + TRIAL_REPLY_SECONDS
        trials = [replica for replica in self._registry.replicas() if replica.forerunners]

        def is_undecided(replica: Replica) -> bool:
            if not (replica.forerunners and replica.id in self._dispatcher.replicas):
                return False
            return scheduler.is_wanted(replica.id) or scheduler.state(replica.id) is State.STARTING

        while any(map(is_undecided, trials)) and monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        return self.rollbacks

    def started(self, replica: Replica) -> None:
        replica.has_started = True
        for copy in self._registry.replicas_of(replica.spec):
            if copy.resolved is replica.resolved:
                copy.forerunners = ()

    async def roll_back(self, failed: Replica, cause: str) -> None:
        """Put its forerunners back in its place. Requests that wait for it then go to them."""
        registry = self._registry
        async with registry.changing():
            spec, old = failed.spec, failed.forerunners
            if not old or failed not in registry.replicas_of(spec):
                return
            serves = (
                any(replica.run for replica in old) and old[0].resolved.task is not Task.EMBEDDING
            )
            if not serves and await self._resolver.is_outdated(old[0].resolved):
                return  # The files that they need have been replaced.
            config = _with_variant(registry.config, spec.model, spec.variant, old[0].config)
            settings = config.models[spec.model]
            others = [
                r for r in registry.entries[spec.model].replicas if r.spec.variant != spec.variant
            ]
            order = list(settings.variants)
            replicas = sorted([*others, *old], key=lambda r: order.index(r.spec.variant))
            await registry.commit([ModelEntry(spec.model, settings, replicas)], config)
            message = f"{failed.label} has gone back to its old settings, as the new ones failed."
            self.rollbacks.append(f"{message} {cause}")
            self._events.warn(self.rollbacks[-1])

    async def _refuse_regressions(self, config: Config, entries: Sequence[ModelEntry]) -> None:
        """A mistyped path, device or size must not take down a variant that works."""
        registry = self._registry
        capacity, same_devices = (
            await registry.capacity(),
            config.devices == registry.config.devices,
        )

        def problem(resolved: ResolvedVariant) -> str | None:
            fit = resolved.fit(capacity) if same_devices else None
            return resolved.unavailable or (fit.reason if isinstance(fit, NoFit) else None)

        for new in (replica for entry in entries for replica in entry.replicas):
            old = next((replica.resolved for replica in registry.replicas_of(new.spec)), None)
            if old is None or problem(old):
                continue
            cause = problem(new.resolved)
            if not cause and new.spec.chat_template and new.resolved is not old:
                cause = await in_thread(_template_problem, old, new.resolved)
            if cause:
                raise GatewayError(Code.INVALID_REQUEST, f"{new.label} would stop working: {cause}")
        # A variant that is named after an inferred engine can change its name with its weights.
        for entry in (entry for entry in entries if entry.name in registry.entries):
            before = (
                problem(replica.resolved) for replica in registry.entries[entry.name].replicas
            )
            causes = [problem(replica.resolved) for replica in entry.replicas]
            if all(causes) and not all(before):
                message = f"{entry.name} would stop working: {causes[0]}"
                raise GatewayError(Code.INVALID_REQUEST, message)


def _put_on_trial(new: Replica, old: Sequence[Replica]) -> None:
    """Give it the last replicas of its variant that are known to have worked."""
    if not old or new in old:
        return
    worked = old if any(replica.has_started for replica in old) else old[0].forerunners
    if worked and _can_stand_in(worked[0].resolved, new.resolved):
        new.forerunners = worked


def _can_stand_in(old: ResolvedVariant, new: ResolvedVariant) -> bool:
    """After a reload that accepts new weights, no vector may come from the old."""
    weights = {(each.spec.weights, each.spec.remote_model) for each in (old, new)}
    same = len(weights) == 1 and (old.info and old.info.identity) == (
        new.info and new.info.identity
    )
    return (
        old.spec.task == new.spec.task
        and old.task is new.task
        and (same or new.task is not Task.EMBEDDING)
    )


def _with_variant(config: Config, model: str, name: str, variant: VariantConfig) -> Config:
    settings = config.models[model]
    settings = settings.model_copy(update={"variants": {**settings.variants, name: variant}})
    vars(settings).pop("adapters", None)  # A copy has what the original had cached.
    return config.with_models({**config.models, model: settings})


def _template_problem(old: ResolvedVariant, new: ResolvedVariant) -> str | None:
    """Why a changed `chat_template` fails on a plain chat, if the one before it did not. Blocks.

    An engine may start with such a template, and there is no going back to an overwritten file.
    """
    before, after = (each.info and each.info.chat_template for each in (old, new))
    if not (new.spec.chat_template and new.info) or before == after:
        return None
    return None if before and _failure_of(before) else _failure_of(after or "")


def _failure_of(source: str) -> str | None:
    from engines.templates.jinja import compile_template

    question = "What is two and two?"
    try:
        prompt = compile_template(source).render(
            messages=[{"role": "user", "content": question}],
            add_generation_prompt=True,
            bos_token="",
            eos_token="",
        )
    except BadWeights as error:
        return str(error)
    except Exception as error:  # A template can fail in any way that Python can.
        return f"Its `chat_template` fails on a plain question: {error}"
    return None if question in prompt else "Its `chat_template` leaves out the user's message."
