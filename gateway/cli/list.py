"""`gearshift list`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby
from json import dumps
from pathlib import Path
from typing import Annotated, Any

import msgspec
from cyclopts import Parameter
from rich.table import Table

from engines.fit import Fit
from engines.sizing import format_bytes
from gateway.cli.planning import DryRun, VariantPlan, dry_run
from gateway.cli.source import ModelDirs, advice_for_no_models, config_to_serve
from gateway.cli.tables import cell, new_table, print_notes, print_parts
from gateway.library.details import ModelDetails, details_of
from gateway.library.scan import Library, scan


@dataclass(frozen=True)
class Listed:
    name: str
    details: ModelDetails
    variants: Sequence[VariantPlan]

    @property
    def fit(self) -> Fit | None:
        """The best of an engine that is installed, with nothing else loaded."""
        usable = (each.alone for each in self.variants if not each.resolved.unavailable)
        fits = [fit for fit in usable if isinstance(fit, Fit)]
        return min(fits, key=lambda fit: fit.spilled_bytes, default=None)

    @property
    def engines(self) -> list[str]:
        usable = (each.resolved for each in self.variants if not each.resolved.unavailable)
        return list(dict.fromkeys(resolved.spec.engine for resolved in usable))

    def as_json(self) -> dict[str, Any]:
        fit = self.fit
        return {
            "name": self.name,
            "task": self.variants[0].resolved.task,
            "engines": self.engines,
            "fits": fit is not None,
            "context": fit and fit.context,
            "spilled_bytes": fit and fit.spilled_bytes,
            **msgspec.to_builtins(self.details),
        }


def list_models(
    *,
    models_dir: ModelDirs = None,
    config: Path | None = None,
    json: Annotated[bool, Parameter(negative=())] = False,
) -> None:
    """List the library's models: their forms, engines and sizes, and whether they fit.

    Parameters
    ----------
    models_dir
        A folder whose models to list too. Repeat it for more.
    config
        List what a server with this configuration file offers.
    json
        Print JSON in place of a table.
    """
    settings = config_to_serve((), config, None, models_dir)
    library = scan(settings)
    models = listed(library, dry_run(library.added_to(settings)))
    if json:
        problems = {"unreadable": [*library.unreadable.values()], "unfinished": library.unfinished}
        print(dumps({"models": [model.as_json() for model in models], **problems}, indent=2))
        return
    if models:
        print_parts([_table(models)])
    else:
        print_parts(map(cell, advice_for_no_models("list", settings)))
    print_notes(_notes(library), "yellow")


def listed(library: Library, result: DryRun) -> list[Listed]:
    models = []
    for name, group in groupby(result.variants, lambda each: each.resolved.spec.model):
        variants = list(group)
        details = details_of(library.models.get(name), (each.resolved for each in variants))
        models.append(Listed(name, details, variants))
    return models


def date_of(details: ModelDetails) -> str:
    return f"{datetime.fromtimestamp(details.modified_at):%Y-%m-%d}" if details.modified_at else "-"


def _table(models: Sequence[Listed]) -> Table:
    table = new_table(["NAME", "FORMS", "ENGINES", "FROM"], ["SIZE", "FITS", "MODIFIED"])
    for model in models:
        details, fit = model.details, model.fit
        forms = [form for form in details.forms if form.engines] or details.forms
        if fit is None:
            fits = cell("no", "red")
        else:
            fits = cell("partly", "yellow") if fit.spilled_bytes else cell("yes", "green")
        table.add_row(
            cell(model.name, "bold"),
            cell(", ".join(form.precision for form in forms) or "-"),
            cell(", ".join(model.engines) or "none"),
            details.origin.replace("_", " "),
            format_bytes(details.size_bytes),
            fits,
            date_of(details),
        )
    return table


def _notes(library: Library) -> Iterator[str]:
    yield from (f"Left out: {cause}" for cause in library.unreadable.values())
    for name in library.unfinished:
        yield f"A pull or a removal of `{name}` has not finished. Run either again."
