"""`gearshift check`."""

import errno
import os
from collections.abc import Iterator, Mapping
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from rich.text import Text

from engines.errors import EngineError
from engines.fit import DeviceKind, NoFit
from engines.folders import cache_dir, state_dir
from engines.registry import ENGINES, engine_named
from engines.sizing import counted
from engines.spec import Spec
from gateway.api.defaults import with_checked_defaults
from gateway.api.guards import check_bind
from gateway.cli.plan import describe_device, print_lines
from gateway.cli.planning import Offer, VariantPlan, dry_run
from gateway.config.errors import ConfigError
from gateway.config.load import load_config
from gateway.config.schema import Config, Server, specs_of
from gateway.errors import GatewayError
from gateway.library.scan import scan
from gateway.listener import listen
from gateway.telemetry.logs import printable


class Verdict(Enum):
    GOOD = ("✓", "green")
    ADVICE = ("!", "yellow")
    PROBLEM = ("✗", "red")


class Finding(NamedTuple):
    verdict: Verdict
    text: str


def check(config: Path | None = None) -> None:
    """Check the configuration, drivers and engines, and say how to mend each problem.

    Exits with 1 if something cannot work. Advice alone does not fail the check.

    Parameters
    ----------
    config
        A configuration file to check too, with its weights and whether they fit.
    """
    problems = 0
    for title, findings in _sections(config):
        lines = [Text.assemble(mark.value, " ", printable(text)) for mark, text in findings]
        print_lines([Text(title, "bold"), *lines, Text()])
        problems += sum(finding.verdict is Verdict.PROBLEM for finding in findings)
    print(f"{counted(problems, 'problem')} to mend." if problems else "No problems.")
    if problems:
        raise SystemExit(1)


def _sections(file: Path | None) -> Iterator[tuple[str, list[Finding]]]:
    config = None
    if file:
        try:
            config = load_config(file)
            with_checked_defaults(config)
            findings = [Finding(Verdict.GOOD, f"{file} is valid."), *_listening(config.server)]
            library = scan(config)
            findings += [Finding(Verdict.ADVICE, cause) for cause in library.unreadable.values()]
            config = library.added_to(config)
        except ConfigError as error:
            findings = [Finding(Verdict.PROBLEM, line) for line in str(error).splitlines()]
        yield "Configuration", findings

    try:
        result = dry_run(config)
    except ConfigError as error:
        yield "Cluster", [Finding(Verdict.PROBLEM, str(error))]
        return
    yield "Devices", list(_devices(result.offers, result.problems))
    yield "Folders", [_folder(cache_dir(), "CACHE"), _folder(state_dir(), "STATE")]
    if config:
        yield "Variants", _variants(result.variants, config)
    else:
        yield "Engines", list(_engines())


def _listening(server: Server) -> Iterator[Finding]:
    try:
        check_bind(server)
        listen(server.host, server.port).close()
    except (ConfigError, GatewayError) as error:
        if getattr(error.__context__, "errno", None) == errno.EADDRINUSE:
            text = f"Port {server.port} is in use. Unless by Gearshift, change `server.port`."
            yield Finding(Verdict.ADVICE, text)
        else:
            yield Finding(Verdict.PROBLEM, str(error))


def _devices(offers: Mapping[str, Offer], problems: list[str]) -> Iterator[Finding]:
    yield from (Finding(Verdict.GOOD, describe_device(offer).plain) for offer in offers.values())
    yield from (Finding(Verdict.PROBLEM, problem) for problem in problems)
    if all(offer.device.kind is DeviceKind.CPU for offer in offers.values()) and not problems:
        yield Finding(Verdict.ADVICE, "No GPU was found, so models run on the CPU.")


def _folder(folder: Path, purpose: str) -> Finding:
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK):
        return Finding(Verdict.GOOD, f"{purpose.lower()}: {folder}")
    return Finding(
        Verdict.PROBLEM,
        f"{folder} cannot be written. Set GEARSHIFT_{purpose}_DIR to a folder that can.",
    )


def _engines() -> Iterator[Finding]:
    """With no configuration no engine is needed, so a missing one is only advice."""
    for name in ENGINES:
        engine, spec = engine_named(name), Spec(model="", variant="", engine=name)
        if "weights" not in engine.traits.required:
            continue  # it is the user's own server
        try:
            version = engine.probe(spec)
        except EngineError as error:
            named = str(error).lower().startswith(name)
            yield Finding(Verdict.ADVICE, str(error) if named else f"{name}: {error}")
        else:
            yield Finding(Verdict.GOOD, f"{name} is available: {engine.describe(spec) or version}.")
            yield from (Finding(Verdict.ADVICE, tip) for tip in engine.advice(spec))


def _variants(planned: list[VariantPlan], config: Config) -> list[Finding]:
    tips = [
        tip
        for resolved in (each.resolved for each in planned)
        if not resolved.missing_engine
        for tip in resolved.engine.advice(resolved.spec)
    ]
    # Of the engines that were inferred for some weights, one is enough.
    inferred = [spec for spec, variant in specs_of(config) if variant.is_alternative]
    checked = [(each.resolved.spec, list(_variant(each))) for each in planned]
    served = {(s.model, s.weights) for s, found in checked if found[0][0] is not Verdict.PROBLEM}
    findings = [
        Finding(Verdict.ADVICE, text)
        if verdict is Verdict.PROBLEM and spec in inferred and (spec.model, spec.weights) in served
        else Finding(verdict, text)
        for spec, found in checked
        for verdict, text in found
    ]
    builds = {(each.resolved.spec.engine, each.resolved.build): None for each in planned}
    findings += [Finding(Verdict.GOOD, f"{name}: {build}.") for name, build in builds if build]
    return findings + [Finding(Verdict.ADVICE, tip) for tip in dict.fromkeys(tips)]


def _variant(planned: VariantPlan) -> Iterator[Finding]:
    resolved, now = planned.resolved, planned.now
    name = f"{resolved.spec.model}/{resolved.spec.variant}"
    if resolved.missing_engine:
        yield Finding(Verdict.PROBLEM, f"{name}: {resolved.missing_engine}")
    if isinstance(planned.alone, NoFit):
        yield Finding(Verdict.PROBLEM, f"{name}: {planned.alone.reason}")
    elif not resolved.missing_engine:
        verdict = Verdict.ADVICE if isinstance(now, NoFit) or now.spilled_bytes else Verdict.GOOD
        yield Finding(verdict, f"{name}: {' '.join(planned.remarks)}")
