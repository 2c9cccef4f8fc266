"""Runs each variant in turn, alone on the machine, under every load, and times it."""

import asyncio
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median
from time import monotonic
from typing import NamedTuple, TypeAlias

from engines.messages import Generation
from engines.progress import Progress
from engines.spec import Spec, Task
from gateway.bench.results import Measured, Point, Results, crossovers
from gateway.config.schema import Config, Replicas
from gateway.errors import Code, GatewayError
from gateway.runtime.events import Changed, Event
from gateway.runtime.request import Job, Model
from gateway.runtime.runtime import Runtime

MAX_WAIT_SECONDS = 24 * 3600.0  # a load above a variant's slots must queue, not time out
# Common enough to be one token each in any vocabulary.
_WORDS = "the of and to in is was for on with as by at from that it time year day way man".split()  # noqa: SIM905

Advance: TypeAlias = Callable[[str, int], None]
"""Takes what is under way, and how many loads have finished since the last call."""


@dataclass(frozen=True)
class Load:
    concurrency: int
    prompt_tokens: int
    output_tokens: int


WARM_UP = Load(concurrency=1, prompt_tokens=16, output_tokens=16)


class _Timing(NamedTuple):
    prompt_tokens: int
    tokens: int
    first_token_seconds: float


class LoadGenerator:
    """Sends ordinary requests, pinned to one variant, so the scheduler learns from each."""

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

    async def batch(self, load: Load) -> list[_Timing]:
        requests = [asyncio.create_task(self._request(load)) for _ in range(load.concurrency)]
        try:
            return await asyncio.gather(*requests)
        finally:
            for request in requests:
                request.cancel()

    async def _request(self, load: Load) -> _Timing:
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
        return _Timing(usage.prompt_tokens, usage.prompt_tokens, monotonic() - began)

    async def _generate(self, job: Job, text: str, output_tokens: int) -> _Timing:
        body = {
            "messages": [{"role": "user", "content": f"{text}\n\nNow write a very long story."}],
            "max_tokens": output_tokens,
            "temperature": 0.0,
            "ignore_eos": True,
        }
        began, first = monotonic(), 0.0

        async def time_first(_: object) -> None:
            nonlocal first
            first = first or monotonic()

        finish = await self._runtime.stream(job, Generation("chat", body), time_first)
        assert finish.usage
        usage = finish.usage
        return _Timing(usage.prompt_tokens, usage.completion_tokens, first - began)


async def measure(
    config: Config,
    specs: Sequence[Spec],
    loads: Sequence[Load],
    repeats: int,
    progress: Progress,
    advance: Advance,
) -> Results:
    runtime = Runtime(_on_demand(config), progress=progress)
    variants = [Measured(model=s.model, variant=s.variant, engine=s.engine) for s in specs]

    def note_start(event: Event) -> None:
        if isinstance(event, Changed) and event.what == "started":
            for each in variants:
                if (each.model, each.variant) == (event.model, event.variant):
                    each.start_seconds = event.seconds

    runtime.events.subscribe(note_start)
    async with runtime:
        for measured in variants:
            try:
                await _measure_variant(runtime, measured, loads, repeats, advance)
            except GatewayError as error:
                measured.notes.append(error.message)
            await runtime.unload(measured.model, measured.variant)
        status, stored = runtime.status(), await runtime.save_profiles()
    return Results(
        version=status.version,
        devices={device.name: device.label for device in status.devices},
        output_tokens=loads[0].output_tokens,
        repeats=repeats,
        profiles_stored=stored,
        variants=variants,
        crossovers=list(crossovers(variants)),
    )


async def _measure_variant(
    runtime: Runtime, measured: Measured, loads: Sequence[Load], repeats: int, advance: Advance
) -> None:
    name, remaining = measured.variant, len(loads)
    try:
        advance(f"{name}: starting", 0)
        await runtime.load(measured.model, name)
        generator = LoadGenerator(runtime, await runtime.model(measured.model), name)
        await generator.batch(WARM_UP)
        _describe(runtime, measured)
        for load in loads:
            advance(f"{name}: {load.concurrency} at once, {load.prompt_tokens:,} tokens in", 0)
            try:
                measured.points.append(await generator.point(load, repeats))
            except GatewayError as error:
                if error.code is not Code.CONTEXT_LENGTH_EXCEEDED:
                    raise
                note = f"Prompts of {load.prompt_tokens:,} tokens are too long for it."
                measured.notes += [] if note in measured.notes else [note]
            remaining -= 1
            advance(name, 1)
    finally:
        if remaining:
            advance(name, remaining)


def _describe(runtime: Runtime, measured: Measured) -> None:
    model = next(each for each in runtime.status().models if each.name == measured.model)
    status = next(each for each in model.variants if each.name == measured.variant)
    measured.memory_bytes = status.memory_bytes
    measured.context, measured.slots = status.context, status.slots
    measured.notes += status.compromises


def _on_demand(config: Config) -> Config:
    """Turn off preloads and extra replicas. Nothing in a profile's identity is changed."""
    alone = {"preload": False, "idle_timeout": "never", "replicas": Replicas()}
    limits = {"max_wait": MAX_WAIT_SECONDS, "max_queued": 2**20}
    config = config.with_variants(lambda variant: variant.model_copy(update=alone))
    return config.model_copy(update={"limits": config.limits.model_copy(update=limits)})
