"""The variant that serves one of the kit's models on one engine, and what of it is a stand-in."""

import json
import subprocess
from pathlib import Path
from typing import Any

from gpu_kit import builds, card
from gpu_kit.quantise import quantised, unquantised
from gpu_kit.results import Result, StageFailed
from gpu_kit.workspace import Workspace
from tests.support.gateway import GEARSHIFT, one_model

Variant = dict[str, Any]

_STAND_IN_SHARE = 0.9


def variant(workspace: Workspace, result: Result, engine: str, size: str, **keys: Any) -> Variant:
    weights = quantised(workspace, engine, size)
    if not weights.exists():
        weights = unquantised(workspace, size)
        result.stand_in(f"{engine} has 16-bit weights, since its converter wrote none.")
    settings: Variant = {"engine": engine, "weights": str(weights), **keys}
    if engine != "llamacpp":
        settings["executable"] = str(workspace.python("engines"))
    if not workspace.rehearsing:
        return settings
    result.stand_in(card.STAND_IN)
    if engine == "llamacpp":
        result.stand_in("The CUDA build of llama-server finds no GPU, and runs on the CPU.")
        return settings
    result.stand_in(f"{engine}'s extension, loading and forward pass are the tests' CPU stand-in.")
    no_gpu = workspace.source / "tests/support/no_gpu"
    return settings | {"env": {"PYTHONPATH": str(no_gpu), "STAND_IN_NO_FLASH": "1"}}


def plan(settings: Variant, folder: Path) -> dict[str, Any]:
    """Its entry in `gearshift plan --json`."""
    file = folder / "plan.yaml"
    file.write_text(json.dumps(one_model(planned=settings)))
    output = subprocess.check_output([*GEARSHIFT, "plan", "--json", "--config", file])
    entry: dict[str, Any] = json.loads(output)["variants"][0]
    if entry["unavailable"] or not entry["fits"]:
        raise StageFailed(f"{settings['engine']}: {entry['unavailable'] or entry['reason']}")
    return entry


def taking_memory(workspace: Workspace, result: Result, settings: Variant, folder: Path) -> Variant:
    """In a rehearsal an engine takes none of the card's memory unless it is made to."""
    if not workspace.rehearsing:
        return settings
    result.stand_in(f"Each engine tells the card that it holds {_STAND_IN_SHARE:.0%} of its plan.")
    program = settings.get("executable") or str(builds.llama_server(workspace))
    size_bytes = int(plan(settings, folder)["device_bytes"] * _STAND_IN_SHARE)
    script = folder / f"holding-{settings['engine']}"
    return settings | {"executable": card.holder(workspace, program, size_bytes, script)}
