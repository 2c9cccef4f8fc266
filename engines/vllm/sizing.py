"""Sizing for vLLM, whose cache is one pool that can be any size.

The pool is as large as the budget allows, up to what `slots` requests of full length could use.
Until it falls below a useful size that is no compromise, so it can make room for a neighbour.

`Fit.options`:

- `memory_fraction`: for `--gpu-memory-utilization`, a share of the device's total.
- `kv_cache_bytes`: the pool on each device. Absent for a model that has no cache.
- `tensor_parallel`, `pipeline_parallel`: their product is the number of devices.
- `kv_cache`: one of `CACHE_TYPES`, if the user chose one.
- `dtype`: on a card that lacks bfloat16, what to compute in.
- `enforce_eager`: 1 if there is no room for CUDA graphs.
"""

import math
from dataclasses import dataclass

from engines import cards
from engines.command_line import Flags
from engines.fit import Budget, DeviceKind, Fit, NoFit
from engines.model_info import Format, ModelInfo
from engines.sizing import (
    DRIVER_BYTES,
    GIB,
    MIB,
    Layout,
    Rung,
    contexts,
    counted,
    format_bytes,
    names,
    on_cpu,
    on_offer,
    pace_with,
)
from engines.spec import Spec

_BLOCK_TOKENS = 16
# Margins, until a load has been measured. The log in vLLM's pull request 10511 has 1.8 GiB outside
# torch on one H100, graphs included, and 1.8 GiB more on each of two.
_LIBRARY_BYTES = 512 * MIB
_NCCL_BYTES = 1792 * MIB
_HOST_BYTES_PER_PROCESS = 1536 * MIB
_CPU_BUILD_BYTES = 1792 * MIB  # its processes, less weights and cache: 1.6 GiB with SmolLM2-135M
_OVERFLOW_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4")  # vLLM refuses it for these

CACHE_TYPES = {"auto": None, "fp8": 1, "fp8_e4m3": 1, "fp8_e5m2": 1}
"""Bytes per element. `None` follows the model's own precision."""

_DEFAULT_SLOTS = 64
_USEFUL_TOKENS_PER_SLOT = 512  # a short chat; with less, a full batch is forever being preempted
_SPARE_TOKENS = 256  # vLLM keeps one block back, and its CPU build's blocks hold 128 tokens
_GRAPH_BYTES = 768 * MIB  # a margin, until a load has been measured
_CPU_CACHE_BYTES = 4 * GIB  # a CPU cannot serve enough requests at once to use more


