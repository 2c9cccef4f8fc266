"""`gearshift rm`."""

import sys
from contextlib import suppress

from engines.sizing import format_bytes
from gateway.cli.source import ModelDirs, config_to_serve
from gateway.cli.tables import cell, print_parts
from gateway.config.errors import ConfigError
from gateway.errors import GatewayError
from gateway.library.pull import hub_reference
from gateway.library.records import record_of, untagged
from gateway.library.removal import not_removable, remove
from gateway.library.scan import scan


def rm(*models: str, models_dir: ModelDirs = None) -> None:
    """Remove pulled models, and free what only they used. Your own files are never deleted.

    Parameters
    ----------
    models
        Names from `gearshift list`.
    models_dir
        A folder of yours, as for `list`. For a model in it, `rm` only says where the file is.
    """
    if not models:
        raise ConfigError("Name the models to remove. `gearshift list` shows them.")
    failed = False
    for text in models:
        try:
            removal = remove(name := _pulled_name(text, models_dir))
        except GatewayError as error:
            print(f"gearshift: {error}", file=sys.stderr)
            failed = True
            continue
        freed = f", which freed {format_bytes(removal.freed_bytes)}" * bool(removal.freed_bytes)
        print_parts([cell(f"Removed {name}{freed}."), *map(cell, removal.kept)])
    if failed:
        raise SystemExit(1)


def _pulled_name(text: str, models_dir: ModelDirs) -> str:
    """Only the spellings that `pull` takes for one name. A near miss must not delete a model."""
    if record_of(untagged(text)):
        return untagged(text)
    with suppress(GatewayError):
        if record_of(reference := hub_reference(text)):
            return reference
    found = scan(config_to_serve((), None, None, models_dir)).models if models_dir else {}
    if model := found.get(text) or found.get(f"{text}:latest"):
        raise not_removable(model)
    return text
