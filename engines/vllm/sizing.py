"""Sizing for vLLM, whose cache is one pool that can be any size.

The pool is as large as the budget allows, up to what `slots` requests of full length could use.
Until it falls below a useful size that is no compromise, so it can make room for a neighbour.

`Fit.options`:

- `memory_fraction`: for `--gpu-memory-utilization`, a share of the device's total. Beside an
  explicit cache it is only checked against what is free, so it is just the weights' share.
- `whole_fraction`: in its place, for a release that sizes the cache from it.
- `kv_cache_bytes`: the pool on each device. Absent for a model that has no cache.
- `tensor_parallel`, `pipeline_parallel`: their product is the number of devices.
- `kv_cache`: one of `CACHE_TYPES`, if the user or the weights chose one.
- `dtype`: on a card that lacks bfloat16, what to compute in.
- `enforce_eager`: 1 if there is no room for CUDA graphs.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

from engines import cards
from engines.command_line import Flags
from engines.fit import Budget, Device, DeviceKind, Fit, NoFit
from engines.model_info import Format, ModelInfo
from engines.sizing import (
    DRIVER_BYTES,
    GIB,
    MIB,
    Rung,
    contexts,
    counted,
    format_bytes,
    names,
    on_cpu,
    on_offer,
    pace_with,
    round_up,
)
from engines.spec import Spec
from engines.vllm.pool import Pool

# Margins, until a load has been measured. The log in vLLM's pull request 10511 has 1.8 GiB outside
# torch on one H100, graphs included, and 1.8 GiB more on each of two.
_LIBRARY_BYTES = 512 * MIB
_NCCL_BYTES = 1792 * MIB
_PCIE_NCCL_BYTES = 512 * MIB  # without NVLink's switches it opens a few channels, not dozens
_VISION_BYTES = GIB  # an encoder's activations for the largest image, and its cache of results
_DATA_CENTRE_BYTES = 70 * GIB
_HOST_BYTES_PER_PROCESS = 1536 * MIB
_CPU_BUILD_BYTES = 1792 * MIB  # its processes, less weights and cache: 1.6 GiB with SmolLM2-135M
_OVERFLOW_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4")  # vLLM refuses it for these

CACHE_TYPES = {"auto": None, "fp8": 1, "fp8_e4m3": 1, "fp8_e5m2": 1}
"""Bytes per element. `None` follows the model's own precision."""

_DEFAULT_SLOTS = 64
_USEFUL_TOKENS_PER_SLOT = 512  # a short chat; with less, a full batch is forever being preempted
_SPARE_TOKENS = 256  # for attention back ends whose blocks are larger than the usual ones
DRAFT_TOKENS = 4  # vLLM has no default; its examples use 3 to 5
_GEMMA_4_VIDEO_TOKENS = 2496  # vLLM widens its batch to hold a video whole
_GRAPH_BYTES = 768 * MIB  # a margin, until a load has been measured
_CPU_CACHE_BYTES = 4 * GIB  # a CPU cannot serve enough requests at once to use more

_pool = lru_cache(64)(Pool)  # The scheduler asks often, and a pool works out its layout once.


@dataclass(frozen=True, kw_only=True)
class Needs:
    info: ModelInfo
    pool: Pool
    dtype: str | None
    """What it must be told to compute in, on a card that lacks bfloat16."""
    weights_bytes: int
    offloaded_bytes: int
    """Further weights, which the user's `--cpu-offload-gb` keeps in RAM."""
    overhead_bytes: int
    nccl_bytes: int
    """The part of `overhead_bytes` that is taken before vLLM looks at what is free."""
    host_bytes: int
    """RAM for all of its processes together, beside GPUs."""