@dataclass(frozen=True, kw_only=True)
class Needs:
    info: ModelInfo
    layout: Layout
    stages: int
    """Of the pipeline. `layout.shards` devices share each."""
    dtype: str | None
    """What it must be told to compute in, on a card that lacks bfloat16."""
    weights_bytes: int
    offloaded_bytes: int
    """Further weights, which the user's `--cpu-offload-gb` keeps in RAM."""
    overhead_bytes: int
    host_bytes: int
    """RAM for all of its processes together, beside GPUs."""

    def cache_bytes(self, tokens: int) -> int:
        """For one request."""
        models = (self.info, self.info.draft)
        return -(-sum(self.layout.request_bytes(m, tokens) for m in models) // self.stages)


def needs_of(
    info: ModelInfo, budget: Budget, flags: Flags, slots: int, cache_element_bytes: int | None
) -> Needs:
    count, device, cpu = len(budget.compute), budget.compute[0].device, on_cpu(budget)
    shards = flags.count("--tensor-parallel-size", "-tp") or _tensor_parallel(info, budget, flags)
    dtype = None
    if not flags.has("--dtype") and lacks_bfloat16(budget):
        # Older releases do not fall back by themselves, and newer ones look only at the first card.
        dtype = "float32" if info.architecture in _OVERFLOW_FLOAT16 else "float16"
    float_bytes = 4 if (dtype or flags.text("--dtype")) in ("float32", "float") else 2
    weights_bytes = info.loaded_bytes // count
    if info.format is Format.SAFETENSORS and info.layer_bits == info.float_bits:
        weights_bytes = weights_bytes * float_bytes * 8 // info.float_bits
    offloaded = 0 if cpu else min(weights_bytes, int((flags.number("--cpu-offload-gb") or 0) * GIB))

    # vLLM's own default depends on the size of the card.
    batch = 8192 if device.total_bytes >= 70 * GIB and not cpu else 2048
    batch = flags.size("--max-num-batched-tokens") or batch
    activations = batch * (3 * info.feed_forward + 4 * info.width) * float_bytes
    sampling = slots * info.vocabulary * 4 * 3  # float32 logits, probabilities and their order
    runtime = DRIVER_BYTES[device.kind] + _LIBRARY_BYTES + _NCCL_BYTES * (shards > 1)
    element_bytes = cache_element_bytes or float_bytes
    return Needs(
        info=info,
        layout=Layout(element_bytes, element_bytes, _BLOCK_TOKENS, batch, shards),
        stages=flags.count("--pipeline-parallel-size", "-pp") or max(1, count // shards),
        dtype=dtype,
        weights_bytes=weights_bytes - offloaded,
        offloaded_bytes=offloaded,
        overhead_bytes=(_CPU_BUILD_BYTES if cpu else runtime) + activations + sampling,
        host_bytes=0 if cpu else _HOST_BYTES_PER_PROCESS * (count + 1) + offloaded * count,
    )


def lacks_bfloat16(budget: Budget) -> bool:
    return cards.any_before(cards.AMPERE, (room.device for room in budget.compute))


def _tensor_parallel(info: ModelInfo, budget: Budget, flags: Flags) -> int:
    """The most devices that can share a layer: they are on one node, and divide its heads."""
    nodes = [room.device.node for room in budget.compute]
    per_stage = max(1, len(nodes) // (flags.count("--pipeline-parallel-size", "-pp") or 1))
    return math.gcd(info.heads, per_stage, *(nodes.count(node) for node in nodes))


@dataclass(frozen=True, kw_only=True)
class _Chosen:
    """What the user settled, by a key, a flag or a variable. `None` is ours to choose."""

    context: int | None
    slots: int | None
    fraction: float | None
    pool_bytes: int | None
    eager: bool


@dataclass(frozen=True, kw_only=True)
class _Settings:
    context: int
    slots: int
    pool_bytes: int
    total_bytes: int
    """On each device."""
    graphs_dropped: bool
    compromises: tuple[str, ...]


def fit(spec: Spec, info: ModelInfo | None, budget: Budget) -> Fit | NoFit:
    assert info is not None
    rooms, flags = budget.compute, Flags(spec.args)
    chosen = _chosen(spec, flags, on_cpu(budget))
    element_bytes = CACHE_TYPES.get(flags.text("--kv-cache-dtype") or spec.kv_cache or "auto")
    needs = needs_of(info, budget, flags, chosen.slots or _DEFAULT_SLOTS, element_bytes)
    if rooms[0].device.kind is DeviceKind.METAL:
        reason = "vLLM cannot use an Apple GPU. Set `device: host` for its CPU build."
        return NoFit(reason, no_device=True)
    if flags.text("--dtype") == "bfloat16" and lacks_bfloat16(budget):
        reason = f"bfloat16 needs Ampere or newer, which {names(rooms)} is not. Remove `--dtype`."
        return NoFit(reason, no_device=True)
    if (count := needs.layout.shards * needs.stages) != len(rooms):
        return NoFit(f"`args` asks for {counted(count, 'device')}. List as many under `device`.")
    if needs.host_bytes > budget.host.free_bytes:
        return NoFit(
            f"It needs {format_bytes(needs.host_bytes)} of RAM, and {on_offer(budget.host)}."
        )

    room_bytes = min(room.free_bytes for room in rooms)
    card_bytes = min(room.device.total_bytes for room in rooms)
    # vLLM compares its share with what is free once the driver has taken its own.
    driver_bytes = DRIVER_BYTES[rooms[0].device.kind]
    claim = int(chosen.fraction * card_bytes) + driver_bytes if chosen.fraction else room_bytes
    if claim > room_bytes:
        return NoFit(
            f"`--gpu-memory-utilization {chosen.fraction}` needs {format_bytes(claim)}, and "
            f"{on_offer(*rooms)}. Remove the flag, and it is worked out from what is free."
        )
    settings = _settings(needs, chosen, budget, claim)
    if isinstance(settings, NoFit):
        return settings
    share = ((spec.memory_bytes or settings.total_bytes) - driver_bytes) / max(1, card_bytes)
    fraction = chosen.fraction or min(0.99, max(0.001, math.floor(share * 1000) / 1000))
    return _fit(spec, needs, settings, budget, fraction)


def _chosen(spec: Spec, flags: Flags, cpu: bool) -> _Chosen:
    space = spec.env.get("VLLM_CPU_KVCACHE_SPACE", "") if cpu else ""
    pool_bytes = int(space) * GIB if space.isdecimal() else None
    return _Chosen(
        context=flags.size("--max-model-len") or spec.context,
        slots=flags.count("--max-num-seqs") or spec.slots,
        fraction=None if cpu else flags.number("--gpu-memory-utilization"),
        pool_bytes=pool_bytes or flags.size("--kv-cache-memory-bytes"),
        eager=cpu or flags.has("--enforce-eager"),
    )


def _settings(needs: Needs, chosen: _Chosen, budget: Budget, room_bytes: int) -> _Settings | NoFit:
    lengths = contexts(chosen.context, needs.info)
    graph_bytes = 0 if chosen.eager else _GRAPH_BYTES
    for context, graphs in [*((length, graph_bytes) for length in lengths), (lengths[-1], 0)]:
        fixed = needs.weights_bytes + needs.overhead_bytes + graphs
        least = needs.cache_bytes(context + _SPARE_TOKENS)
        if least <= (chosen.pool_bytes or least) <= room_bytes - fixed:
            break
    else:
        return _refusal(needs, budget, context, least, chosen.pool_bytes or least)

    wanted = Rung(lengths[0], chosen.slots or _DEFAULT_SLOTS, "")
    per_slot = needs.cache_bytes(min(context, _USEFUL_TOKENS_PER_SLOT))
    useful = max(least, wanted.slots * per_slot)
    most = least + (wanted.slots - 1) * needs.cache_bytes(context)
    if on_cpu(budget):
        most = min(most, max(useful, _CPU_CACHE_BYTES))
    left = room_bytes - fixed
    pool = chosen.pool_bytes or (left if chosen.fraction else min(most, left))

    short = pool < useful and not chosen.pool_bytes
    slots = max(1, pool // per_slot) if short and not chosen.slots else wanted.slots
    compromises = Rung(context, slots, "").given_up(wanted)
    if short and chosen.slots:
        compromises += (f"cache too small to keep {counted(slots, 'slot')} busy",)
    if dropped := graphs < graph_bytes:
        compromises += ("CUDA graphs turned off",)
    return _Settings(
        context=context,
        slots=slots,
        pool_bytes=pool,
        total_bytes=fixed + pool,
        graphs_dropped=dropped,
        compromises=compromises,
    )


def _fit(spec: Spec, needs: Needs, settings: _Settings, budget: Budget, fraction: float) -> Fit:
    rooms = budget.compute
    options: dict[str, int | float | str] = {
        "memory_fraction": fraction,
        "tensor_parallel": needs.layout.shards,
        "pipeline_parallel": needs.stages,
    }
    if spec.kv_cache:
        options["kv_cache"] = spec.kv_cache
    if needs.dtype:
        options["dtype"] = needs.dtype
    if settings.graphs_dropped:
        options["enforce_eager"] = 1

    spilled_bytes = needs.offloaded_bytes * len(rooms)
    weights_bytes = needs.weights_bytes * len(rooms) + spilled_bytes
    spill = (f"{format_bytes(spilled_bytes)} of weights in RAM",) if spilled_bytes else ()
    reason = f"Runs on {names(rooms)}" if spill else f"Fits wholly on {names(rooms)}"
    if request_bytes := needs.cache_bytes(settings.context):
        options["kv_cache_bytes"] = settings.pool_bytes
        tokens = settings.pool_bytes * settings.context // request_bytes
        reason += f", with cache for {tokens:,} tokens"
    footprint = {room.device.name: settings.total_bytes for room in rooms}
    footprint.setdefault(budget.host.device.name, needs.host_bytes)
    return Fit(
        devices=tuple(room.device for room in rooms),
        footprint=footprint,
        context=settings.context,
        slots=settings.slots,
        weights_bytes=weights_bytes,
        kv_bytes=settings.pool_bytes * len(rooms) if request_bytes else 0,
        spilled_bytes=spilled_bytes,
        pace=pace_with(spilled_bytes, weights_bytes),
        compromises=settings.compromises + spill,
        reason=f"{reason}.",
        options=options,
    )


def _refusal(needs: Needs, budget: Budget, context: int, least: int, pool: int) -> NoFit:
    if pool < least:
        return NoFit(
            f"One request of {context:,} tokens needs {format_bytes(least)} of cache, and it is "
            f"set to {format_bytes(pool)}. Raise that, or lower `context`."
        )
    fixed = needs.weights_bytes + needs.overhead_bytes
    each = " on each device" if len(budget.compute) > 1 else ""
    hopeless = any(room.free_bytes < fixed for room in budget.compute)
    step = "smaller weights or more memory" if hopeless else "a shorter `context`"
    return NoFit(
        f"vLLM cannot load it: it needs {format_bytes(fixed + pool)}{each} for one request of "
        f"{context:,} tokens ({format_bytes(needs.weights_bytes)} is weights), and "
        f"{on_offer(*budget.compute)}. It would take {step}."
    )
