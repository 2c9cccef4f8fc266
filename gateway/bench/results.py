"""What a bench run found. As JSON, this is a stored format."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from msgspec import Struct


class Point(Struct, frozen=True, kw_only=True):
    """The median over the repeats, at one load."""

    concurrency: int
    prompt_tokens: int
    """As asked for. The engine's own count, template included, is `counted_prompt_tokens`."""
    counted_prompt_tokens: int
    tokens_per_second: float
    """All requests' output over the time until the last one ended, prompts and waiting included."""
    spread: float
    """The range of `tokens_per_second` over the repeats, as a share of it."""
    first_token_seconds: float


class Measured(Struct, kw_only=True):
    model: str
    variant: str
    engine: str
    start_seconds: float | None = None
    memory_bytes: dict[str, int] = {}
    context: int | None = None
    slots: int | None = None
    points: list[Point] = []
    notes: list[str] = []
    """What was given up to fit, and what could not be measured."""


class Crossover(Struct, frozen=True, kw_only=True):
    """A variant is the fastest from this concurrency until the next crossover."""

    model: str
    prompt_tokens: int
    concurrency: int
    variant: str


class Results(Struct, frozen=True, kw_only=True):
    format: int = 1
    version: str
    devices: dict[str, str]
    output_tokens: int
    repeats: int
    profiles_stored: bool
    variants: list[Measured]
    crossovers: list[Crossover]


def crossovers(variants: Sequence[Measured]) -> Iterator[Crossover]:
    """Where the fastest variant changes, among loads at which at least two were measured."""
    rivals: dict[tuple[str, int, int], list[tuple[float, str]]] = {}
    for each in variants:
        for point in each.points:
            load = (each.model, point.prompt_tokens, point.concurrency)
            rivals.setdefault(load, []).append((point.tokens_per_second, each.variant))
    winners = sorted((*load, max(found)[1]) for load, found in rivals.items() if len(found) > 1)
    for _, run in groupby(winners, key=lambda row: (row[0], row[1], row[3])):
        model, prompt_tokens, concurrency, variant = next(run)
        yield Crossover(
            model=model, prompt_tokens=prompt_tokens, concurrency=concurrency, variant=variant
        )


def verdicts(results: Results) -> Iterator[str]:
    """The crossovers, as one sentence for each model and prompt length."""
    for (model, tokens), group in groupby(results.crossovers, lambda c: (c.model, c.prompt_tokens)):
        first, *later = group
        changes = "".join(f", then {c.variant} from {c.concurrency} at once" for c in later)
        ending = f" at {first.concurrency} at once{changes}" if later else " at every load"
        yield f"{model}, prompts of {tokens:,} tokens: {first.variant} is fastest{ending}."
