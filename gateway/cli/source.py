"""The two ways to say what to serve: a configuration file, or weights on the command line."""

import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path

from engines.headers import read_model_info
from engines.registry import ENGINES, engine_named
from engines.weights import is_hub_reference, locate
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
    models = {name or _default_name(sources[0]): {"variants": _variants(sources)}}
    return parse_config({"models": models}, "command line")


def _default_name(source: str) -> str:
    last_part = Path(os.path.normpath(source)).name
    return source if is_hub_reference(source) else _FILE_ENDING.sub("", last_part)


def _variants(sources: Sequence[str]) -> dict[str, dict[str, object]]:
    """One for each engine that reads each form of the model, named after the engine."""
    variants: dict[str, dict[str, object]] = {}
    for source in sources:
        form = read_model_info(locate(source)).format
        for engine in ENGINES:
            if form in engine_named(engine).traits.formats:
                names = itertools.chain([engine], (f"{engine}-{n}" for n in itertools.count(2)))
                free = next(name for name in names if name not in variants)
                variants[free] = {"engine": engine, "weights": source}
    return variants
