"""What the engines' memory estimates share. All of it is pure."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from engines.errors import BadSpec
from engines.fit import Budget, DeviceKind, Fit, NoFit, Room
from engines.model_info import ModelInfo
from engines.spec import Spec, Task

MIB = 2**20
GIB = 2**30

# What a process takes on a device before it allocates anything: the driver's context, kernels and
# BLAS workspace. No engine reports it, so this is a margin until a load has been measured.
DRIVER_BYTES: Mapping[DeviceKind, int] = {
    DeviceKind.CUDA: 512 * MIB,
    DeviceKind.ROCM: 512 * MIB,
    DeviceKind.METAL: 128 * MIB,
    DeviceKind.CPU: 0,
}

# Generating reads every active weight once a token, so speed follows memory bandwidth: about
# 1,000 GB/s on an RTX 4090, against 65 for two channels of DDR5.
_RAM_SLOWDOWN = 15

LONGEST_DEFAULT_CONTEXT = 32_768
SHORTEST_DEFAULT_CONTEXT = 8_192

_DECLARED_SLOTS = 16


def pace_with(from_ram_bytes: float, read_bytes: float) -> float:
    """The share of full speed, when so much of what a token reads is in RAM."""
    return 1 / (1 + (_RAM_SLOWDOWN - 1) * from_ram_bytes / max(1, read_bytes))


def format_bytes(size: float) -> str:
    return f"{size / GIB:.1f} GiB" if abs(size) >= 1000 * MIB else f"{size / MIB:.0f} MiB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def round_up(count: int, step: int) -> int:
    return -(-count // step) * step


def on_cpu(budget: Budget) -> bool:
    return budget.compute[0].device.kind is DeviceKind.CPU


def names(rooms: tuple[Room, ...]) -> str:
    return " + ".join(room.device.name for room in rooms)


def on_offer(*rooms: Room) -> str:
    """The second half of a refusal, such as "gpu0 has 23.5 GiB"."""
    return " and ".join(f"{r.device.name} has {format_bytes(r.free_bytes)}" for r in rooms)


def require_cache_type(spec: Spec, known: Collection[str]) -> None:
    if spec.kv_cache not in (None, *known):
        raise BadSpec(
            f"{spec.engine} has no `kv_cache` of {spec.kv_cache}. Use one of {', '.join(known)}."
        )


class Rung(NamedTuple):
    """One step of the ladder of settings that an engine descends when memory is short."""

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


def declared_fit(spec: Spec, budget: Budget) -> Fit | NoFit:
    """For `command` and `openai` servers, of which only the variant's settings are known."""
    need = spec.memory_bytes or 0
    if need and any(room.free_bytes < need for room in budget.compute):
        return NoFit(
            f"It needs {format_bytes(need)} by its `memory` setting, and "
            f"{on_offer(*budget.compute)}."
        )
    if not budget.compute:
        reason = "It runs elsewhere, and takes no memory here."
    elif spec.memory_bytes is None:
        reason = f"Runs on {names(budget.compute)}, sized by what it takes when it starts."
    else:
        reason = f"Fits on {names(budget.compute)}, by its `memory` setting."
    return Fit(
        devices=tuple(room.device for room in budget.compute),
        footprint={room.device.name: need for room in budget.compute},
        context=spec.context,
        slots=spec.slots or _DECLARED_SLOTS,
        reason=reason,
    )
