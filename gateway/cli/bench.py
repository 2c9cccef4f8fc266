"""`gearshift bench`."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Annotated

import msgspec
import uvloop
from cyclopts import Parameter, validators
from rich.console import Console

from engines.atomic import write_atomically
from engines.folders import state_dir
from engines.spec import Spec
from gateway.bench.measure import Load, measure
from gateway.bench.report import html_page, tables
from gateway.cli.progress import Bars
from gateway.cli.source import config_from
from gateway.config.errors import ConfigError
from gateway.config.schema import Config, specs_of
from gateway.errors import suggest

MOST_AT_ONCE = 1024
MOST_TOKENS = 2**20

Count = Annotated[int, Parameter(validator=validators.Number(gte=1))]


def bench(
    *weights: str,
    config: Path | None = None,
    variant: Annotated[list[str] | None, Parameter(negative=())] = None,
    concurrency: str = "1,2,4,8,16",
    prompt_tokens: str = "64,1024",
    output_tokens: Count = 128,
    repeats: Count = 3,
    output: Path | None = None,
    json: Annotated[bool, Parameter(negative=())] = False,
) -> None:
    """Measure every variant on this hardware, and store the profiles that the server routes by.

    Parameters
    ----------
    weights
        Files, folders or repositories, as for `serve`.
    config
        A configuration file, in place of weights.
    variant
        Measure only the variants of this name. May be repeated.
    concurrency
        The numbers of requests to send at once.
    prompt_tokens
        The prompt lengths to try.
    output_tokens
        The length of each answer.
    repeats
        How often to run each load. The median is reported.
    output
        The folder for bench.json and bench.html. Default: a new one in the state folder.
    json
        Print JSON in place of tables.
    """
    loads = [
        Load(at_once, tokens, output_tokens)
        for tokens in _numbers("--prompt-tokens", prompt_tokens, MOST_TOKENS)
        for at_once in _numbers("--concurrency", concurrency, MOST_AT_ONCE)
    ]
    settings = config_from(weights, config)
    specs = _chosen(settings, variant or ())
    folder = output or state_dir() / "bench" / datetime.now().strftime("%Y-%m-%d-%H%M%S")
    folder.mkdir(parents=True, exist_ok=True)  # now, so that a bad path wastes no run

    bars = Bars(Console(stderr=True))
    with bars.count(len(specs) * len(loads)) as advance:
        results = uvloop.run(measure(settings, specs, loads, repeats, bars, advance))

    document = msgspec.json.format(msgspec.json.encode(results))
    if json:
        print(document.decode())
    else:
        console = Console()
        for part in tables(results):
            console.print(part)
    write_atomically(folder / "bench.json", document)
    write_atomically(folder / "bench.html", html_page(results).encode())
    if not any(each.points for each in results.variants):
        raise SystemExit("gearshift: no variant could be measured.")
    bars.say(f"Charts: {(folder / 'bench.html').absolute()}")
    if not results.profiles_stored:
        raise SystemExit("gearshift: the profiles could not be stored; see GEARSHIFT_STATE_DIR.")


def _numbers(flag: str, text: str, most: int) -> list[int]:
    parts = text.replace(",", " ").split()
    if not parts or not all(part.isdecimal() and 1 <= float(part) <= most for part in parts):
        raise ConfigError(f"{flag} takes numbers from 1 to {most}, such as 1,4,16.")
    return sorted(set(map(int, parts)))


def _chosen(config: Config, names: Sequence[str]) -> list[Spec]:
    specs = [spec for spec, _ in specs_of(config)]
    known = [spec.variant for spec in specs]
    for name in names:
        if name not in known:
            raise ConfigError(f"There is no variant `{name}`; {suggest(name, known)}")
    return [spec for spec in specs if not names or spec.variant in names]
