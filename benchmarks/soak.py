"""100,000 requests against simulated engines that are killed, frozen and reconfigured meanwhile.

    python -m benchmarks.soak [--requests N]

Every request must be answered whole or with an explicit error, unless its own client hung up.
"""

import argparse
import asyncio
import json
import os
import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import suppress

import aiohttp
import psutil
import uvloop

from benchmarks.targets import Targets
from tests.support.gateway import alive, one_model, running_gateway, sim_variant, words

USERS = 48
SECONDS_BETWEEN_FAULTS = 3
LONGEST_RUN_SECONDS = 3600
VARIANTS = ("a", "b", "c")


def config(generation):
    """Each generation changes one variant, which a reload must then replace."""
    variants = {
        name: sim_variant(
            name,
            {"speed": {1: 500, 32: 16_000}, "prompt_speed": 1e6},
            slots=32,
            preload=True,
            env={"GENERATION": str((generation + place) // len(VARIANTS))},
        )
        for place, name in enumerate(VARIANTS)
    }
    return one_model({"stall_timeout": "2s", "max_wait": "60s"}, **variants)


class Soak:
    def __init__(self, gateway, requests):
        self.gateway = gateway
        self.requests = requests
        self.tickets = iter(range(requests))
        self.random = random.Random(7)
        self.outcomes, self.faults = Counter(), Counter()
        self.memory_mb = []
        self.processes = set()

    async def run(self):
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(self.gateway.url, connector=connector) as self.session:
            trouble = asyncio.create_task(self.make_trouble())
            async with asyncio.timeout(LONGEST_RUN_SECONDS):
                await asyncio.gather(*(self.user() for _ in range(USERS)))
            assert not trouble.done(), trouble.exception()
            trouble.cancel()

    async def user(self):
        for number in self.tickets:
            if number % (self.requests // 100) == 0:
                self.memory_mb.append(
                    psutil.Process(self.gateway.process.pid).memory_info().rss / 1e6
                )
            hangs_up = self.random.random() < 0.03
            try:
                async with asyncio.timeout(self.random.uniform(0, 0.05) if hangs_up else 180):
                    outcome = await self.ask(number)
            except TimeoutError:
                outcome = "hung up" if hangs_up else "WRONG: no answer"
            except aiohttp.ClientError as error:
                outcome = f"WRONG: {error!r}"
            self.outcomes[outcome] += 1
            if outcome.startswith("error"):
                await asyncio.sleep(1)  # as an SDK would, or an outage would use up the requests

    async def ask(self, number):
        count, stream = self.random.randint(1, 12), self.random.random() < 0.5
        prompt = f"Request {number}"
        if self.random.random() < 0.002:
            fault = self.random.choice(["cut", "error", "hang"])
            prompt += f" [{fault}:{self.random.choice(VARIANTS)}@{self.random.randrange(count)}]"
        body = {"model": "m", "messages": [{"role": "user", "content": prompt}], "stream": stream}
        body |= {
            "max_tokens": count,
            **({"stream_options": {"include_usage": True}} if stream else {}),
        }
        async with self.session.post("/v1/chat/completions", json=body) as reply:
            text = await reply.text()
        if reply.content_type == "application/json":
            return judge([json.loads(text)], count)
        lines = [line[6:] for line in text.splitlines() if line.startswith("data: {")]
        return judge([json.loads(line) for line in lines], count)

    async def make_trouble(self):
        while True:
            await asyncio.sleep(self.random.uniform(0, 2 * SECONDS_BETWEEN_FAULTS))
            self.processes.update(self.gateway.descendants())
            async with self.session.get("/admin/status") as reply:
                variants = (await reply.json())["models"][0]["variants"]
            fault = self.random.choice(["SIGKILL", "SIGKILL", "SIGSTOP", "reload"])
            if fault == "reload":
                self.gateway.rewrite_config(config(self.faults[fault] + 1))
                self.gateway.process.send_signal(signal.SIGHUP)
            elif ready := [each for each in variants if each["state"] == "ready"]:
                with suppress(ProcessLookupError):
                    busiest = max(ready, key=lambda each: each["running"])
                    os.kill(busiest["pid"], signal.Signals[fault])
            else:
                continue
            self.faults[fault] += 1


def judge(objects, count):
    if objects and "error" in objects[-1]:
        code = objects[-1]["error"]["code"]
        return f"WRONG: {code}" if code == "internal_error" else f"error: {code}"
    choices = [choice for each in objects for choice in each["choices"]]
    text = "".join((c.get("delta") or c.get("message") or {}).get("content") or "" for c in choices)
    if text != words(count) or choices[-1]["finish_reason"] != "length":
        return "WRONG: damaged text"
    if objects[-1]["usage"]["completion_tokens"] != count or len({o["id"] for o in objects}) > 1:
        return "WRONG: usage or id"
    moved = len({each["system_fingerprint"] for each in objects}) > 1
    return "whole, continued on another engine" if moved else "whole"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    targets, began = Targets(), time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        with running_gateway(folder, config(0)) as gateway:
            gateway.wait_until_ready(*VARIANTS)
            soak = Soak(gateway, max(100, parser.parse_args().requests))
            uvloop.run(soak.run())
            print(f"{time.monotonic() - began:.0f} s; faults: {dict(soak.faults)}")
            print(f"failovers: {gateway.metric('gearshift_failovers_total'):.0f}")
            for outcome, count in soak.outcomes.most_common():
                print(f"{count:9,} {outcome}")

            time.sleep(10)
            model = gateway.status()["models"][0]
            held = model["queued"] + sum(variant["running"] for variant in model["variants"])
            engines = len(gateway.descendants()) // 2  # each has a warden
            tracebacks = gateway.log().count("Traceback")
        left = sum(map(alive, soak.processes))

    wrong = sum(count for outcome, count in soak.outcomes.items() if outcome.startswith("WRONG"))
    targets.at_most("requests neither whole nor refused", wrong, 0, "d")
    targets.at_most("tracebacks in the log", tracebacks, 0, "d")
    targets.at_most("slots still held", held, 0, "d")
    targets.at_most("engines running at the end", engines, len(VARIANTS), "d")
    targets.at_most("processes left after shutdown", left, 0, "d")
    early, late = soak.memory_mb[20], soak.memory_mb[-1]
    print(f"  memory: {early:.1f} MB after a fifth of the requests, {late:.1f} MB at the end")
    targets.at_most("growth in memory", late / early - 1, 0.05, ".1%")
    targets.exit()


if __name__ == "__main__":
    main()
