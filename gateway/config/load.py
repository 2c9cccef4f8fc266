"""From a file, or from plain data, to a validated configuration with absolute paths."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from pydantic import ValidationError

from engines.weights import is_hub_reference
from gateway.config.document import YamlDocument
from gateway.config.engine_choice import with_engines
from gateway.config.errors import ConfigError, KeyPath, Mistake, mistakes_in
from gateway.config.schema import Config, Origin, VariantConfig, specs_of
from gateway.errors import suggest

_DEVICE = re.compile(r"(.*/)?(gpu(0|[1-9]\d*)|host)")


def load_config(file: Path) -> Config:
    document = YamlDocument(file)
    return parse_config(document.data, str(file), file.absolute().parent, document.lines)


def parse_config(
    data: object,
    origin: str = "configuration",
    folder: Path | None = None,
    lines: Mapping[KeyPath, int] | None = None,
) -> Config:
    """Relative paths start at `folder`, or else at the working directory.

    It blocks to read the headers of weights whose engine is not given.
    """
    try:
        config = Config.model_validate(data)
    except ValidationError as error:
        raise ConfigError.listing(list(mistakes_in(error)), origin, lines or {}) from None
    config = config.with_variants(
        lambda variant: _with_absolute_paths(variant, folder or Path.cwd())
    )
    model_dirs = tuple(_path(text, folder or Path.cwd()) for text in config.model_dirs)
    config = config.model_copy(update={"model_dirs": model_dirs})
    mistakes = [*_clashing_names(config), *_misnamed_devices(config)]
    config, of_engines = with_engines(config)
    if mistakes := mistakes + of_engines:
        raise ConfigError.listing(mistakes, origin, lines or {})
    return config.written_at(Origin(origin, lines or {}))


def weights_source(text: str, folder: Path) -> str:
    """`a/b` is a hub repository, unless there is such a path."""
    path = _path(text, folder)
    return text if is_hub_reference(text) and not os.path.lexists(path) else path


def _with_absolute_paths(variant: VariantConfig, folder: Path) -> VariantConfig:
    changes: dict[str, object] = {
        key: weights_source(text, folder)
        for key in ("weights", "draft", "mmproj")
        if (text := getattr(variant, key)) and (key, text) != ("mmproj", "off")
    }
    changes["lora"] = {name: weights_source(text, folder) for name, text in variant.lora.items()}
    if variant.chat_template:
        changes["chat_template"] = _path(variant.chat_template, folder)
    if variant.executable:
        changes["executable"] = _program(variant.executable, folder)
    for key in ("command", "stop_command"):
        if words := getattr(variant, key):
            changes[key] = (_program(words[0], folder), *words[1:])
    return variant.model_copy(update=changes)


def _program(text: str, folder: Path) -> str:
    """A bare name is looked up on PATH, as a shell would."""
    return _path(text, folder) if "/" in text else text


def _path(text: str, folder: Path) -> str:
    # Links are not resolved: a virtual environment's Python is one, and must stay one.
    return str(folder / os.path.expanduser(text))  # noqa: PTH111 (Path's raises on an unknown user)


def _clashing_names(config: Config) -> Iterator[Mistake]:
    owners = {name: name for name in config.models}
    for name, model in config.models.items():
        for other in model.other_names:
            if other in owners:
                message = f"the name `{other}` already belongs to the model `{owners[other]}`"
                yield Mistake(("models", name), message)
            owners.setdefault(other, name)


def _misnamed_devices(config: Config) -> Iterator[Mistake]:
    """Such an entry would cap nothing, and declare a GPU that is not there."""
    used = {name for _, variant in specs_of(config) for name in variant.device}
    for name in config.devices:
        if not (_DEVICE.fullmatch(name) or name in used):
            hint = suggest(name.rpartition("/")[2], ("gpu0", "gpu1", "gpu2", "gpu3", "host"))
            yield Mistake(("devices", name), f"no device has such a name; {hint}")
