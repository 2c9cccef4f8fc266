"""The two ways to say what to serve: a configuration file, or weights on the command line."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from engines.headers import read_model_info
from engines.headers.comparison import other_shape, trained_apart
from engines.weights import Weights, is_hub_reference, locate
from gateway.config.engine_choice import unused
from gateway.config.errors import ConfigError
from gateway.config.load import load_config, parse_config, weights_source
from gateway.config.schema import Config

_FILE_ENDING = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)


def config_from(weights: Sequence[str], config: Path | None, name: str | None = None) -> Config:
    if bool(weights) == bool(config):
        raise ConfigError(
            "Give either weights, such as HuggingFaceTB/SmolLM2-360M-Instruct, or --config FILE."
        )
    if config:
        if name:
            raise ConfigError("--name goes with weights; a configuration file names its models.")
        return load_config(config)
    if weights[0].lower().endswith((".yaml", ".yml")):
        raise ConfigError(f"That looks like a configuration file: use --config {weights[0]}")

    sources = [weights_source(text, Path.cwd()) for text in weights]
    for source in sources:
        read_model_info(locate(source))  # A file may name weights that are missing; this may not.
    models: dict[str, object] = {}
    for forms in [_one_model(sources)] if name else _by_model(sources):
        models[unused(name or _default_name(forms[0]), models)] = forms
    return parse_config({"models": models}, "command line")


def _one_model(sources: list[str]) -> list[str]:
    """The user has named them as one, which weights of one shape may be."""
    for source in sources[1:]:
        if difference := other_shape(locate(sources[0]), locate(source)):
            raise ConfigError(
                f"{sources[0]} and {source} are different models: {difference}. Leave out --name "
                "to serve each under its own name."
            )
    return sources


def _by_model(sources: Sequence[str]) -> list[list[str]]:
    def same(one: Weights, other: Weights) -> bool:
        return not (other_shape(one, other) or trained_apart(one, other))

    models: list[list[str]] = []
    for source in sources:
        if forms := next((m for m in models if same(locate(m[0]), locate(source))), None):
            forms.append(source)
        else:
            models.append([source])
    return models


def _default_name(source: str) -> str:
    last_part = Path(os.path.normpath(source)).name
    return source if is_hub_reference(source) else _FILE_ENDING.sub("", last_part)
