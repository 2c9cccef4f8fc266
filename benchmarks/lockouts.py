"""How long a user waits behind a long answer and beside a batch, through a real gateway.

    python -m benchmarks.lockouts

The engines are simulated, and take 5 s to start. Each wait is the worst of several.
"""

import asyncio
import tempfile
import time

from benchmarks.targets import Targets
from tests.support.contended import ENDLESS, KEYS, contended, full_batch
from tests.support.gateway import eventually, running_gateway

START_SECONDS = 5


def first_token_seconds(gateway, **request):
    began = time.monotonic()
    gateway.chat(max_tokens=1, **request).raise_for_status()
    return time.monotonic() - began


def behind_a_long_answer(gateway):
    """The worst moment to come is just as the other model has begun its turn."""
    waits = []
    with gateway.stream(model="a", max_tokens=ENDLESS):
        for _ in range(3):
            eventually(lambda: gateway.variant("a")["running"])
            waits.append(first_token_seconds(gateway, model="b"))
    return max(waits)


async def beside_a_batch(gateway):
    waits, high = [], {"x-gearshift-priority": "high"}
    async with full_batch(gateway):
        for _ in range(20):
            await asyncio.sleep(0.3)
            waits.append(await asyncio.to_thread(first_token_seconds, gateway, headers=high))
    return max(waits)


def main():
    targets, config = Targets(), contended(START_SECONDS)
    with (
        tempfile.TemporaryDirectory() as folder,
        running_gateway(folder, config, key=KEYS["user"]) as gateway,
    ):
        gateway.wait_until_ready("a", "one", "two")
        targets.at_most("another model, behind a long answer, s", behind_a_long_answer(gateway), 30)
        waited = asyncio.run(beside_a_batch(gateway))
        targets.at_most("high priority, beside a full batch, s", waited, 2, ".2f")
    targets.exit()


if __name__ == "__main__":
    main()
