"""Sizing for vLLM, whose cache is one pool that can be any size.

The pool is as large as the budget allows, up to what `slots` requests of full length could use.
Until it falls below a useful size that is no compromise, so it can make room for a neighbour.

`Fit.options`:

- `memory_fraction`: for `--gpu-memory-utilization`, a share of the device's total.
- `kv_cache_bytes`: the pool on each device. Absent for a model that has no cache.
- `tensor_parallel`, `pipeline_parallel`: their product is the number of devices.
- `kv_cache`: one of `CACHE_TYPES`, if the user chose one.
- `enforce_eager`: 1 if there is no room for CUDA graphs.
"""

import math
from dataclasses import dataclass

from engines.fit import Budget, DeviceKind, Fit, NoFit
from engines.shape import Format, Shape
from engines.sizing import DRIVER_BYTES, GIB, MIB, counted, format_bytes, names, on_cpu, on_offer
from engines.sizing.cache import Layout
from engines.sizing.flags import Flags
from engines.sizing.ladder import Rung, contexts
from engines.spec import Spec

CACHE_TYPES = {"auto": None, "fp8": 1, "fp8_e4m3": 1, "fp8_e5m2": 1}
"""Bytes per element. `None` follows the model's own precision."""

_DEFAULT_SLOTS = 64
_USEFUL_TOKENS_PER_SLOT = 512  # a short chat; with less, a full batch is forever being preempted
_BLOCK_TOKENS = 16
_SPARE_TOKENS = 256  # vLLM keeps one block back, and its CPU build's blocks hold 128 tokens
# Margins, until a load has been measured. The log in vLLM's pull request 10511 has 1.8 GiB outside
# torch on one H100, and 1.8 GiB more on each of two.
_LIBRARY_BYTES = 512 * MIB
_GRAPH_BYTES = 768 * MIB
_NCCL_BYTES = 1792 * MIB
_HOST_BYTES_PER_PROCESS = 1536 * MIB
_CPU_BUILD_BYTES = 2 * GIB  # its processes, less weights and cache; measured with SmolLM2-135M
_CPU_CACHE_BYTES = 4 * GIB  # a CPU cannot serve enough requests at once to use more


