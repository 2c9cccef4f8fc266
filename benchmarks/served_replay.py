"""Recorded traffic through real gateways, on simulated engine processes that take time to read.

Each contestant has a gateway and a card of its own, and all get the same requests at the same time.
"""

import argparse
import asyncio
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import aiohttp

from benchmarks.replay import add_arguments, p95, sample_of
from benchmarks.simulator.hardware import Engine
from benchmarks.simulator.published import SETS
from benchmarks.simulator.recordings import Turn
from benchmarks.targets import Targets
from tests.support.gateway import one_model, running_gateway, sim_variant

OURS = {"with hints": True, "without hints": False}


class Timing(NamedTuple):
    first_token_seconds: float
    seconds: float


def config(
    folder: Path, engines: Sequence[Engine], speedup: float, *, hints: bool
) -> dict[str, Any]:
    variants = {}
    for engine in engines:
        speed = {load: rate * speedup for load, rate in engine.speed.items()}
        sim = {"speed": speed, "prompt_speed": engine.prompt_speed * speedup}
        settings = {"device": "gpu0", "memory": "7GiB", "slots": engine.slots, "preload": True}
        settings |= {"context": engine.context} | ({"speed": speed} if hints else {})
        variants[engine.name] = sim_variant(
            engine.name, sim | {"device": folder / "card"}, **settings
        )
    return {**one_model(**variants), "devices": {"gpu0": {"memory": "24GiB"}}}


async def play(url: str, turns: Sequence[Turn], speedup: float, pin: str | None) -> list[Timing]:
    """A pinned request is held to no batch limit, so it gets what the engine alone would give."""
    headers = {"x-gearshift-variant": pin} if pin else {}

    async def ask(session: aiohttp.ClientSession, number: int, turn: Turn) -> Timing:
        await asyncio.sleep(turn.seconds / speedup)
        message = {"role": "user", "content": f"{number} " + "the " * (turn.prompt_tokens - 1)}
        body = {"model": "m", "messages": [message], "max_tokens": turn.output_tokens}
        began = time.monotonic()
        async with session.post("/v1/chat/completions", json=body | {"stream": True}) as reply:
            text = await reply.content.readuntil(b" w0")
            first_token_at = time.monotonic()
            text += await reply.content.read()
        assert text.count(b'" w') == turn.output_tokens, "an answer was damaged"
        return Timing((first_token_at - began) * speedup, (time.monotonic() - began) * speedup)

    settings = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout()}
    async with aiohttp.ClientSession(
        url, headers=headers, raise_for_status=True, **settings
    ) as session:
        return await asyncio.gather(*(ask(session, *each) for each in enumerate(turns)))


async def play_all(
    urls: Mapping[str, str], turns: Sequence[Turn], speedup: float
) -> list[list[Timing]]:
    plays = (
        play(url, turns, speedup, None if name in OURS else name) for name, url in urls.items()
    )
    return await asyncio.gather(*plays)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--speedup", type=float, default=4, help="of the clock and of the engines")
    options = parser.parse_args()
    engines, speedup = SETS[options.set], options.speedup
    recording = sample_of(parser, options).within(engines[0].context)
    if recording.agents:
        parser.error("the simulated processes have no prompt cache, which agents depend on")
    turns = [turn for conversation in recording.conversations for turn in conversation]

    urls = {}
    with ExitStack() as stack:
        for name, own in (dict.fromkeys(OURS, engines) | {e.name: [e] for e in engines}).items():
            folder = Path(stack.enter_context(TemporaryDirectory()))
            settings = config(folder, own, speedup, hints=OURS.get(name, True))
            gateway = stack.enter_context(running_gateway(folder, settings))
            gateway.wait_until_ready(*(engine.name for engine in own))
            urls[name] = gateway.url
        timings = dict(zip(urls, asyncio.run(play_all(urls, turns, speedup)), strict=True))

    print(f"{len(turns)} requests on set {options.set}, in recorded seconds (simulated engines)")
    means = {name: fmean(each.seconds for each in run) for name, run in timings.items()}
    for name, run in timings.items():
        wait = p95([each.first_token_seconds for each in run])
        print(f"{name:14} mean {means[name]:6.2f} s, first token's p95 {wait:6.2f} s")
    targets, best = Targets(), min(means[engine.name] for engine in engines)
    for name in OURS:
        targets.at_most(f"{name}, over the best single engine", means[name] / best, 1.05, ".3f")
    targets.exit()


if __name__ == "__main__":
    main()
