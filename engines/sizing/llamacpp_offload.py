"""Which of a model's layers llama.cpp puts on which GPU, and what is left in RAM."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from engines.fit import Room
from engines.sizing import DRIVER_BYTES, pace_with
from engines.sizing.llamacpp_buffers import Buffers


@dataclass(frozen=True, kw_only=True)
class Offload:
    """llama.cpp counts the output head as one more layer, and fills the GPUs from that end."""

    counts: tuple[int, ...]
    """Layers on each GPU."""
    gpu_bytes: tuple[int, ...]
    cpu_moe_layers: int
    """The first so many layers leave their experts in RAM."""
    spilled_bytes: int
    spilled_kv_bytes: int
    pace: float


def overheads(buffers: Buffers, gpus: Sequence[Room]) -> list[int]:
    """What each GPU needs before it holds any layer."""
    sizes = [DRIVER_BYTES[room.device.kind] + buffers.compute_bytes for room in gpus]
    sizes[0] += buffers.companion_bytes
    return sizes


def offload(
    buffers: Buffers, gpus: Sequence[Room], most_layers: int, cpu_moe_layers: int | None
) -> Offload | None:
    """As many layers as fit, up to `most_layers`. `None` if a GPU lacks room for its overhead.

    With `cpu_moe_layers` unset, experts go to RAM before any whole layer does.
    """
    info, fixed = buffers.info, overheads(buffers, gpus)
    spare = [room.free_bytes - size for room, size in zip(gpus, fixed, strict=True)]
    if min(spare) < 0:
        return None
    weights = [*(layer.weights_bytes for layer in info.layers), info.output_bytes]
    experts = [*(layer.expert_bytes for layer in info.layers), 0]
    caches = [*buffers.layer_kv_bytes(), 0]
    whole = [size + cache for size, cache in zip(weights, caches, strict=True)]

    def dealt(moe_layers: int) -> list[list[int]]:
        lean = [size - part for size, part in zip(whole, experts[:moe_layers], strict=False)]
        return _deal([*lean, *whole[moe_layers:]][len(whole) - most_layers :], spare)

    if cpu_moe_layers is None:
        cpu_moe_layers = bisect_left(
            range(len(info.layers) if any(experts) else 0),
            True,
            key=lambda count: sum(map(len, dealt(count))) == most_layers,
        )
    hands = dealt(cpu_moe_layers)
    first = len(whole) - sum(map(len, hands))
    spilled = sum(weights[:first]) + sum(experts[first:cpu_moe_layers])
    idle = 1 - info.active_experts
    read = sum(weights) - idle * sum(experts)
    read_from_ram = spilled - idle * sum(experts[: max(first, cpu_moe_layers)])
    return Offload(
        counts=tuple(map(len, hands)),
        gpu_bytes=tuple(size + sum(hand) for size, hand in zip(fixed, hands, strict=True)),
        cpu_moe_layers=cpu_moe_layers,
        spilled_bytes=spilled,
        spilled_kv_bytes=sum(caches[:first]),
        pace=pace_with(read_from_ram, read),
    )


def _deal(layers: list[int], spare: Sequence[int]) -> list[list[int]]:
    """Give each GPU a run of layers, last to last, in proportion to its room if there is plenty."""
    # A GPU wastes less than one layer of its share, so with this much all layers find a place.
    enough = sum(layers) + len(spare) * max(layers, default=0)
    hands: list[list[int]] = [[] for _ in spare]
    for hand, room in zip(reversed(hands), reversed(spare), strict=True):
        room = min(room, -(-room * enough // max(1, sum(spare))))
        while layers and layers[-1] <= room:
            room -= layers[-1]
            hand.append(layers.pop())
    return hands
