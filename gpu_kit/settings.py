"""Measures the llama.cpp settings whose worth shows only on a GPU, two variants at a time."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Any

import psutil

from gpu_kit import traffic
from gpu_kit.results import Result
from gpu_kit.variants import variant
from gpu_kit.weights import large_shape
from gpu_kit.workspace import Workspace
from tests.support.gateway import one_model, running_gateway

_REPEATS = 3
# Random weights repeat no text, so these two bound what speculation can cost and gain.
_UNGUESSABLE = {"temperature": 2.0, "top_k": 200}
_GUESSABLE = {"logit_bias": {"17": 100}}  # SmolLM2's exclamation mark, again and again


@dataclass(frozen=True)
class Load:
    """With one output token it measures reading. Otherwise the prompts are read before timing."""

    name: str
    users: int
    prompt_tokens: int
    output_tokens: int
    fields: Mapping[str, Any] = field(default_factory=lambda: _UNGUESSABLE)


@dataclass(frozen=True)
class Comparison:
    sides: Mapping[str, Mapping[str, Any]]
    """The keys of each of the two variants."""
    loads: tuple[Load, ...]


_READING = Load("Reading", 1, 4096, 1)
_WRITING = Load("Writing", 1, 32, 128)
_DEEP = Load("Writing after a long prompt", 1, 4096, 128)
_CROWD = Load("Writing for a crowd", 8, 1024, 128)


def comparisons(layers: int) -> dict[str, Comparison]:
    def flags(*sides: str, common: str = "") -> dict[str, dict[str, Any]]:
        return {side: {"args": f"{side} {common}".split()} for side in sides}

    guessing = (
        Load("Nothing to guess", 1, 32, 256),
        Load("Every guess right", 1, 32, 256, _GUESSABLE),
        Load("Nothing to guess, in a crowd", 8, 32, 256),
        Load("Every guess right, in a crowd", 8, 32, 256, _GUESSABLE),
    )
    return {
        "speculation": Comparison(
            {f"speculation: {mode}": {"speculation": mode} for mode in ("off", "auto")}, guessing
        ),
        "flash-attention": Comparison(
            flags("-fa off", "-fa on"), (_READING, _WRITING, _DEEP, _CROWD)
        ),
        # Both get the same memory. The lone user comes last, when the crowd has filled the cache.
        "shared-cache": Comparison(
            flags("--no-kv-unified", "--kv-unified", common="-c 65536"),
            (_CROWD, _READING, _WRITING),
        ),
        "batch": Comparison(
            flags("-ub 512", "-ub 2048"), (_READING, Load("Reading for a crowd", 8, 1024, 1))
        ),
        "batch-in-ram": Comparison(
            flags("-ub 512", "-ub 2048", common=f"-ngl {layers // 2}"),
            (_READING, replace(_WRITING, output_tokens=16)),
        ),
    }


def compare(workspace: Workspace, result: Result, name: str) -> None:
    comparison = comparisons(large_shape(workspace).layers)[name]
    loads = comparison.loads
    if workspace.rehearsing:
        loads = tuple(map(_shortened, loads))
        result.stand_in("Prompts and answers are cut to a few tokens.")
    speeds, lines = [], []
    for number, keys in enumerate(comparison.sides.values()):
        keys = {"context": 8192, "slots": 8, "speculation": "off", **keys}
        config = one_model(timed=variant(workspace, result, "llamacpp", "large", **keys))
        with running_gateway(workspace.scratch(f"settings-{name}-{number}"), config) as gateway:
            traffic.load(gateway, "timed")
            words = psutil.Process(gateway.variant("timed")["pid"]).cmdline()
            lines.append([word for word in words if "/" not in word])
            traffic.ask(gateway, traffic.prompt(loads[0].prompt_tokens), 4)
            speeds.append([[_speed(gateway, load) for _ in range(_REPEATS)] for load in loads])

    heading = ["Tokens/s, median (range)", "Users", "Prompt", *comparison.sides, "Second / first"]
    for load, first, second in zip(loads, *speeds, strict=True):
        figures = (_spread(first), _spread(second), f"{median(second) / median(first):.2f}")
        result.row(heading, load.name, load.users, load.prompt_tokens, *figures)
    for side, line in zip(comparison.sides, lines, strict=True):
        result.note(f"With `{side}`, less its paths: `{' '.join(line)}`")
    result.check("The two variants gave llama-server different flags.", lines[0] != lines[1])


def _speed(gateway: Any, load: Load) -> float:
    prompts = [traffic.prompt(load.prompt_tokens) for _ in range(load.users)]
    reading = load.output_tokens == 1
    if not reading:
        traffic.crowd(gateway, load.users, prompts, 1)
    began = time.monotonic()
    answers = traffic.crowd(gateway, load.users, prompts, load.output_tokens, **load.fields)
    seconds = time.monotonic() - began
    return sum(answer.prompt_tokens if reading else answer.tokens for answer in answers) / seconds


def _shortened(load: Load) -> Load:
    return replace(load, prompt_tokens=8, output_tokens=min(load.output_tokens, 2))


def _spread(speeds: list[float]) -> str:
    return f"{median(speeds):,.0f} ({min(speeds):,.0f} to {max(speeds):,.0f})"
