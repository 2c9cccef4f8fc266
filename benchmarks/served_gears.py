"""Through a real gateway, on simulated engine processes: ms per output token, waiting included.

The engines' curves are unlike the published ones, and the best engine differs at each load.
"""

import asyncio
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import aiohttp

from benchmarks.targets import Targets
from tests.support.gateway import one_model, running_gateway, sim_variant

CURVES = {
    "sprinter": {1: 150, 4: 140, 16: 120},
    "hauler": {1: 60, 4: 220, 16: 800},
    "middling": {1: 100, 4: 330, 16: 400},
}
# Users, and for how many seconds.
PHASES = [(1, 10.0), (16, 10.0), (1, 12.0), (4, 12.0)]
A_MINUTE = [(1, 8.0), (16, 12.0), (4, 10.0)] * 2
SPILL_AT = 2
ANSWER_TOKENS = (16, 48)


@dataclass
class Tally:
    seconds: float = 0.0
    tokens: int = 0

    @property
    def ms_per_token(self) -> float:
        return 1000 * self.seconds / self.tokens


def overall(tallies: Sequence[Tally]) -> float:
    return 1000 * sum(t.seconds for t in tallies) / sum(t.tokens for t in tallies)


async def play(url: str, phases: Sequence[tuple[int, float]], pin: str | None) -> list[Tally]:
    """`pin` is a variant, `spill` for spilling over at a fixed count, or `None` for Gearshift."""
    on_first = 0

    async def user(session: aiohttp.ClientSession, seed: str, until: float, tally: Tally) -> None:
        nonlocal on_first
        chance = random.Random(seed)
        while (began := time.monotonic()) < until:
            tokens, variant = chance.randint(*ANSWER_TOKENS), pin
            if pin == "spill":
                variant = "sprinter" if on_first < SPILL_AT else "hauler"
            message = {"role": "user", "content": f"Question {chance.random()}"}
            body = {"model": "m", "messages": [message], "max_tokens": tokens}
            headers = {"x-gearshift-variant": variant} if variant else {}
            on_first += variant == "sprinter"
            async with session.post("/v1/chat/completions", json=body, headers=headers) as reply:
                await reply.read()
            on_first -= variant == "sprinter"
            tally.seconds += time.monotonic() - began
            tally.tokens += tokens

    tallies = [Tally() for _ in phases]
    async with aiohttp.ClientSession(url, raise_for_status=True) as session:
        for index, ((users, seconds), tally) in enumerate(zip(phases, tallies, strict=True)):
            until = time.monotonic() + seconds
            await asyncio.gather(
                *(user(session, f"{index} {n}", until, tally) for n in range(users))
            )
    return tallies


def config(folder: Path, *, hints: bool) -> dict[str, Any]:
    variants = {
        name: sim_variant(
            name,
            {"speed": speed, "device": folder / "card"},
            device="gpu0",
            memory="7GiB",
            preload=True,
            **({"speed": speed} if hints else {}),
        )
        for name, speed in CURVES.items()
    }
    return {**one_model(**variants), "devices": {"gpu0": {"memory": "24GiB"}}}


def measure(pins: Sequence[str | None], *, hints: bool) -> dict[str | None, list[Tally]]:
    """On a new gateway, which has learnt nothing yet."""
    with (
        TemporaryDirectory() as folder,
        running_gateway(folder, config(Path(folder), hints=hints)) as gateway,
    ):
        gateway.wait_until_ready(*CURVES)
        if not hints:
            asyncio.run(play(gateway.url, A_MINUTE, None))
        return {pin: asyncio.run(play(gateway.url, PHASES, pin)) for pin in pins}


def main() -> None:
    runs = measure([None, *CURVES, "spill"], hints=True)
    hinted, unhinted = runs.pop(None), measure([None], hints=False)[None]
    targets = Targets()
    for index, (users, _) in enumerate(PHASES):
        best = min(CURVES, key=lambda name: runs[name][index].ms_per_token)
        least = runs[best][index].ms_per_token
        print(f"Phase {index + 1}, {users} at once: {best} is best, at {least:.1f} ms per token")
        for what, ours, limit in (("with hints", hinted, 0.10), ("without", unhinted, 0.15)):
            behind = ours[index].ms_per_token / least - 1
            targets.at_most(f"{what}, behind it", behind, limit, "+.1%")
    print("All phases")
    others = ", ".join(f"{name} {overall(run):.1f}" for name, run in runs.items())
    ahead = overall(hinted) < min(map(overall, runs.values()))
    targets.check("with hints", f"{overall(hinted):.1f}", f"below {others}", met=ahead)
    targets.exit()


if __name__ == "__main__":
    main()
