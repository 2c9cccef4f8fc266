"""Puts a loaded variant under one load, and times it."""

import asyncio
import random
from dataclasses import dataclass
from statistics import median
from time import monotonic
from typing import NamedTuple

from engines.messages import Generation
from engines.spec import Task
from gateway.bench.results import Point
from gateway.runtime.delivery import Collector
from gateway.runtime.job import Job, Model, Route
from gateway.runtime.runtime import Runtime

# Common enough to be one token each in any vocabulary.
_WORDS = "the of and to in is was for on with as by at from that it time year day way man".split()  # noqa: SIM905


@dataclass(frozen=True)
class Load:
    concurrency: int
    prompt_tokens: int
    output_tokens: int


class Timing(NamedTuple):
    prompt_tokens: int
    tokens: int
    first_token_seconds: float


class Trials:
    """Requests are pinned, and otherwise ordinary: so the scheduler learns from every one."""

    def __init__(self, runtime: Runtime, model: Model, variant: str) -> None:
        self._runtime = runtime
        self._model = model
        self._variant = variant
        self._random = random.Random(0)  # every variant gets the same prompts

    async def point(self, load: Load, repeats: int) -> Point:
        speeds, timings = [], []
        for _ in range(repeats):
            began = monotonic()
            batch = await self.batch(load)
            speeds.append(sum(timing.tokens for timing in batch) / (monotonic() - began))
            timings += batch
        return Point(
            concurrency=load.concurrency,
            prompt_tokens=load.prompt_tokens,
            counted_prompt_tokens=round(median(timing.prompt_tokens for timing in timings)),
            tokens_per_second=median(speeds),
            spread=(max(speeds) - min(speeds)) / (median(speeds) or 1),
            first_token_seconds=median(timing.first_token_seconds for timing in timings),
        )

    async def batch(self, load: Load) -> list[Timing]:
        requests = [asyncio.create_task(self._request(load)) for _ in range(load.concurrency)]
        try:
            return await asyncio.gather(*requests)
        finally:
            for request in requests:
                request.cancel()

    async def _request(self, load: Load) -> Timing:
        # No two prompts begin alike, so none is found in a cache.
        text = " ".join(self._random.choices(_WORDS, k=load.prompt_tokens))
        job = Job(
            id="bench",
            model=self._model,
            size_bytes=len(text),
            prompt_tokens=load.prompt_tokens,
            pin=self._variant,
        )
        began = monotonic()
        match self._model.task:
            case Task.CHAT:
                return await self._generate(job, text, load.output_tokens)
            case Task.EMBEDDING:
                usage = (await self._runtime.embed(job, [text]))[1].usage
            case Task.RERANK:
                usage = (await self._runtime.rerank(job, "time", [text]))[1].usage
        return Timing(usage.prompt_tokens, usage.prompt_tokens, monotonic() - began)

    async def _generate(self, job: Job, text: str, output_tokens: int) -> Timing:
        body = {
            "messages": [{"role": "user", "content": f"{text}\n\nNow write a very long story."}],
            "max_tokens": output_tokens,
            "temperature": 0.0,
            "ignore_eos": True,
        }
        stopwatch = _Stopwatch()
        finish = await self._runtime.stream(job, Generation("chat", body), stopwatch)
        assert finish.usage
        usage = finish.usage
        return Timing(usage.prompt_tokens, usage.completion_tokens, stopwatch.first_token_seconds)


class _Stopwatch(Collector):
    def __init__(self) -> None:
        self._began = monotonic()
        self.first_token_seconds = 0.0

    def routed(self, route: Route) -> None:
        super().routed(route)
        self.first_token_seconds = self.first_token_seconds or monotonic() - self._began
