"""Requests against simulated engines that are killed, frozen, swapped and reconfigured meanwhile.

    python -m benchmarks.soak [--requests N]

A crowd sends short requests to one model. A few users write long answers on two more, which do not
fit together, so those answers are paused and moved. Every request must be answered whole or with an
explicit error, unless its own client hung up.
"""

import argparse
import asyncio
import os
import random
import re
import signal
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import aiohttp
import msgspec
import psutil
import uvloop

from benchmarks.targets import Targets
from tests.support.gateway import alive, running_gateway, sim_variant, words

USERS = 48
LONG_USERS = ("slow",) * 5 + ("other",)
SECONDS_BETWEEN_FAULTS = 3
SLOWEST_REQUESTS_A_SECOND = 25
FAST, SLOW = ("a", "b", "c"), ("p", "q")
FAULTS = ("SIGKILL", "SIGKILL", "SIGSTOP", "reload", "unload")
PRIORITIES = ("low", "low", "normal", "high")


def config(generation):
    """Each generation changes one variant, which a reload must then replace."""
    names = (*FAST, *SLOW, "r")

    def variant(name, speed, **settings):
        env = {"GENERATION": str((generation + names.index(name)) // len(names))}
        return sim_variant(name, {"speed": speed, "prompt_speed": 1e6}, env=env, **settings)

    fast, slow = {1: 500, 32: 16_000}, {1: 30, 3: 90}
    on_card = {"device": "gpu0", "slots": 3}
    models = {
        "m": {name: variant(name, fast, device="host", slots=32, preload=True) for name in FAST},
        "slow": {n: variant(n, slow, memory="10GiB", preload=True, **on_card) for n in SLOW},
        "other": {"r": variant("r", slow, memory="16GiB", **on_card)},
    }
    return {
        "limits": {"stall_timeout": "2s", "max_wait": "60s"},
        "devices": {"gpu0": {"memory": "24GiB"}},
        "models": {name: {"variants": variants} for name, variants in models.items()},
    }


class Soak:
    def __init__(self, gateway, requests):
        self.gateway = gateway
        self.requests = requests
        self.tickets = iter(range(requests))
        self.random = random.Random(7)
        self.outcomes, self.faults = Counter(), Counter()
        self.memory_mb = []
        self.processes = set()
        self.began = time.monotonic()

    async def run(self):
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
        async with aiohttp.ClientSession(
            self.gateway.url, connector=connector, timeout=timeout
        ) as self.session:
            trouble = asyncio.create_task(self.make_trouble())
            async with asyncio.timeout(600 + self.requests / SLOWEST_REQUESTS_A_SECOND):
                await asyncio.gather(*map(self.user, ("m",) * USERS + LONG_USERS))
            assert not trouble.done(), trouble.exception()
            trouble.cancel()

    async def user(self, model):
        long = model != "m"
        for number in self.tickets:
            if number % (self.requests // 100) == 0:
                self.note_progress(number)
            hangs_up = self.random.random() < 0.03
            patience = self.random.uniform(0, 10 if long else 0.05) if hangs_up else 600
            try:
                async with asyncio.timeout(patience):
                    outcome = await (self.ask_long(model, number) if long else self.ask(number))
            except TimeoutError:
                outcome = "hung up" if hangs_up else "WRONG: no answer"
            except aiohttp.ClientError as error:
                outcome = f"WRONG: {error!r}"
            self.outcomes[f"{outcome} (long)" if long else outcome] += 1
            if outcome.startswith("error"):
                await asyncio.sleep(1)  # as an SDK would, or an outage would use up the requests
            elif long:
                await asyncio.sleep(self.random.uniform(0, 30 if model == "other" else 3))

    def note_progress(self, number):
        self.memory_mb.append(psutil.Process(self.gateway.process.pid).memory_info().rss / 1e6)
        if number and number % (self.requests // 100 * 5) == 0:
            print(
                f"{number:9,} requests in {time.monotonic() - self.began:5.0f} s, "
                f"{self.wrong} wrong, {self.memory_mb[-1]:.0f} MB",
                flush=True,
            )

    @property
    def wrong(self):
        return sum(n for outcome, n in self.outcomes.items() if outcome.startswith("WRONG"))

    def ask(self, number):
        count, prompt = self.random.randint(1, 12), f"Request {number}"
        if self.random.random() < 0.002:
            fault = self.random.choice(["cut", "error", "hang"])
            prompt += f" [{fault}:{self.random.choice(FAST)}@{self.random.randrange(count)}]"
        return self.send({"model": "m", "max_tokens": count}, prompt)

    def ask_long(self, model, number):
        count = self.random.randint(30, 300)
        body = {"model": model, "max_tokens": count}
        headers = {"x-gearshift-priority": self.random.choice(PRIORITIES)}
        if (twist := self.random.random()) < 0.15:
            body["seed"] = number
        elif twist < 0.25 and model == "slow":
            headers["x-gearshift-variant"] = self.random.choice(SLOW)
        thinks = self.random.choice([0, self.random.randrange(count)])
        return self.send(body, f"Request {number} [think:{thinks}]", headers)

    async def send(self, body, prompt, headers=None):
        body["messages"] = [{"role": "user", "content": prompt}]
        if self.random.random() < 0.5:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        data = msgspec.json.encode(body)
        async with self.session.post("/v1/chat/completions", data=data, headers=headers) as reply:
            text = await reply.read()
        if reply.content_type != "application/json":
            text = b"\n".join(line[6:] for line in text.split(b"\n") if line[:7] == b"data: {")
        stays = "seed" in body or "x-gearshift-variant" in (headers or ())
        return judge(_decode_lines(text), body["max_tokens"], stays)

    async def make_trouble(self):
        while True:
            await asyncio.sleep(self.random.uniform(0, 2 * SECONDS_BETWEEN_FAULTS))
            self.processes.update(self.gateway.descendants())
            async with self.session.get("/admin/status") as reply:
                models = {each["name"]: each["variants"] for each in (await reply.json())["models"]}
            fault = self.random.choice(FAULTS)
            model = "slow" if fault == "unload" else self.random.choice(["m", "m", *models])
            ready = [each for each in models[model] if each["state"] == "ready"]
            busiest = max(ready, key=lambda each: each["running"], default=None)
            if fault == "reload":
                self.gateway.rewrite_config(config(self.faults[fault] + 1))
                self.gateway.process.send_signal(signal.SIGHUP)
            elif busiest is None:
                continue
            elif fault == "unload":
                await self.replace_by_hand(busiest["name"])
            else:
                with suppress(ProcessLookupError):
                    os.kill(busiest["pid"], signal.Signals[fault])
            self.faults[fault] += 1

    async def replace_by_hand(self, variant):
        """Load its sibling and unload it, which moves its answers. Neither is waited for long."""
        [sibling] = set(SLOW) - {variant}
        for command, name in (("load", sibling), ("unload", variant)):
            with suppress(TimeoutError):
                async with asyncio.timeout(SECONDS_BETWEEN_FAULTS):
                    target = {"model": "slow", "variant": name}
                    (await self.session.post(f"/admin/{command}", json=target)).release()


_decode_lines = msgspec.json.Decoder().decode_lines


def judge(objects, count, stays):
    if objects and "error" in objects[-1]:
        code, message = objects[-1]["error"]["code"], objects[-1]["error"]["message"]
        kept_waiting = len(objects) > 1 and code.startswith("queue_")  # after it had begun
        verdict = "WRONG" if code == "internal_error" or kept_waiting else "error"
        return f"{verdict}: {code}: {re.sub(r'`[^`]*`|[0-9]+', '_', message)[:110]}"
    choices = [choice for each in objects for choice in each["choices"]]
    said = [choice.get("delta") or choice.get("message") or {} for choice in choices]
    text = "".join([(s.get("reasoning_content") or "") + (s.get("content") or "") for s in said])
    if text != words(count) or choices[-1]["finish_reason"] != "length":
        return "WRONG: damaged text"
    usage = objects[-1]["usage"]
    if usage["completion_tokens"] != count or len({each["id"] for each in objects}) > 1:
        return "WRONG: usage or id"
    moved = len({each["system_fingerprint"] for each in objects}) > 1
    if moved and stays:
        return "WRONG: a seeded or pinned answer changed variant"
    return "whole, continued on another engine" if moved else "whole"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    targets = Targets()
    with tempfile.TemporaryDirectory() as folder:
        with running_gateway(folder, config(0)) as gateway:
            gateway.wait_until_ready(*FAST, *SLOW, seconds=60)
            soak = Soak(gateway, max(100, parser.parse_args().requests))
            uvloop.run(soak.run())
            print(f"{time.monotonic() - soak.began:.0f} s; faults: {dict(soak.faults)}")
            counts = {
                name: round(gateway.metric(f"gearshift_{name}_total"))
                for name in ("failovers", "pauses", "moves")
            }
            print(", ".join(f"{name}: {count:,}" for name, count in counts.items()))
            for outcome, count in soak.outcomes.most_common():
                print(f"{count:9,} {outcome}")

            time.sleep(10)
            models = gateway.status()["models"]
            variants = [variant for model in models for variant in model["variants"]]
            held = sum(model["queued"] for model in models) + sum(v["running"] for v in variants)
            engines = len(gateway.descendants()) // 2  # each has a warden
            with (Path(folder) / "gateway.log").open() as log:
                tracebacks = sum("Traceback" in line for line in log)
        left = sum(map(alive, soak.processes))

    targets.at_most("requests neither whole nor refused", soak.wrong, 0, "d")
    targets.at_most("tracebacks in the log", tracebacks, 0, "d")
    targets.at_most("slots still held", held, 0, "d")
    targets.at_most("engines running at the end", engines, len(FAST + SLOW), "d")
    targets.at_most("processes left after shutdown", left, 0, "d")
    targets.at_least("pauses", counts["pauses"], 1, "d")
    targets.at_least("moves", counts["moves"], 1, "d")
    early, late = soak.memory_mb[20], soak.memory_mb[-1]
    print(f"  memory: {early:.1f} MB after a fifth of the requests, {late:.1f} MB at the end")
    targets.at_most("growth in memory", late / early - 1, 0.05, ".1%")
    targets.exit()


if __name__ == "__main__":
    main()
