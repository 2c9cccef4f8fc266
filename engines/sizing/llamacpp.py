"""Sizing for llama.cpp, the one engine that can leave weights in RAM.

`Fit.options`:

- `total_context`: for `-c`, which is shared out among an explicit `-np` of `Fit.slots`.
- `kv_cache`: one of `CACHE_TYPES`, for `-ctk` and `-ctv`.
- `flash_attention`: "on" or "off".
- `batch`: for `-ub`.
- `gpu_layers`: for `-ngl`; 0 on the CPU.
- `prompt_cache_mib`: for `--cache-ram`.
- `cpu_moe_layers`: for `--n-cpu-moe`, if experts stay in RAM.
- `tensor_split`: with several GPUs, the layers on each, such as "41,40".
"""

from dataclasses import replace

from engines.fit import Budget, Fit, NoFit
from engines.shape import Shape
from engines.sizing import MIB, format_bytes, names, on_cpu, on_offer
from engines.sizing.flags import Flags
from engines.sizing.ladder import Rung, contexts, ladder
from engines.sizing.llamacpp_buffers import Buffers
from engines.sizing.llamacpp_offload import Offload, offload, overheads
from engines.spec import Spec, Task

CACHE_TYPES = {"f32": 4, "f16": 2, "bf16": 2} | {
    name: block_bytes / 32
    for name, block_bytes in {
        "q8_0": 34,
        "q5_1": 24,
        "q5_0": 22,
        "q4_1": 20,
        "q4_0": 18,
        "iq4_nl": 18,
    }.items()
}
"""Bytes per element."""

_DEFAULT_SLOTS = 4
_DEFAULT_BATCH = 512
_DEFAULT_PROMPT_CACHE_MIB = 8192
_GPU_BUILD_HOST_BYTES = 512 * MIB  # a margin for the driver's libraries in RAM
_LAYER_FLAGS = ("-ngl", "--gpu-layers", "--n-gpu-layers")


def fit(spec: Spec, shape: Shape | None, budget: Budget) -> Fit | NoFit:
    assert shape is not None
    flags = Flags(spec.args)
    rungs = _rungs(spec, shape, flags)
    for rung in rungs:
        buffers = _buffers(shape, rung, flags)
        if on_cpu(budget):
            result = _on_cpu(buffers, rung, budget)
        else:
            result = _on_gpus(buffers, rung, budget, flags, may_spill=rung is rungs[-1])
        if isinstance(result, Fit):
            return replace(result, compromises=rung.given_up(rungs[0]) + result.compromises)
    return result


