"""A model's variants, and how they look to the scheduler and to clients."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from engines.spec import Feature, Task
from gateway.config.schema import ModelConfig
from gateway.memory.blueprint import Blueprint
from gateway.runtime.job import Model
from gateway.runtime.unit import Unit
from gateway.scheduling.inputs import Prior, Role, Variant

DEFAULT_IDLE_SECONDS = 15 * 60.0


@dataclass(frozen=True)
class Lineup:
    name: str
    config: ModelConfig
    units: Sequence[Unit]

    @cached_property
    def usable(self) -> list[Unit]:
        return [unit for unit in self.units if not unit.blueprint.unavailable]

    @cached_property
    def task(self) -> Task:
        return task_of(self.config, [unit.blueprint for unit in self.units])

    @cached_property
    def features(self) -> frozenset[Feature]:
        return frozenset().union(*(unit.blueprint.features for unit in self.usable or self.units))

    @cached_property
    def defaults(self) -> Mapping[str, Any]:
        """One set for the whole model, so that answers do not change with the variant."""
        shapes = (unit.blueprint.shape for unit in self.units)
        published = next((shape.sampling for shape in shapes if shape and shape.sampling), {})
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

    def candidates(self, pin: str | None) -> list[Unit]:
        """The units that a request might be sent to."""
        if pin is not None:
            return [unit for unit in self.usable if unit.spec.variant == pin]
        return [unit for unit in self.usable if unit.role is not Role.PINNED]


def task_of(config: ModelConfig, blueprints: Sequence[Blueprint]) -> Task:
    return config.task or next((each.task for each in blueprints if each.shape), Task.CHAT)


def roles(config: ModelConfig, blueprints: Sequence[Blueprint]) -> Iterator[Role]:
    """Prompts do not leave the machine unasked, and vectors do not change their meaning."""
    one_only = task_of(config, blueprints) is not Task.CHAT
    served = any(variant.role is Role.AUTO for variant in config.variants.values())
    for variant, blueprint in zip(config.variants.values(), blueprints, strict=True):
        if variant.role:
            yield variant.role
        elif one_only and served:
            yield Role.PINNED
        else:
            served = True
            yield Role.FALLBACK if blueprint.engine.traits.external else Role.AUTO


def for_scheduler(unit: Unit, profile: Mapping[str, Any] | None) -> Variant:
    config, blueprint = unit.config, unit.blueprint
    traits = blueprint.engine.traits
    return Variant(
        id=unit.id,
        model=unit.spec.model,
        name=unit.spec.variant,
        replica=unit.replica,
        fit=blueprint.fit,
        role=unit.role,
        features=blueprint.features,
        adapters=frozenset(config.lora),
        prior=Prior(
            speed=config.speed or traits.speed,
            prompt_speed=None if config.speed else traits.prompt_speed,
            stated=bool(config.speed),
            start_seconds=traits.start_seconds if config.start_time is None else config.start_time,
        ),
        profile=profile,
        preload=config.preload and unit.replica == 0,
        resident=unit.replica < config.replicas.min,
        idle_seconds=_idle_seconds(unit),
        unavailable=blueprint.unavailable,
    )


def _idle_seconds(unit: Unit) -> float | None:
    stays = unit.config.preload and unit.replica == 0
    match unit.config.idle_timeout:
        case None:
            return None if stays else DEFAULT_IDLE_SECONDS
        case "never":
            return None
        case seconds:
            return seconds
