"""One model on two simulated engines that share a card, and users to make it shift between them."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.support.gateway import sim_variant

# Shaped like the published figures for ExLlamaV2 and vLLM with an 8B model on an RTX 4090.
SOLO_SPEED = {1: 187, 4: 170, 8: 156}
BATCH_SPEED = {1: 129, 4: 235, 8: 312, 16: 420, 32: 520}


def two_gears(folder, name="m", **sections):
    def gear(variant, speed, **settings):
        sim = {"speed": speed, "device": folder / "card"}
        return sim_variant(variant, sim, speed=speed, device="gpu0", context=8192, **settings)

    variants = {
        "solo": gear("solo", SOLO_SPEED, slots=4, memory="6GiB", preload=True),
        "batch": gear("batch", BATCH_SPEED, slots=32, memory="14GiB", start_time="1s"),
    }
    return {
        "devices": {"gpu0": {"memory": "24GiB"}},
        "models": {name: {"variants": variants}},
        **sections,
    }


@contextmanager
def users(gateway, count, **request):
    """While the block runs, each asks again as soon as it has been answered."""
    done = threading.Event()

    def keep_asking(number):
        turn = 0
        while not done.is_set():
            turn += 1
            fields = {"max_tokens": 24 + 3 * number} | request
            gateway.chat(f"Question {turn} of user {number}", **fields).raise_for_status()

    with ThreadPoolExecutor(count) as pool:
        askers = [pool.submit(keep_asking, number) for number in range(count)]
        try:
            yield
        finally:
            done.set()
        for asker in askers:
            asker.result()
