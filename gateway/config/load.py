"""From a file, or from plain data, to a configuration that is known to be sound."""

from collections.abc import Mapping
from pathlib import Path

from pydantic import ValidationError

from gateway.config.document import Document
from gateway.config.errors import ConfigError, KeyPath, mistakes_in
from gateway.config.paths import anchor
from gateway.config.rules import broken_rules
from gateway.config.schema import Config

__all__ = ["ConfigError", "load_config", "parse_config"]


def load_config(file: Path) -> Config:
    document = Document(file)
    return parse_config(document.data, str(file), file.absolute().parent, document.lines)


def parse_config(
    data: object,
    origin: str = "configuration",
    folder: Path | None = None,
    lines: Mapping[KeyPath, int] | None = None,
) -> Config:
    """Relative paths start at `folder`, or else at the working directory."""
    try:
        config = anchor(Config.model_validate(data), folder or Path.cwd())
    except ValidationError as error:
        raise ConfigError.listing(list(mistakes_in(error)), origin, lines or {}) from None
    if mistakes := list(broken_rules(config)):
        raise ConfigError.listing(mistakes, origin, lines or {})
    return config
