"""Throughput of one model on one node and on two: `python -m benchmarks.nodes`.

The gateway, Ray and the nodes' servers are real, and all on this machine. The engines are
simulated: each keeps to a speed curve, and uses almost no CPU. The gateway's own node runs none,
so every token crosses from another.
"""

import asyncio
import tempfile
from pathlib import Path
from time import monotonic

import aiohttp

from benchmarks.targets import Targets
from tests.cluster.loopback import RAY_ENV, ray_cluster
from tests.support.gateway import eventually, one_model, running_gateway, sim_variant, words

SPEED = {1: 128.7, 8: 312.4}  # vLLM's prior: an 8B model at 4 bits on an RTX 4090
SLOTS = 8
USERS = 32  # twice what two nodes serve at once, so that neither ever idles
TOKENS = 64
REQUESTS = 128
LEAST_GAIN = 1.8


async def tokens_per_second(url: str) -> float:
    """Raises unless every answer is whole."""
    numbers = iter(range(REQUESTS))

    async def user(session: aiohttp.ClientSession) -> None:
        for number in numbers:
            messages = [{"role": "user", "content": f"Question {number}"}]
            body = {"model": "m", "messages": messages, "max_tokens": TOKENS}
            async with session.post("/v1/chat/completions", json=body) as reply:
                answer = await reply.json()
            assert answer["choices"][0]["message"]["content"] == words(TOKENS), answer

    async with aiohttp.ClientSession(url, raise_for_status=True) as session:
        began = monotonic()
        await asyncio.gather(*(user(session) for _ in range(USERS)))
        return REQUESTS * TOKENS / (monotonic() - began)


def main() -> None:
    names = ("one", "two")
    variant = sim_variant(sim={"speed": SPEED}, slots=SLOTS, replicas={"min": 2, "max": 2})
    devices = {f"{name}/gpu0": {"memory": "24GiB"} for name in names}
    speeds = []
    with ray_cluster() as cluster, tempfile.TemporaryDirectory() as folder:
        cluster.add(names[0], gpus=1)
        config = cluster.config(one_model(sim=variant)) | {"devices": devices}
        with running_gateway(Path(folder), config, env=RAY_ENV) as gateway:
            for count, name in enumerate(names, 1):
                if count > 1:
                    cluster.add(name, gpus=1)
                eventually(
                    lambda n=count: gateway.metric("gearshift_variant_state", state="ready") == n
                )
                speeds.append(asyncio.run(tokens_per_second(gateway.url)))
                print(f"{count} of {len(names)} nodes: {speeds[-1]:.0f} tokens/s (simulated)")
    targets, gain = Targets(), speeds[1] / speeds[0]
    targets.check(
        "two nodes over one", f"{gain:.2f}", f"at least {LEAST_GAIN}", met=gain >= LEAST_GAIN
    )
    targets.exit()


if __name__ == "__main__":
    main()
