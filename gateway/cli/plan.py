"""`gearshift plan`."""

from collections.abc import Mapping
from json import dumps
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from engines.fit import Fit
from gateway.cli.lines import print_lines
from gateway.cli.plan_table import report
from gateway.cli.planning import Planned, plan_variants
from gateway.cli.source import config_from
from gateway.cli.survey import survey_of
from gateway.config.errors import ConfigError
from gateway.config.units import parse_size
from gateway.memory.offers import Offer


def plan(
    *weights: str,
    config: Path | None = None,
    vram: Annotated[list[str] | None, Parameter(negative=(), consume_multiple=False)] = None,
    ram: str | None = None,
    json: Annotated[bool, Parameter(negative=())] = False,
) -> None:
    """Say what fits, with which settings, and why. Starts nothing, and downloads only headers.

    Parameters
    ----------
    weights
        Forms of one model, as for `serve`.
    config
        A configuration file, in place of weights.
    vram
        Ask about a card of this size, such as 24GiB, in place of this machine's. Repeat it for
        several cards; 0 means none.
    ram
        Ask about this much RAM, such as 64GiB, in place of this machine's.
    json
        Print JSON in place of tables.
    """
    cards = [_size("--vram", size) for text in vram for size in text.split(",")] if vram else None
    ram_bytes = None if ram is None else _size("--ram", ram)
    settings = config_from(weights, config)
    survey = survey_of(settings, cards, ram_bytes)
    offers, problems, planned = survey.offers, survey.problems, plan_variants(settings, survey)

    if json:
        print(dumps(_document(offers, problems, planned), indent=2))
    else:
        print_lines(report(offers, problems, planned))
    # That nothing fits is an answer. That no weights could be read is not.
    if all(each.resolved.spec_error for each in planned):
        raise SystemExit(1)


def _size(flag: str, text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise ConfigError(f"{flag}: {error}") from None


def _document(
    offers: Mapping[str, Offer], problems: list[str], planned: list[Planned]
) -> dict[str, object]:
    devices = [
        {
            "name": name,
            "kind": offer.device.kind,
            "label": offer.device.label,
            "total_bytes": offer.device.total_bytes,
            "capacity_bytes": offer.capacity_bytes,
            "room_bytes": offer.room_bytes,
        }
        for name, offer in offers.items()
    ]
    return {"variants": list(map(_entry, planned)), "devices": devices, "problems": problems}


def _entry(planned: Planned) -> dict[str, object]:
    resolved, fit = planned.resolved, planned.now
    spec, info = resolved.spec, resolved.info
    if not isinstance(fit, Fit):
        fit = Fit(
            devices=(),
            footprint={},
            context=spec.context,
            slots=spec.slots or 0,
            weights_bytes=info.loaded_bytes if info else 0,
        )
    return {
        "model": spec.model,
        "variant": spec.variant,
        "engine": spec.engine,
        "task": resolved.task,
        "precision": info.precision if info else None,
        "fits": isinstance(planned.now, Fit),
        "context": fit.context,
        "slots": fit.slots or None,
        "devices": [device.name for device in fit.devices],
        "weights_bytes": fit.weights_bytes,
        "kv_bytes": fit.kv_bytes,
        "device_bytes": sum(fit.footprint.get(device.name, 0) for device in fit.devices),
        "host_bytes": fit.spilled_bytes,
        "footprint": dict(fit.footprint),
        "conversion_bytes": info.weights_bytes if info and info.converted else 0,
        "compromises": fit.compromises,
        "options": dict(fit.options),
        "reason": " ".join(planned.remarks),
        "unavailable": resolved.unavailable,
    }
