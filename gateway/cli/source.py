"""The ways to say what to serve: a configuration file, weights, or else the library."""

import os
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from engines.headers import read_model_info
from engines.headers.comparison import other_shape, trained_apart
from engines.sizing import counted
from engines.weights import Weights, locate
from gateway.config.engine_choice import unused
from gateway.config.errors import ConfigError
from gateway.config.load import load_config, parse_config, weights_source
from gateway.config.schema import Config
from gateway.library.layouts import usual_folders
from gateway.library.pull import default_name, hub_reference, looks_like_a_path

ModelDirs = Annotated[list[Path] | None, Parameter(negative=(), consume_multiple=False)]


def config_to_serve(
    weights: Sequence[str], config: Path | None, name: str | None, models_dir: ModelDirs
) -> Config:
    """With neither weights nor a file, it is the library."""
    if name and not (weights or config):
        raise ConfigError("--name goes with weights; the library's models have their names.")
    found = config_from(weights, config, name) if weights or config else Config(library=True)
    folders = [folder.expanduser().absolute() for folder in models_dir or ()]
    for folder in folders:
        if not folder.is_dir():
            raise ConfigError(f"--models-dir: there is no folder {folder}.")
    return found.model_copy(update={"model_dirs": (*found.model_dirs, *map(str, folders))})


def advice_for_no_models(command: str, config: Config) -> Iterator[str]:
    yield "The library is empty. To get a model: gearshift pull HuggingFaceTB/SmolLM2-360M-Instruct"
    found = [each for each in usual_folders() if str(each[1]) not in config.model_dirs]
    if not found:
        yield f"To use a folder of models where it is: gearshift {command} --models-dir FOLDER"
    else:
        yield "These folders hold models, which can be used where they are:"
    for program, folder, count in found:
        held = counted(count, "model") if count else "once you may read it"
        flag = f"--models-dir {shlex.quote(str(folder))}"
        yield f"  gearshift {command} {flag}    # {program}: {held}"
    if command == "serve" and Path("gearshift.yaml").is_file() and not config.origin.lines:
        yield "To serve the configuration in this folder: gearshift serve --config gearshift.yaml"


def source_to_pull(text: str) -> str:
    """An absolute path, or a hub reference in its one spelling."""
    source = weights_source(text, Path.cwd())
    if Path(source).is_absolute() and (
        looks_like_a_path(text) or os.path.lexists(source.rpartition(":")[0] or source)
    ):
        return source
    return hub_reference(text)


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
        models[unused(name or default_name(forms[0]), models)] = forms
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
