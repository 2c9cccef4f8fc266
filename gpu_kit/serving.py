"""One name, served by ExLlamaV2 and llama.cpp on one card, through what goes wrong in service."""

import time
from collections import Counter
from typing import Any

import psutil

from gpu_kit import card, traffic
from gpu_kit.results import Result
from gpu_kit.variants import taking_memory, variant
from gpu_kit.workspace import Workspace
from tests.support.gateway import eventually, one_model, read_stream, running_gateway

_ENGINES = {"exllamav2": {}, "llamacpp": {"slots": 8}}
_HEADING = ["Phase", "Answered by", "Tokens/s"]
_STREAM_TOKENS = 256
# Less than the 512 MiB that Gearshift keeps free, so that it has to make way.
_LEFT_FREE_BYTES = 64 * card.MIB
_RESERVE_BYTES = 512 * card.MIB


def run(workspace: Workspace, result: Result) -> None:
    folder = workspace.scratch("serving")
    variants = {
        engine: taking_memory(
            workspace,
            result,
            variant(workspace, result, engine, "large", context=4096, **keys),
            folder,
        )
        for engine, keys in _ENGINES.items()
    }
    tokens = 8 if workspace.rehearsing else 64
    speeds: dict[str | None, float] = {}  # Of the latest phase that was pinned to each engine.
    with running_gateway(folder, one_model(**variants)) as gateway:

        def phase(name: str, users: int, requests: int, **fields: Any) -> set[str]:
            prompts = [traffic.prompt(tokens) for _ in range(requests)]
            began = time.monotonic()
            answers = traffic.crowd(gateway, users, prompts, tokens, **fields)
            speed = speeds[fields.get("pin")] = requests * tokens / (time.monotonic() - began)
            counts = Counter(answer.variant for answer in answers)
            shares = ", ".join(f"{count} by {engine}" for engine, count in counts.items())
            result.row(_HEADING, name, shares, f"{speed:.0f}")
            return set(counts)

        def each_engine(name: str) -> bool:
            for engine in _ENGINES:
                traffic.ask(gateway, "Hello", 1, pin=engine)  # It waits for a start or a restart.
            return all(phase(name, 1, 2, pin=engine) == {engine} for engine in _ENGINES)

        result.check("Each engine answers under the one name.", each_engine("Pinned"))
        result.check("Both are on the card at once.", _ready(gateway) == set(_ENGINES))
        phase("One user", 1, 6)
        busy = phase("A crowd of 16", 16, 64)
        for engine in _ENGINES:
            phase("The same, pinned", 16, 16, pin=engine)
        faster = max(_ENGINES, key=speeds.__getitem__)
        result.check(
            "A crowd gets whole answers, and reaches the engine that serves it faster.",
            faster in busy,
        )

        before = _ready(gateway)
        with card.another_program(workspace, -_LEFT_FREE_BYTES):
            phase("Another program takes all free memory", 2, 4)
            eventually(lambda: before - _ready(gateway) and card.memory().free > _RESERVE_BYTES, 30)
            result.note(f"{' and '.join(before - _ready(gateway))} made way for the other program.")
            phase("It keeps that memory", 4, 8)
        result.check("Both engines serve again once it has gone.", each_engine("It has gone"))

        _kill_in_mid_answer(gateway, result)
        result.check("Both engines serve again after the kill.", each_engine("After the kill"))


def _ready(gateway: Any) -> set[str]:
    return {engine for engine in _ENGINES if gateway.variant(engine)["state"] == "ready"}


def _kill_in_mid_answer(gateway: Any, result: Result) -> None:
    pids = {engine: gateway.variant(engine)["pid"] for engine in _ENGINES}
    fields = {
        "max_tokens": _STREAM_TOKENS,
        "seed": 1,
        "extra_body": {"ignore_eos": True, "top_k": 200},
    }
    stream = gateway.stream(traffic.prompt(16), **fields)
    victim = stream.response.headers["x-gearshift-variant"]

    def kill(chunks: int) -> None:
        if chunks == 5:
            psutil.Process(pids[victim]).kill()

    _, chunks = read_stream(stream, kill)
    fingerprints = list(dict.fromkeys(chunk.system_fingerprint for chunk in chunks))
    result.note(
        f"{victim} was killed in mid-answer. The stream came from {', then '.join(fingerprints)}."
    )
    result.check("The other engine continues the stream.", len(fingerprints) == 2)
    whole = chunks[-1].usage.completion_tokens == _STREAM_TOKENS
    result.check("That answer is whole, under one id.", whole and len({c.id for c in chunks}) == 1)
