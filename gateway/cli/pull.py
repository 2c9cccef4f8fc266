"""`gearshift pull`."""

import shlex
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
from rich.console import Console

from engines.errors import EngineError
from engines.sizing import format_bytes
from engines.spec import Task
from engines.weights.reference import Reference
from gateway.cli.forms import original_of, pick_forms
from gateway.cli.plan import card_sizes, plan_lines, print_lines
from gateway.cli.planning import dry_run
from gateway.cli.progress import Bars
from gateway.cli.source import source_to_pull
from gateway.cli.tables import cell, print_notes, print_parts
from gateway.config.errors import ConfigError
from gateway.config.schema import Config
from gateway.errors import GatewayError
from gateway.library import pull as pulling
from gateway.library.records import untagged


def pull(
    *weights: str,
    name: str | None = None,
    forms: Annotated[bool, Parameter(negative=())] = False,
    vram: Annotated[list[str] | None, Parameter(negative=(), consume_multiple=False)] = None,
) -> None:
    """Put models in the library, ready to start. Run again, it resumes or updates them.

    Parameters
    ----------
    weights
        Hugging Face repositories (`owner/repo[@revision][:QUANT]`), or the names of models to
        update. A file or folder is added where it lies.
    name
        The name that clients ask for. All the weights become forms of this one model.
    forms
        List the hub's quantisations of one model that suit this machine, and pull those you pick.
    vram
        With --forms, choose for a card of this size, such as 24GiB, in place of this machine's.
    """
    if not weights:
        raise ConfigError("Name what to pull, such as HuggingFaceTB/SmolLM2-360M-Instruct.")
    if vram and not forms:
        raise ConfigError("--vram goes with --forms. `gearshift plan` takes it too.")
    if name is not None:
        name = pulling.checked_name(name)
    if forms:
        wanted = _picked(weights, name, card_sizes(vram))
    elif name:
        wanted = {name: list(map(source_to_pull, weights))}
    else:
        wanted = dict(map(_by_own_name, weights))

    failed = False
    for model, sources in wanted.items():
        try:
            plan, changed = pull_with_bars(model, sources)
        except (EngineError, GatewayError) as error:
            print(f"gearshift: {error}", file=sys.stderr)
            failed = True
            continue
        done = f"{model} is {'in the library' if changed else 'up to date'}."
        chat = f" Try: gearshift run {shlex.quote(model)}"
        print_parts([cell(done + chat * (changed and plan.config.task in (None, Task.CHAT)))])
    if failed:
        raise SystemExit(1)


def pull_with_bars(name: str, sources: Sequence[str]) -> tuple[pulling.PullPlan, bool]:
    """Show the plan, and carry it out. Also gives whether that changed the model."""
    plan = pulling.plan_pull(name, sources)
    if not plan.is_current:
        print_lines(plan_lines(dry_run(Config(models={name: plan.config}))))
    if size_bytes := plan.download_bytes:
        print_notes([f"{name}: {format_bytes(size_bytes)} to download."])
    return plan, pulling.pull(plan, Bars(Console(stderr=True)))


def pull_for_chat(source: str) -> None:
    """Standard output is kept for the answer."""
    with redirect_stdout(sys.stderr):
        pull_with_bars(source, [source])


def _by_own_name(text: str) -> tuple[str, list[str]]:
    if sources := pulling.sources_of(untagged(text)):
        return untagged(text), sources
    name = pulling.default_name(source := source_to_pull(text))
    present = pulling.sources_of(name)
    if present and source not in present and Path(source).is_absolute():
        raise ConfigError(
            f"The library's `{name}` is {present[0]}. Give {text} another name with --name, or "
            "that one if it is a form of the same model."
        )
    return name, present or [source]


def _picked(
    weights: Sequence[str], name: str | None, vram_bytes: Sequence[int] | None
) -> dict[str, list[str]]:
    reference = Reference.parse(weights[0])
    if len(weights) > 1 or reference is None:
        raise ConfigError("--forms takes one repository on the hub, such as Qwen/Qwen3-8B.")
    base = original_of(reference)
    picks = pick_forms(base, vram_bytes)
    return {name or base: picks} if picks else {}
