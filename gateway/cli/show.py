"""`gearshift show`."""

from json import dumps
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter
from rich.table import Table

from engines.sizing import format_bytes
from gateway.api.models import meant_name
from gateway.cli.list import Listed, date_of, listed
from gateway.cli.plan import plan_lines, print_lines
from gateway.cli.planning import dry_run
from gateway.cli.source import ModelDirs, config_to_serve
from gateway.cli.tables import cell, print_parts
from gateway.config.errors import ConfigError
from gateway.config.schema import ModelConfig
from gateway.errors import GatewayError
from gateway.library.scan import LibraryModel, scan


def show(
    model: str,
    /,
    *,
    models_dir: ModelDirs = None,
    config: Path | None = None,
    json: Annotated[bool, Parameter(negative=())] = False,
) -> None:
    """Show one model: where it is from, what it can do, its settings, and how it would run.

    Parameters
    ----------
    model
        A name from `gearshift list`.
    models_dir
        A folder to look in too. Repeat it for more.
    config
        Look among what a server with this configuration file offers.
    json
        Print JSON in place of tables.
    """
    written = config_to_serve((), config, None, models_dir)
    library = scan(written)
    settings = library.added_to(written)
    try:
        spelt = model if model in settings.names else meant_name(model, settings.names)
    except GatewayError as error:
        raise ConfigError(library.why_left_out(model) or error.message) from None
    name = settings.names[spelt]
    result = dry_run(settings.with_models({name: settings.models[name]}))
    [found] = listed(library, result)
    facts = _facts(found, settings.models[name], library.models.get(name))
    if json:
        print(dumps(found.as_json() | facts, indent=2))
        return
    print_parts([_table(found, facts), ""])
    print_lines(plan_lines(result))


def _facts(found: Listed, config: ModelConfig, model: LibraryModel | None) -> dict[str, Any]:
    variants = [each.resolved for each in found.variants]
    info = next((each.info for each in variants if each.info), None)
    return {
        "architecture": info and info.architecture,
        "trained_context": info and info.trained_context,
        "features": sorted({f for each in variants if not each.unavailable for f in each.features}),
        "system": config.system,
        "defaults": {**(info.sampling if info else {}), **config.defaults},
        "files": sorted(map(str, model.files)) if model else [],
        "notes": list(model.notes) if model else [],
    }


def _table(found: Listed, facts: dict[str, Any]) -> Table:
    details = found.details
    rows = {
        "name": [found.name],
        "from": [f"{details.origin.replace('_', ' ')}: {details.location}"],
        "size": [format_bytes(details.size_bytes)],
        "modified": [date_of(details)],
        "task": [found.variants[0].resolved.task],
        "architecture": [facts["architecture"]],
        "trained context": [facts["trained_context"] and f"{facts['trained_context']:,} tokens"],
        "features": [", ".join(facts["features"])],
        "system": facts["system"].splitlines(),
        "defaults": [
            f"{key}: {dumps(v, ensure_ascii=False)}" for key, v in facts["defaults"].items()
        ],
        "files": facts["files"],
        "notes": facts["notes"],
    }
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim")
    table.add_column(overflow="fold")
    for title, lines in rows.items():
        for number, line in enumerate(filter(None, lines)):
            table.add_row("" if number else title, cell(line))
    return table
