"""Gearshift beside each real engine alone, on this CPU, at 1, 4 and 16 users.

    python -m benchmarks.real_engines [--native]

Both engines stay loaded, with one thread each and no `speed` hints, and are held to one core so
that they share a device as they would share a GPU. At each load Gearshift goes first, with only
what it has learnt by routing. "Alone" is the same traffic pinned to one variant, afterwards.
"""

import argparse
import asyncio
import os
import tempfile
import time
from collections import Counter
from typing import NamedTuple

import aiohttp
import psutil
import uvloop

from benchmarks.accounting import process_tree
from benchmarks.targets import Targets
from tests.support import DEV_CACHE, real
from tests.support.gateway import one_model, running_gateway

VARIANTS = ("llamacpp", "vllm")
USERS = (1, 4, 16)
OUTPUT_TOKENS = 32
SETTLE_SECONDS = 45
MEASURE_SECONDS = 20
TIE = 0.10  # two runs of one engine differ by about this much on a shared machine


class Answer(NamedTuple):
    variant: str
    sent_seconds: float
    seconds_per_token: float


async def traffic(url, users, seconds, pin=None):
    """Each user asks again as soon as it has an answer, until the time is up."""
    answers, began = [], time.monotonic()
    headers = {"x-gearshift-variant": pin} if pin else {}

    async def user(session):
        while (sent := time.monotonic()) - began < seconds:
            prompt = f"{time.monotonic_ns() % 9973}: write a story."
            body = {"model": "m", "messages": [{"role": "user", "content": prompt}]}
            body |= {"max_tokens": OUTPUT_TOKENS, "ignore_eos": True}
            async with session.post("/v1/chat/completions", json=body) as reply:
                tokens = (await reply.json())["usage"]["completion_tokens"]
                pace = (time.monotonic() - sent) / tokens
                answers.append(Answer(reply.headers["x-gearshift-variant"], sent - began, pace))

    async with aiohttp.ClientSession(url, headers=headers, raise_for_status=True) as session:
        await asyncio.gather(*(user(session) for _ in range(users)))
    return answers


def ms_per_token(answers):
    return 1000 * sum(answer.seconds_per_token for answer in answers) / len(answers)


def confine(pid, core):
    for process in process_tree(pid):
        for thread in psutil.Process(process.pid).threads():
            os.sched_setaffinity(thread.id, {core})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--native", action="store_true", help="use the compiled llama-server")
    os.environ["GEARSHIFT_CACHE_DIR"] = str(DEV_CACHE / "cache")
    program = real.native_llama_server() if parser.parse_args().native else real.llama_server()
    config = one_model(
        llamacpp=real.llamacpp_variant(executable=str(program), slots=2, preload=True),
        vllm=real.vllm_variant(slots=16, preload=True),
    )
    with tempfile.TemporaryDirectory() as folder, running_gateway(folder, config) as gateway:
        gateway.wait_until_ready(*VARIANTS, seconds=900)
        for name in VARIANTS:
            confine(gateway.variant(name)["pid"], max(os.sched_getaffinity(0)))
        routed = {}
        for users in USERS:
            answers = uvloop.run(traffic(gateway.url, users, SETTLE_SECONDS + MEASURE_SECONDS))
            routed[users] = [each for each in answers if each.sent_seconds >= SETTLE_SECONDS]
        alone = {
            (users, name): uvloop.run(traffic(gateway.url, users, MEASURE_SECONDS, name))
            for users in USERS
            for name in VARIANTS
        }

    targets = Targets()
    for users in USERS:
        paces = {name: ms_per_token(alone[users, name]) for name in VARIANTS}
        ours, best = ms_per_token(routed[users]), min(paces, key=paces.get)
        figures = ", ".join(f"{name} alone {pace:.0f}" for name, pace in paces.items())
        print(f"{users} users, ms per token: Gearshift {ours:.0f}, {figures}")
        ((chosen, count),) = Counter(each.variant for each in routed[users]).most_common(1)
        targets.check(
            "settled on",
            f"{chosen}, for {count} of {len(routed[users])} requests",
            f"{best}, or one within {TIE:.0%} of it",
            met=paces[chosen] <= paces[best] * (1 + TIE),
        )
    targets.exit()


if __name__ == "__main__":
    main()
