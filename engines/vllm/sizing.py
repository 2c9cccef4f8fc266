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

from dataclasses import dataclass

from engines.command_line import Flags
from engines.fit import Budget, DeviceKind, Fit, NoFit
from engines.model_info import ModelInfo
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
)
from engines.spec import Spec
from engines.vllm.needs import Needs, lacks_bfloat16, needs_of

CACHE_TYPES = {"auto": None, "fp8": 1, "fp8_e4m3": 1, "fp8_e5m2": 1}
"""Bytes per element. `None` follows the model's own precision."""

_DEFAULT_SLOTS = 64
_USEFUL_TOKENS_PER_SLOT = 512  # a short chat; with less, a full batch is forever being preempted
_SPARE_TOKENS = 256  # for attention back ends whose blocks are larger than the usual ones
_GRAPH_BYTES = 768 * MIB  # a margin, until a load has been measured
_CPU_CACHE_BYTES = 4 * GIB  # a CPU cannot serve enough requests at once to use more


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
    needs = needs_of(info, budget, flags, chosen.slots or _DEFAULT_SLOTS, element_bytes)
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