def _rungs(spec: Spec, shape: Shape, flags: Flags) -> list[Rung]:
    slots = flags.count("-np", "--parallel") or spec.slots
    context = spec.context
    if total := flags.count("-c", "--ctx-size"):
        slots = slots or 1
        context = max(1, total // slots)
    # A quantised cache needs flash attention, and heads that are whole blocks of 32.
    quantisable = (
        _flash_attention(flags)
        and not flags.has("-ctk", "--cache-type-k", "-ctv", "--cache-type-v")
        and any(cache.heads for cache in shape.caches)
        and all(cache.key_size % 32 == cache.value_size % 32 == 0 for cache in shape.caches)
    )
    cache_types = [spec.kv_cache] if spec.kv_cache else ["f16", "q8_0"] if quantisable else ["f16"]
    slot_counts = [slots] if slots else range(_DEFAULT_SLOTS, 0, -1)
    return list(ladder(contexts(context, shape), slot_counts, cache_types))


def _flash_attention(flags: Flags) -> bool:
    return flags.text("-fa", "--flash-attn") not in ("off", "false", "0", "disabled")


def _buffers(shape: Shape, rung: Rung, flags: Flags) -> Buffers:
    # Pooling over all tokens needs the whole input in one batch.
    whole = shape.task is not Task.CHAT and shape.pooling != "last"
    return Buffers(
        shape=shape,
        context=rung.context,
        slots=rung.slots,
        batch=flags.count("-ub", "--ubatch-size") or (rung.context if whole else _DEFAULT_BATCH),
        key_bytes=CACHE_TYPES.get(flags.text("-ctk", "--cache-type-k") or rung.cache_type, 2),
        value_bytes=CACHE_TYPES.get(flags.text("-ctv", "--cache-type-v") or rung.cache_type, 2),
        flash_attention=_flash_attention(flags),
        full_windows=flags.has("--swa-full"),
    )


def _on_cpu(buffers: Buffers, rung: Rung, budget: Budget) -> Fit | NoFit:
    shape, host = buffers.shape, budget.host
    need = shape.weights_bytes + buffers.kv_bytes + buffers.companion_bytes
    need += buffers.compute_bytes + buffers.output_bytes
    if need > host.free_bytes:
        return NoFit(
            f"It needs {format_bytes(need)} of RAM for {rung} "
            f"({format_bytes(shape.loaded_bytes)} is weights), and {on_offer(host)}."
        )
    reason = f"Fits on {host.device.name}, and runs on the CPU."
    return _fit(buffers, rung, budget, {host.device.name: need}, reason, {"gpu_layers": 0})


def _on_gpus(
    buffers: Buffers, rung: Rung, budget: Budget, flags: Flags, *, may_spill: bool
) -> Fit | NoFit:
    shape, gpus = buffers.shape, budget.compute
    all_layers = len(shape.layers) + 1
    chosen = all_layers if flags.text(*_LAYER_FLAGS) == "all" else flags.count(*_LAYER_FLAGS)
    layers = all_layers if chosen is None else min(chosen, all_layers)
    moe_layers = flags.count("-ncmoe", "--n-cpu-moe")
    if flags.has("-cmoe", "--cpu-moe"):
        moe_layers = len(shape.layers)

    overhead = sum(overheads(buffers, gpus))
    whole = overhead + shape.layer_bytes + shape.output_bytes + buffers.kv_bytes
    must_fit_whole = not may_spill and layers == all_layers and not moe_layers
    placed = None
    if not must_fit_whole or whole <= sum(room.free_bytes for room in gpus):
        placed = offload(buffers, gpus, layers, moe_layers if may_spill else moe_layers or 0)
    if placed is None or sum(placed.counts) < (1 if may_spill and chosen is None else layers):
        asked = f"the {layers} layers that `args` asks for" if chosen else "even one layer"
        return NoFit(
            f"There is no room for {asked}: {on_offer(*gpus)}, and all {all_layers} would need "
            f"{format_bytes(whole)}. With `device: host` it runs on the CPU alone."
        )

    host_bytes = shape.embedding_bytes + placed.spilled_bytes + placed.spilled_kv_bytes
    host_bytes += buffers.staging_bytes + buffers.output_bytes + _GPU_BUILD_HOST_BYTES
    if host_bytes > budget.host.free_bytes:
        return NoFit(
            f"It needs {format_bytes(host_bytes)} of RAM beside "
            f"{format_bytes(sum(placed.gpu_bytes))} on {names(gpus)}, and {on_offer(budget.host)}."
        )
    footprint = {r.device.name: size for r, size in zip(gpus, placed.gpu_bytes, strict=True)}
    footprint[budget.host.device.name] = host_bytes
    options: dict[str, int | float | str] = {"gpu_layers": sum(placed.counts)}
    if placed.cpu_moe_layers:
        options["cpu_moe_layers"] = placed.cpu_moe_layers
    if len(gpus) > 1:
        options["tensor_split"] = ",".join(map(str, placed.counts))
    if not placed.spilled_bytes:
        return _fit(buffers, rung, budget, footprint, f"Fits wholly on {names(gpus)}.", options)

    spill = f"{_left_in_ram(placed, all_layers)} in RAM ({format_bytes(placed.spilled_bytes)})"
    reason = f"Runs on {names(gpus)} with {spill}, at about {placed.pace:.0%} of full speed."
    return replace(
        _fit(buffers, rung, budget, footprint, reason, options),
        spilled_bytes=placed.spilled_bytes,
        pace=placed.pace,
        compromises=(spill,),
    )


def _left_in_ram(placed: Offload, all_layers: int) -> str:
    parts = []
    if left := all_layers - sum(placed.counts):
        parts.append(f"{left} of {all_layers} layers")
    if (more := placed.cpu_moe_layers - left) > 0:
        parts.append(f"the experts of {more} {'more' if left else 'layers'}")
    return " and ".join(parts)


def _fit(
    buffers: Buffers,
    rung: Rung,
    budget: Budget,
    footprint: dict[str, int],
    reason: str,
    options: dict[str, int | float | str],
) -> Fit:
    # The cache of past prompts grows in RAM as it is used. Nothing is promised for it, so it may
    # have only a quarter of what is left.
    spare_mib = (budget.host.free_bytes - footprint[budget.host.device.name]) // MIB
    return Fit(
        devices=tuple(room.device for room in budget.compute),
        footprint=footprint,
        context=rung.context,
        slots=rung.slots,
        weights_bytes=buffers.shape.loaded_bytes,
        kv_bytes=buffers.kv_bytes + buffers.draft_kv_bytes,
        reason=reason,
        options={
            "total_context": buffers.total_context,
            "kv_cache": rung.cache_type,
            "flash_attention": "on" if buffers.flash_attention else "off",
            "batch": buffers.batch,
            "prompt_cache_mib": min(_DEFAULT_PROMPT_CACHE_MIB, spare_mib // 1024 * 256),
            **options,
        },
    )
