"""What is said of a model in `gearshift list` and in the status, wherever it comes from."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from enum import StrEnum
from typing import TYPE_CHECKING

from msgspec import Struct

from engines.model_info import Format

if TYPE_CHECKING:  # `gearshift ps` imports this module, and should not load the whole runtime
    from gateway.library.scan import LibraryModel
    from gateway.memory.variant import ResolvedVariant


class ModelOrigin(StrEnum):
    CONFIGURATION = "configuration"
    PULLED = "pulled"
    FOLDER = "folder"
    HUB_CACHE = "hub_cache"
    OLLAMA = "ollama"


class Form(Struct, frozen=True, kw_only=True):
    """A model's weights as some engine loads them, so after any conversion."""

    source: str
    format: Format
    precision: str
    architecture: str
    size_bytes: int
    engines: list[str]
    """Those that read it and are installed."""


class ModelDetails(Struct, frozen=True, kw_only=True):
    origin: ModelOrigin
    location: str
    removable: bool
    size_bytes: int
    """On disk; for a configured model, what its largest form loads."""
    modified_at: float | None
    """Unix time. It is `None` for a configured model."""
    digest: str
    """Changes with the weights. It is no checksum of them."""
    forms: list[Form]


def details_of(model: LibraryModel | None, variants: Iterable[ResolvedVariant]) -> ModelDetails:
    """`model` is `None` for one that the configuration names."""
    forms: dict[tuple[str, Format], Form] = {}
    identities = []
    for variant in variants:
        spec, info = variant.spec, variant.info
        identities.append(info.identity if info else spec.model)
        if info and spec.weights:
            form = Form(
                source=spec.weights,
                format=info.format,
                precision=info.precision,
                architecture=info.architecture,
                size_bytes=info.loaded_bytes,
                engines=[],
            )
            engines = forms.setdefault((spec.weights, info.format), form).engines
            if not variant.unavailable and spec.engine not in engines:
                engines.append(spec.engine)
    largest_bytes = max((form.size_bytes for form in forms.values()), default=0)
    origin = model.origin if model else ModelOrigin.CONFIGURATION
    return ModelDetails(
        origin=origin,
        location=model.location if model else next((source for source, _ in forms), ""),
        removable=origin is ModelOrigin.PULLED,
        size_bytes=model.size_bytes if model else largest_bytes,
        modified_at=model.modified_at if model else None,
        digest=(model and model.digest) or hashlib.sha256(repr(identities).encode()).hexdigest(),
        forms=list(forms.values()),
    )
