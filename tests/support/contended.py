"""Simulated models whose users get in each other's way, and a batch to add to that."""

import asyncio
import json
from contextlib import asynccontextmanager

import aiohttp

from tests.support.gateway import eventually, sim_variant

ENDLESS = 1_000_000
KEYS = {"batch": "sk-batch-0123456789abcdef", "user": "sk-user-0123456789abcdef"}
BATCH_REQUESTS, MAX_QUEUED = 2000, 1024


def contended(start_seconds=0):
    """`a` and `b` do not fit together. `m` has a card of its own, and two variants."""

    def variant(name, device, memory, **settings):
        sim = {"speed": {1: 100, 4: 400}, "start_seconds": start_seconds}
        return sim_variant(name, sim, device=device, memory=memory, slots=4, **settings)

    pair = {name: variant(name, "gpu1", "4GiB", preload=True) for name in ("one", "two")}
    return {
        "server": {"api_keys": [{"name": n, "key": key, "admin": True} for n, key in KEYS.items()]},
        "devices": {"gpu0": {"memory": "24GiB"}, "gpu1": {"memory": "24GiB"}},
        "models": {
            "a": {"variants": {"a": variant("a", "gpu0", "14GiB", preload=True)}},
            "b": {"variants": {"b": variant("b", "gpu0", "14GiB")}},
            "m": {"variants": pair},
        },
    }


@asynccontextmanager
async def full_batch(gateway):
    """Fills the slots and the queue of `m` with endless answers. Gives a task for each status."""
    body = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": ENDLESS}
    headers = {"authorization": f"Bearer {KEYS['batch']}", "x-gearshift-priority": "low"}
    connector = aiohttp.TCPConnector(limit=0)

    async def ask():
        async with session.post("/v1/chat/completions", data=json.dumps(body)) as reply:
            return reply.status

    def is_full():
        return sum(model["queued"] for model in gateway.status()["models"]) >= MAX_QUEUED

    async with aiohttp.ClientSession(gateway.url, connector=connector, headers=headers) as session:
        batch = [asyncio.create_task(ask()) for _ in range(BATCH_REQUESTS)]
        try:
            await asyncio.to_thread(eventually, is_full)
            yield batch
        finally:
            for task in batch:
                task.cancel()
            await asyncio.wait(batch)
