"""Compares what `gearshift plan` says with what an engine really takes, idle and at its busiest."""

from typing import Any

from gpu_kit import card, traffic
from gpu_kit.results import Result
from gpu_kit.variants import plan, taking_memory, variant
from gpu_kit.weights import large_shape
from gpu_kit.workspace import Workspace
from tests.support.gateway import eventually, one_model, running_gateway

_HEADING = ["Settings", "Slots", "Plan, GiB", "Loaded", "Peak", "Peak / plan"]
# A plan much above the truth keeps out variants that would have fitted.
_LEAST_SHARE = 0.75


def compare(workspace: Workspace, result: Result, engine: str) -> None:
    cases: dict[str, dict[str, Any]] = {
        "8,192 tokens": {"context": 8192},
        "32,768 tokens, 8-bit cache": {
            "context": 32768,
            "kv_cache": "q8_0" if engine == "llamacpp" else "q8",
        },
    }
    if engine == "llamacpp":
        half = ["-ngl", str(large_shape(workspace).layers // 2)]
        cases["8,192 tokens, half the layers in RAM"] = {"context": 8192, "args": half}
    for number, (label, keys) in enumerate(cases.items()):
        folder = workspace.scratch(f"memory-{engine}-{number}")
        settings = variant(workspace, result, engine, "large", **keys)
        planned = plan(settings, folder)
        config = one_model(measured=taking_memory(workspace, result, settings, folder))
        idle_bytes = card.memory().used
        with card.watching() as readings, running_gateway(folder, config) as gateway:
            traffic.load(gateway, "measured")
            loaded = card.memory().used - idle_bytes
            # Working buffers grow with the prompt, and some are allocated only when first used.
            slots = planned["slots"]
            tokens = 64 if workspace.rehearsing else keys["context"] * 7 // 8
            traffic.ask(gateway, traffic.prompt(tokens), 16)
            prompts = [traffic.prompt(tokens // slots) for _ in range(slots)]
            traffic.crowd(gateway, slots, prompts, 16)
        peak, limit = max(readings) - idle_bytes, planned["device_bytes"]
        result.row(
            _HEADING, label, slots, *map(card.gib, (limit, loaded, peak)), f"{peak / limit:.0%}"
        )
        result.check("No peak is above its plan.", peak <= limit)
        result.check(
            f"No peak is under {_LEAST_SHARE:.0%} of its plan.", peak >= _LEAST_SHARE * limit
        )
        _wait_until_free(idle_bytes)


def _wait_until_free(idle_bytes: int) -> None:
    """The driver frees a process's memory a moment after it has gone."""
    eventually(lambda: card.memory().used <= idle_bytes + 64 * card.MIB, 15)
