"""What a configuration must satisfy beyond its schema: across keys, and for each engine."""

from collections.abc import Iterator

from engines.errors import BadSpec
from engines.registry import engine_named
from engines.spec import Spec
from gateway.config.errors import KeyPath, Mistake
from gateway.config.schema import Config, VariantConfig
from gateway.config.specs import ENGINE_KEYS, specs_of

_FOR_EVERY_ENGINE = frozenset({"engine", "context", "slots"})


def broken_rules(config: Config) -> Iterator[Mistake]:
    yield from _clashing_names(config)
    for spec, variant in specs_of(config):
        yield from _unsuited(spec, variant, ("models", spec.model, "variants", spec.variant))


def _clashing_names(config: Config) -> Iterator[Mistake]:
    owners = {name: name for name in config.models}
    for name, model in config.models.items():
        for other in (*model.aliases, *model.adapters):
            if other in owners:
                message = f"the name `{other}` already belongs to the model `{owners[other]}`"
                yield Mistake(("models", name), message)
            owners.setdefault(other, name)


def _unsuited(spec: Spec, variant: VariantConfig, path: KeyPath) -> Iterator[Mistake]:
    engine = engine_named(spec.engine)
    given = {
        key
        for key in ENGINE_KEYS - _FOR_EVERY_ENGINE
        if getattr(variant, key)
        and getattr(variant, key) != VariantConfig.model_fields[key].default
    }
    missing = engine.traits.required - given
    for key in sorted(missing):
        yield Mistake(path, f"the engine `{engine.name}` needs `{key}`")
    for key in sorted(given - engine.traits.required - engine.traits.optional):
        yield Mistake((*path, key), f"the engine `{engine.name}` does not take this key")
    if variant.replicas.max > 1 and (variant.device or engine.traits.external):
        yield Mistake((*path, "replicas"), "copies need a managed engine with no fixed `device`")
    if not missing:
        try:
            engine.validate(spec)
        except BadSpec as error:
            yield Mistake(path, str(error))
