"""Every configuration key. The docstrings become the descriptions in the JSON Schema."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import Field, ValidationInfo, field_validator

from engines.spec import Spec
from gateway.config.schema.models import (
    ModelConfig,
    ModelInAnyForm,
    Replicas,
    VariantConfig,
    spec_of,
)
from gateway.config.schema.section import AnyCase, DeviceName, OneOrMany, Section, Text
from gateway.config.schema.server import ApiKey, Limits, Server
from gateway.config.units import Size

__all__ = [
    "ApiKey",
    "Config",
    "Limits",
    "ModelConfig",
    "Origin",
    "Replicas",
    "Server",
    "VariantConfig",
    "spec_of",
    "specs_of",
]


class DeviceConfig(Section):
    memory: Size
    """What Gearshift may use, with no further reserve."""


class Cluster(Section):
    ray_address: Annotated[str, AnyCase]
    """The Ray cluster to join: its head as host:port, or auto."""
    node_port: int = Field(default=0, ge=0, le=65535)
    """The port on which each node passes tokens to the gateway. Default: any free one."""

    @field_validator("ray_address")
    @classmethod
    def _is_a_head(cls, address: str) -> str:
        host, _, port = address.rpartition(":")
        is_port = port.isdecimal() and int(port) <= 65535
        if address != "auto" and not (host and "/" not in host and is_port):
            raise ValueError("give the address of Ray's head, such as 10.0.0.1:6379, or auto")
        return address


@dataclass(frozen=True)
class Origin:
    """Where a configuration was written, for mistakes found later. It is no part of its value."""

    name: str = field(default="configuration", compare=False)
    lines: Mapping[tuple[str | int, ...], int] = field(default_factory=dict, compare=False)


class Config(Section):
    version: int = Field(default=1, ge=1)
    """The format of this file."""
    server: Server = Server()
    limits: Limits = Limits()
    devices: dict[DeviceName, DeviceConfig] = {}
    """Caps a detected device, or declares one that cannot be read."""
    cluster: Cluster | None = None
    model_dirs: Annotated[tuple[Text, ...], OneOrMany] = ()
    """Folders whose models are all served: GGUFs, LM Studio's, the hub's cache, Ollama's store."""
    library: bool | None = None
    """Serve every pulled model too. Default: if there are `model_dirs`."""
    models: dict[str, ModelInAnyForm] = Field(default={}, validate_default=True)

    _origin: Origin = Origin()

    @field_validator("version")
    @classmethod
    def _is_known(cls, version: int) -> int:
        if version > 1:
            raise ValueError("this file is for a later Gearshift; this one reads version 1")
        return version

    @field_validator("models")
    @classmethod
    def _serves_something(cls, models: dict[str, Any], others: ValidationInfo) -> dict[str, Any]:
        """A file that is read while it is half written must not take every model away."""
        if not (models or others.data.get("model_dirs") or others.data.get("library")):
            raise ValueError("this is required, unless there is `model_dirs` or `library: true`")
        return models

    def with_variants(self, change: Callable[[VariantConfig], VariantConfig]) -> Self:
        models = {
            name: model.model_copy(
                update={"variants": {key: change(each) for key, each in model.variants.items()}}
            )
            for name, model in self.models.items()
        }
        return self.model_copy(update={"models": models})

    def with_models(self, models: Mapping[str, ModelConfig]) -> Self:
        config = self.model_copy(update={"models": dict(models)})
        vars(config).pop("names", None)  # A copy has what the original had cached.
        return config

    @property
    def serves_library(self) -> bool:
        return bool(self.model_dirs) if self.library is None else self.library

    def written_at(self, origin: Origin) -> Self:
        config = self.model_copy()
        config._origin = origin
        return config

    @property
    def origin(self) -> Origin:
        return self._origin

    @property
    def device_memory(self) -> dict[str, int]:
        return {name: device.memory for name, device in self.devices.items()}

    @cached_property
    def names(self) -> dict[str, str]:
        """Every name that a client may ask for, and the model that it leads to."""
        return {
            name: owner
            for owner, model in self.models.items()
            for name in (owner, *model.other_names)
        }


def specs_of(config: Config) -> Iterator[tuple[Spec, VariantConfig]]:
    for model_name, model in config.models.items():
        for name, variant in model.variants.items():
            yield spec_of(model_name, model, name, variant), variant