def _needs(
    info: ModelInfo, budget: Budget, flags: Flags, slots: int, cache_element_bytes: int | None
) -> Needs:
    count, device, cpu = len(budget.compute), budget.compute[0].device, on_cpu(budget)
    shards = flags.count("--tensor-parallel-size", "-tp") or _tensor_parallel(info, budget, flags)
    stages = flags.count("--pipeline-parallel-size", "-pp") or max(1, count // shards)
    dtype = None
    if not flags.has("--dtype") and lacks_bfloat16(budget):
        # Older releases do not fall back by themselves, and newer ones look only at the first card.
        dtype = "float32" if info.architecture in _OVERFLOW_FLOAT16 else "float16"
    float_bytes = 4 if (dtype or flags.text("--dtype")) in ("float32", "float") else 2
    weights_bytes = _weights_bytes(info, device, shards, stages)
    if info.format is Format.SAFETENSORS and info.layer_bits == info.float_bits:
        weights_bytes = weights_bytes * float_bytes * 8 // info.float_bits
    offloaded = 0 if cpu else min(weights_bytes, int((flags.number("--cpu-offload-gb") or 0) * GIB))

    batch = flags.size("--max-num-batched-tokens") or _default_batch(info, device)
    activations = batch * (3 * info.feed_forward + 4 * info.width) * float_bytes
    activations += _VISION_BYTES if info.vision else 0
    sampling = slots * info.vocabulary * 4 * 3  # float32 logits, probabilities and their order
    nccl = _NCCL_BYTES if device.total_bytes >= _DATA_CENTRE_BYTES else _PCIE_NCCL_BYTES
    nccl = nccl if count > 1 and not cpu else 0
    float32_state = info.float32_state or flags.has(
        "--mamba-ssm-cache-dtype", "--mamba-cache-dtype"
    )
    runtime = _CPU_BUILD_BYTES if cpu else DRIVER_BYTES[device.kind] + _LIBRARY_BYTES + nccl
    return Needs(
        info=info,
        pool=_pool(
            caches=tuple(layer.cache for m in (info, info.draft) if m for layer in m.layers),
            element_bytes=cache_element_bytes or float_bytes,
            float_bytes=float_bytes,
            state_bytes=4 if float32_state else float_bytes,
            block_tokens=flags.count("--block-size") or (128 if cpu else None),
            # While one batch runs in each stage, the scheduler prepares another.
            in_flight_tokens=(stages + 1) * batch,
            full_windows=flags.has("--disable-hybrid-kv-cache-manager"),
            draft_tokens=DRAFT_TOKENS if info.draft else 0,
            shards=shards,
            stages=stages,
        ),
        dtype=dtype,
        weights_bytes=weights_bytes - offloaded,
        offloaded_bytes=offloaded,
        overhead_bytes=runtime + activations + sampling,
        nccl_bytes=nccl,
        host_bytes=0 if cpu else _HOST_BYTES_PER_PROCESS * (count + 1) + offloaded * count,
    )


def _weights_bytes(info: ModelInfo, device: Device, shards: int, stages: int) -> int:
    """On the fullest device. Many models keep all that is not a layer on every stage."""
    layer_bytes = info.layer_bytes
    if info.precision.startswith("mxfp4") and info.expert_width:
        # Its kernels pad both sides of every expert's matrices.
        step = 256 if (device.capability or (0, 0)) >= (10, 0) else 128
        padded = round_up(info.width, 256) * round_up(info.expert_width // shards, step) * shards
        growth = padded / max(1, info.width * info.expert_width) - 1
        layer_bytes += int(growth * sum(layer.expert_bytes for layer in info.layers))
    layers = len(info.layers)
    stage_bytes = layer_bytes * -(-layers // stages) // layers
    return (stage_bytes + info.loaded_bytes - info.layer_bytes) // shards


def _default_batch(info: ModelInfo, device: Device) -> int:
    """vLLM's, which depends on the card."""
    size = (
        0 if device.kind is DeviceKind.CPU or "a100" in device.label.lower() else device.total_bytes
    )
    batch = 16_384 if size >= 160 * GIB else 8192 if size >= _DATA_CENTRE_BYTES else 2048
    sees_video = info.vision and info.architecture.startswith("gemma4")
    return max(batch, _GEMMA_4_VIDEO_TOKENS) if sees_video else batch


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
    element_bytes = CACHE_TYPES.get(cache_type(spec, info))
    needs = _needs(info, budget, flags, chosen.slots or _DEFAULT_SLOTS, element_bytes)
    if rooms[0].device.kind is DeviceKind.METAL:
        reason = "vLLM cannot use an Apple GPU. Set `device: host` for its CPU build."
        return NoFit(reason, no_device=True)
    if flags.text("--dtype") == "bfloat16" and lacks_bfloat16(budget):
        reason = f"bfloat16 needs Ampere or newer, which {names(rooms)} is not. Remove `--dtype`."
        return NoFit(reason, no_device=True)
    if (count := needs.pool.shards * needs.pool.stages) != len(rooms):
        return NoFit(f"`args` asks for {counted(count, 'device')}. List as many under `device`.")
    if needs.host_bytes > budget.host.free_bytes:
        return NoFit(
            f"It needs {format_bytes(needs.host_bytes)} of RAM, and {on_offer(budget.host)}."
        )

    room_bytes = min(room.free_bytes for room in rooms)
    card_bytes = min(room.device.total_bytes for room in rooms)
    # vLLM compares its share with what is free once the driver and NCCL have taken their own.
    driver_bytes = DRIVER_BYTES[rooms[0].device.kind]
    claim = int(chosen.fraction * card_bytes) + driver_bytes if chosen.fraction else room_bytes
    if chosen.fraction and claim + needs.nccl_bytes > room_bytes:
        return NoFit(
            f"`--gpu-memory-utilization {chosen.fraction}` needs "
            f"{format_bytes(claim + needs.nccl_bytes)}, and {on_offer(*rooms)}. "
            "Remove the flag, and it is worked out from what is free."
        )
    settings = _settings(needs, chosen, budget, claim)
    if isinstance(settings, NoFit):
        return settings
    whole_bytes = (spec.memory_bytes or settings.total_bytes) - driver_bytes - needs.nccl_bytes
    sizes = {
        "memory_fraction": min(needs.weights_bytes, whole_bytes),
        "whole_fraction": whole_bytes,
    }
    fractions = {
        name: chosen.fraction or min(0.99, max(0.001, size * 1000 // max(1, card_bytes) / 1000))
        for name, size in sizes.items()
    }
    return _fit(spec, needs, settings, budget, fractions)


def cache_type(spec: Spec, info: ModelInfo) -> str:
    """Recent releases take "auto" to mean what the weights ask for."""
    chosen = Flags(spec.args).text("--kv-cache-dtype") or spec.kv_cache or "auto"
    return "fp8" if chosen == "auto" and info.fp8_cache else chosen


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
        least = needs.pool.least_bytes(context + _SPARE_TOKENS, chosen.slots or 1)
        if least <= (chosen.pool_bytes or least) <= room_bytes - fixed:
            break
    else:
        return _refusal(needs, budget, context, least, chosen.pool_bytes or least)

    wanted = Rung(lengths[0], chosen.slots or _DEFAULT_SLOTS, "")
    per_slot = needs.pool.held_bytes(min(context, _USEFUL_TOKENS_PER_SLOT))
    useful = max(least, wanted.slots * per_slot)
    most = least + (wanted.slots - 1) * needs.pool.request_bytes(context)
    if on_cpu(budget):
        most = min(most, max(useful, _CPU_CACHE_BYTES))
    left = room_bytes - fixed
    pool = chosen.pool_bytes or (left if chosen.fraction else min(most, left))

    short = pool < useful and not chosen.pool_bytes
    slots = wanted.slots
    if short and not chosen.slots:
        # A power of two, since vLLM compiles the model again whenever this number changes.
        slots = 1 << (max(1, pool // per_slot).bit_length() - 1)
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


def _fit(
    spec: Spec, needs: Needs, settings: _Settings, budget: Budget, fractions: dict[str, float]
) -> Fit:
    rooms = budget.compute
    options: dict[str, int | float | str] = {
        **fractions,
        "tensor_parallel": needs.pool.shards,
        "pipeline_parallel": needs.pool.stages,
    }
    if spec.kv_cache or needs.info.fp8_cache:
        options["kv_cache"] = cache_type(spec, needs.info)
    if needs.dtype:
        options["dtype"] = needs.dtype
    if settings.graphs_dropped:
        options["enforce_eager"] = 1

    spilled_bytes = needs.offloaded_bytes * len(rooms)
    weights_bytes = needs.weights_bytes * len(rooms) + spilled_bytes
    spill = (f"{format_bytes(spilled_bytes)} of weights in RAM",) if spilled_bytes else ()
    reason = f"Runs on {names(rooms)}" if spill else f"Fits wholly on {names(rooms)}"
    if request_bytes := needs.pool.request_bytes(settings.context):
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
        request_kv_bytes=needs.pool.least_bytes(settings.context) * len(rooms),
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
    hopeless = any(
        room.free_bytes < fixed + needs.pool.least_bytes(_SPARE_TOKENS) for room in budget.compute
    )
    step = "smaller weights or more memory" if hopeless else "a shorter `context`"
    return NoFit(
        f"vLLM cannot load it: it needs {format_bytes(fixed + pool)}{each} for one request of "
        f"{context:,} tokens ({format_bytes(needs.weights_bytes)} is weights), and "
        f"{on_offer(*budget.compute)}. It would take {step}."
    )
