"""Takes each variant in turn, alone on the machine, through every load."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from engines.progress import Progress
from engines.spec import Spec
from gateway.bench.results import Measured, Results, leads
from gateway.bench.trials import Load, Trials
from gateway.config.schema import Config, Replicas
from gateway.errors import Code, GatewayError
from gateway.runtime.events import Changed, Event
from gateway.runtime.runtime import Runtime

WARM_UP = Load(concurrency=1, prompt_tokens=16, output_tokens=16)
PATIENCE_SECONDS = 24 * 3600.0  # a load above a variant's slots queues, and that is the point


@dataclass(frozen=True)
class Course:
    loads: Sequence[Load]
    repeats: int


async def measure(
    config: Config,
    specs: Sequence[Spec],
    course: Course,
    progress: Progress,
    advance: Callable[[str, int], None],
) -> Results:
    """`advance` is told what is under way, and how many more loads are behind it."""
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
                await _take_through(runtime, measured, course, advance)
            except GatewayError as error:
                measured.notes.append(error.message)
            await runtime.unload(measured.model, measured.variant)
        status, stored = runtime.status(), await runtime.save_profiles()
    return Results(
        version=status.version,
        devices={device.name: device.label for device in status.devices},
        output_tokens=course.loads[0].output_tokens,
        repeats=course.repeats,
        profiles_stored=stored,
        variants=variants,
        crossovers=list(leads(variants)),
    )


async def _take_through(
    runtime: Runtime, measured: Measured, course: Course, advance: Callable[[str, int], None]
) -> None:
    name, remaining = measured.variant, len(course.loads)
    try:
        advance(f"{name}: starting", 0)
        await runtime.load(measured.model, name)
        trials = Trials(runtime, await runtime.model(measured.model), name)
        await trials.batch(WARM_UP)
        _describe(runtime, measured)
        for load in course.loads:
            advance(f"{name}: {load.concurrency} at once, {load.prompt_tokens:,} tokens in", 0)
            try:
                measured.points.append(await trials.point(load, course.repeats))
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
    """Nothing starts unasked. What a profile is keyed by stays as it is."""
    alone = {"preload": False, "idle_timeout": "never", "replicas": Replicas()}
    limits = {"max_wait": PATIENCE_SECONDS, "max_queued": 2**20}
    config = config.with_variants(lambda variant: variant.model_copy(update=alone))
    return config.model_copy(update={"limits": config.limits.model_copy(update=limits)})
