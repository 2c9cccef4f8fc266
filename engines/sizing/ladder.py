"""The order in which settings give way when memory is short."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from engines.model_info import ModelInfo
from engines.sizing import counted
from engines.spec import Task

LONGEST_DEFAULT_CONTEXT = 32_768
SHORTEST_DEFAULT_CONTEXT = 8_192


class Rung(NamedTuple):
    context: int
    slots: int
    cache_type: str

    def given_up(self, wanted: "Rung") -> tuple[str, ...]:
        changes = [
            (self.cache_type != wanted.cache_type, f"cache quantised to {self.cache_type}"),
            (self.slots != wanted.slots, f"slots lowered to {self.slots}"),
            (self.context != wanted.context, f"context lowered to {self.context:,}"),
        ]
        return tuple(text for changed, text in changes if changed)

    def __str__(self) -> str:
        return f"{counted(self.slots, 'slot')} of {self.context:,} tokens"


def contexts(chosen: int | None, info: ModelInfo) -> list[int]:
    """The contexts to try, longest first. A chosen one is the only one."""
    if chosen:
        return [chosen]
    # Embedding and reranking read an input in one batch, whose buffers dwarf the weights.
    longest = LONGEST_DEFAULT_CONTEXT if info.task is Task.CHAT else SHORTEST_DEFAULT_CONTEXT
    first = min(info.trained_context, longest)
    steps = range(LONGEST_DEFAULT_CONTEXT, 0, -SHORTEST_DEFAULT_CONTEXT)
    return [first, *(context for context in steps if context < first)]


def ladder(
    contexts: Sequence[int], slots: Sequence[int], cache_types: Sequence[str]
) -> Iterator[Rung]:
    """From the most generous settings to the least. Each list is in order of preference.

    The context goes last: fewer slots only make a request wait, but a shorter context refuses it.
    """
    yield from (Rung(contexts[0], slots[0], cache_type) for cache_type in cache_types)
    yield from (Rung(contexts[0], count, cache_types[-1]) for count in slots[1:])
    yield from (Rung(context, slots[-1], cache_types[-1]) for context in contexts[1:])
