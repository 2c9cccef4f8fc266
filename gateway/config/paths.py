"""Makes a configuration's relative paths absolute, from the folder that it was written in."""

import os
from pathlib import Path

from engines.weights import is_hub_reference
from gateway.config.schema import Config, VariantConfig


def anchor(config: Config, folder: Path) -> Config:
    return config.with_variants(lambda variant: _anchored(variant, folder))


def weights_source(text: str, folder: Path) -> str:
    """`a/b` is a hub repository, unless there is such a path."""
    path = _path(text, folder)
    return text if is_hub_reference(text) and not os.path.lexists(path) else path


def _anchored(variant: VariantConfig, folder: Path) -> VariantConfig:
    changes: dict[str, object] = {
        key: weights_source(text, folder)
        for key in ("weights", "draft", "mmproj")
        if (text := getattr(variant, key))
    }
    changes["lora"] = {name: weights_source(text, folder) for name, text in variant.lora.items()}
    if variant.chat_template:
        changes["chat_template"] = _path(variant.chat_template, folder)
    if variant.executable:
        changes["executable"] = _program(variant.executable, folder)
    if variant.command:
        changes["command"] = (_program(variant.command[0], folder), *variant.command[1:])
    return variant.model_copy(update=changes)


def _program(text: str, folder: Path) -> str:
    """A bare name is looked up on PATH, as a shell would."""
    return _path(text, folder) if "/" in text else text


def _path(text: str, folder: Path) -> str:
    # Links are not resolved: a virtual environment's Python is one, and must stay one.
    return str(folder / os.path.expanduser(text))  # noqa: PTH111 (Path's raises on an unknown user)
