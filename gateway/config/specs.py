"""From the configuration's variants to the `Spec` that an engine takes."""

from collections.abc import Iterator
from dataclasses import fields

from engines.spec import Spec
from gateway.config.schema import Config, VariantConfig

# A key of a variant that has a namesake in `Spec` is handed to the engine as it stands.
ENGINE_KEYS = frozenset(field.name for field in fields(Spec)) & VariantConfig.model_fields.keys()


def specs_of(config: Config) -> Iterator[tuple[Spec, VariantConfig]]:
    for model_name, model in config.models.items():
        for name, variant in model.variants.items():
            spec = Spec(
                model=model_name,
                variant=name,
                task=model.task,
                memory_bytes=variant.memory,
                **{key: getattr(variant, key) for key in ENGINE_KEYS},
            )
            yield spec, variant