@dataclass(frozen=True)
class _Needs:
    """What each device must hold."""

    shape: Shape
    layout: Layout
    stages: int
    weights_bytes: int
    overhead_bytes: int

    def cache_bytes(self, tokens: int) -> int:
        models = (self.shape, self.shape.draft)
        return -(-sum(self.layout.request_bytes(m, tokens) for m in models) // self.stages)


def fit(spec: Spec, shape: Shape | None, budget: Budget) -> Fit | NoFit:
    assert shape is not None
    rooms, cpu, flags = budget.compute, on_cpu(budget), Flags(spec.args)
    if rooms[0].device.kind is DeviceKind.METAL:
        return NoFit("vLLM cannot use an Apple GPU. Set `device: host` for its CPU build.")
    host_bytes = 0 if cpu else _HOST_BYTES_PER_PROCESS * (len(rooms) + 1)
    if host_bytes > budget.host.free_bytes:
        return NoFit(f"It needs {format_bytes(host_bytes)} of RAM, and {on_offer(budget.host)}.")

    chosen_slots = flags.count("--max-num-seqs") or spec.slots
    lengths = contexts(flags.count("--max-model-len") or spec.context, shape)
    wanted = Rung(lengths[0], chosen_slots or _DEFAULT_SLOTS, "")
    needs = _needs(spec, shape, budget, flags, wanted.slots)
    room_bytes = min(room.free_bytes for room in rooms)
    total_bytes = min(room.device.total_bytes for room in rooms)
    driver_bytes = DRIVER_BYTES[rooms[0].device.kind]

    claim = None if cpu else flags.fraction("--gpu-memory-utilization")
    if claim:
        claimed_bytes = int(claim * total_bytes) + driver_bytes
        if claimed_bytes > room_bytes:
            return NoFit(
                f"`--gpu-memory-utilization {claim}` needs {format_bytes(claimed_bytes)}, and "
                f"{on_offer(*rooms)}. Remove the flag, and it is worked out from what is free."
            )
        room_bytes = claimed_bytes

    chosen_pool = _chosen_pool_bytes(spec, flags, cpu)
    graph_bytes = 0 if cpu or flags.has("--enforce-eager") else _GRAPH_BYTES
    for context, graphs in [*((length, graph_bytes) for length in lengths), (lengths[-1], 0)]:
        fixed = needs.weights_bytes + needs.overhead_bytes + graphs
        least = needs.cache_bytes(context + _SPARE_TOKENS)
        if least <= (chosen_pool or least) <= room_bytes - fixed:
            break
    else:
        if chosen_pool and chosen_pool < least:
            return NoFit(
                f"One request of {context:,} tokens needs {format_bytes(least)} of cache, and it "
                f"is set to {format_bytes(chosen_pool)}. Raise that, or lower `context`."
            )
        return _refusal(needs, budget, context, fixed + (chosen_pool or least))

    per_slot = needs.cache_bytes(min(context, _USEFUL_TOKENS_PER_SLOT))
    useful = max(least, wanted.slots * per_slot)
    most = least + (wanted.slots - 1) * needs.cache_bytes(context)
    if cpu:
        most = min(most, max(useful, _CPU_CACHE_BYTES))
    pool = chosen_pool or (room_bytes - fixed if claim else min(most, room_bytes - fixed))
    short = pool < useful and not chosen_pool
    slots = max(1, pool // per_slot) if short and not chosen_slots else wanted.slots
    compromises = Rung(context, slots, "").given_up(wanted)
    if short and chosen_slots:
        compromises += (f"cache too small to keep {counted(slots, 'slot')} busy",)

    shards = needs.layout.shards
    # vLLM compares this share with what is free once the driver has taken its own.
    fraction = ((spec.memory_bytes or fixed + pool) - driver_bytes) / total_bytes
    options: dict[str, int | float | str] = {
        "memory_fraction": claim or min(0.99, max(0.001, math.floor(fraction * 1000) / 1000)),
        "tensor_parallel": shards,
        "pipeline_parallel": needs.stages,
    }
    reason = f"Fits wholly on {names(rooms)}"
    if least:
        options["kv_cache_bytes"] = pool
        reason += f", with cache for {pool * context // needs.cache_bytes(context):,} tokens"
    if spec.kv_cache:
        options["kv_cache"] = spec.kv_cache
    if graphs < graph_bytes:
        options["enforce_eager"] = 1
        compromises += ("CUDA graphs turned off",)
    footprint = {room.device.name: fixed + pool for room in rooms}
    return Fit(
        devices=tuple(room.device for room in rooms),
        footprint=footprint if cpu else footprint | {budget.host.device.name: host_bytes},
        context=context,
        slots=slots,
        weights_bytes=needs.weights_bytes * len(rooms),
        kv_bytes=pool * len(rooms) if least else 0,
        compromises=compromises,
        reason=f"{reason}.",
        options=options,
    )


def _needs(spec: Spec, shape: Shape, budget: Budget, flags: Flags, slots: int) -> _Needs:
    devices = [room.device for room in budget.compute]
    shards = _tensor_parallel(shape, budget)
    float_bytes = 4 if flags.text("--dtype") in ("float32", "float") else 2
    weights_bytes = shape.loaded_bytes
    if shape.format is Format.SAFETENSORS and shape.layer_bits == shape.float_bits:
        weights_bytes = weights_bytes * float_bytes * 8 // shape.float_bits
    cache_type = flags.text("--kv-cache-dtype") or spec.kv_cache or "auto"
    element_bytes = CACHE_TYPES.get(cache_type) or float_bytes

    # vLLM's own default depends on the size of the card.
    batch = 8192 if devices[0].total_bytes >= 70 * GIB and not on_cpu(budget) else 2048
    batch = flags.count("--max-num-batched-tokens") or batch
    activations = batch * (3 * shape.feed_forward + 4 * shape.width) * float_bytes
    sampling = slots * shape.vocabulary * 4 * 3  # float32 logits, probabilities and their order
    if on_cpu(budget):
        runtime = _CPU_BUILD_BYTES
    else:
        runtime = DRIVER_BYTES[devices[0].kind] + _LIBRARY_BYTES + _NCCL_BYTES * (shards > 1)
    return _Needs(
        shape,
        Layout(element_bytes, element_bytes, _BLOCK_TOKENS, window_slack=batch, shards=shards),
        stages=len(devices) // shards,
        weights_bytes=weights_bytes // len(devices),
        overhead_bytes=runtime + activations + sampling,
    )


def _tensor_parallel(shape: Shape, budget: Budget) -> int:
    """The most devices that can share a layer: they are on one node, and divide its heads."""
    nodes = [room.device.node for room in budget.compute]
    return math.gcd(shape.heads, *(nodes.count(node) for node in nodes))


def _chosen_pool_bytes(spec: Spec, flags: Flags, cpu: bool) -> int | None:
    space = spec.env.get("VLLM_CPU_KVCACHE_SPACE", "") if cpu else ""
    return int(space) * GIB if space.isdecimal() else flags.count("--kv-cache-memory-bytes")


def _refusal(needs: _Needs, budget: Budget, context: int, need: int) -> NoFit:
    each = " on each device" if len(budget.compute) > 1 else ""
    hopeless = needs.weights_bytes + needs.overhead_bytes > budget.compute[0].free_bytes
    step = "smaller weights or more memory" if hopeless else "a shorter `context`"
    return NoFit(
        f"vLLM cannot load it: it needs {format_bytes(need)}{each} for one request of "
        f"{context:,} tokens ({format_bytes(needs.weights_bytes)} is weights), and "
        f"{on_offer(*budget.compute)}. It would take {step}."
    )
