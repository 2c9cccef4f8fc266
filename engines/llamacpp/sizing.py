"""Sizing for llama.cpp, the one engine that can leave weights in RAM.

`Fit.options`:

- `total_context`: for `-c`, which is divided among an explicit `-np` of `Fit.slots`.
- `shared_cache`: 1 if the slots share all of that instead, under `--kv-unified`.
- `kv_cache`: one of `CACHE_TYPES`, for `-ctk` and `-ctv`.
- `flash_attention`: "on", "auto" or "off".
- `ngram_tokens` and `mtp_tokens`: how far to guess ahead by each means, if at all.
- `batch`: for `-ub`.
- `older_batch`: in its place, for a build that keeps room for the logits of a whole batch.
- `gpu_layers`: for `-ngl`; 0 on the CPU.
- `prompt_cache_mib`: for `--cache-ram`.
- `checkpoints`: for `--ctx-checkpoints`, if the model has windows or recurrent state.
- `cpu_moe_layers`: for `--n-cpu-moe`, if experts stay in RAM.
- `tensor_split`: with several GPUs, the layers on each, such as "41,40".
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import TypeAlias

from engines.command_line import Flags
from engines.fit import Budget, DeviceKind, Fit, NoFit
from engines.llamacpp.buffers import Buffers, Offload, offload, overheads
from engines.model_info import ModelInfo
from engines.sizing import GIB, MIB, Rung, contexts, format_bytes, ladder, names, on_cpu, on_offer
from engines.spec import Spec, Speculation, Task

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
# Up to this many tokens in all, each slot gets a cache of its own.
_PRIVATE_CACHE_TOKENS = 32_768
_DEFAULT_BATCH = 512
# Weights in RAM are copied to the GPU once for each batch of a prompt. A published benchmark of a
# spilled mixture of experts on an RTX 3090 reads 380 tokens a second at 512, and 1,113 at this.
_SPILLED_BATCH = 2048
# A model that spills anyway may write this much slower, for a longer context and larger batches.
_SPILLED_PACE_KEPT = 0.8
# Measured; see docs/benchmarks.md.
_NGRAM_TOKENS = 12
_MTP_TOKENS = 3  # llama.cpp's own figure for its benchmarks of MTP heads
_SMALLEST_FLASH_HEAD = 40  # CUDA has no kernel for less, such as MiniLM's 32
_DEFAULT_PROMPT_CACHE_MIB = 8192
# A conversation resumes from the checkpoints near the end of its last prompt, which are two.
# llama.cpp's default of 32 for each slot takes 19 GiB of RAM for one slot of Gemma 3 27B.
_FEWEST_CHECKPOINTS, _MOST_CHECKPOINTS = 2, 8
_CHECKPOINTS_BYTES = 4 * GIB
_GPU_BUILD_HOST_BYTES = 512 * MIB  # a margin for the driver's libraries in RAM
_LAYER_FLAGS = ("-ngl", "--gpu-layers", "--n-gpu-layers")
_SHARING_FLAGS = ("-kvu", "--kv-unified")

_Choice: TypeAlias = tuple[Rung, Buffers]


def fit(spec: Spec, info: ModelInfo | None, budget: Budget) -> Fit | NoFit:
    assert info is not None
    flags = Flags(spec.args)
    choices = list(_choices(spec, info, flags, budget))

    def attempt(choice: _Choice, *, may_spill: bool = False) -> Fit | NoFit:
        rung, buffers = choice
        if on_cpu(budget):
            result = _on_cpu(buffers, rung, budget)
        else:
            result = _on_gpus(buffers, rung, budget, flags, may_spill=may_spill)
        if isinstance(result, NoFit):
            return result
        result = replace(result, compromises=_given_up(choice, choices[0]) + result.compromises)
        return _with_ram_caches(result, buffers, budget, flags)

    for choice in choices[:-1]:
        if isinstance(result := attempt(choice), Fit):
            return result
    leanest = attempt(choices[-1], may_spill=True)
    if isinstance(leanest, Fit) and leanest.spilled_bytes:
        for choice in _roomier(choices, flags):
            result = attempt(choice, may_spill=True)
            if isinstance(result, Fit) and result.pace >= _SPILLED_PACE_KEPT * leanest.pace:
                return result
    return leanest


def _choices(spec: Spec, info: ModelInfo, flags: Flags, budget: Budget) -> Iterator[_Choice]:
    """From the most generous settings to the least."""
    slots = flags.count("-np", "--parallel") or spec.slots
    context, shared = spec.context, flags.has(*_SHARING_FLAGS)
    if total := flags.count("-c", "--ctx-size"):
        slots = slots or 1
        context = total if shared else max(1, total // slots)
    # If `slots` is set, each slot gets a whole context. Otherwise a chat model's may share.
    shared |= info.task is Task.CHAT and not slots and not flags.has("-no-kvu", "--no-kv-unified")
    slots_cost_memory = not shared or any(c.window or c.state_size for c in info.caches)
    slot_counts = range(_DEFAULT_SLOTS, 0 if slots_cost_memory else _DEFAULT_SLOTS - 1, -1)
    rungs = ladder(
        contexts(context, info),
        [slots] if slots else slot_counts,
        _cache_types(spec, info, flags),
    )
    speculates = (
        spec.speculation is Speculation.AUTO
        and info.task is Task.CHAT
        and not (spec.draft or flags.has("--spec-type", "--spec-default", "-md", "--model-draft"))
    )
    # An MTP head drafts at every step, which pays only on CUDA, where verifying is nearly free.
    has_head = speculates and info.mtp_layers and budget.compute[0].device.kind is DeviceKind.CUDA
    for position, rung in enumerate(rungs):
        buffers = replace(
            _buffers(info, rung, flags, budget),
            shared=shared and rung.slots > 1,
            draft_tokens=_NGRAM_TOKENS if speculates else 0,
        )
        if position == 0:
            short = rung.slots * rung.context <= _PRIVATE_CACHE_TOKENS
            private = short and buffers.shared and not flags.has(*_SHARING_FLAGS)
            best = replace(buffers, shared=False) if private else buffers
            if has_head:
                yield rung, replace(best, mtp_tokens=_MTP_TOKENS)
            if private:
                yield rung, best
        yield rung, buffers


def _roomier(choices: list[_Choice], flags: Flags) -> Iterator[_Choice]:
    """Settings to try once weights must spill: each longer context, with large batches first."""
    last_rung, leanest = choices[-1]
    sizes = [leanest]
    if leanest.info.task is Task.CHAT and not flags.has("-ub", "--ubatch-size"):
        sizes.insert(0, replace(leanest, batch=_SPILLED_BATCH, scored_tokens=leanest.batch))
    for context in dict.fromkeys(rung.context for rung, _ in choices):
        for buffers in sizes:
            yield last_rung._replace(context=context), replace(buffers, context=context)


def _given_up(choice: _Choice, wanted: _Choice) -> tuple[str, ...]:
    (rung, buffers), (wanted_rung, wanted_buffers) = choice, wanted
    changes = {
        "MTP head left unused": buffers.mtp_tokens < wanted_buffers.mtp_tokens,
        "cache shared between slots": buffers.shared and not wanted_buffers.shared,
    }
    return (*(text for text in changes if changes[text]), *rung.given_up(wanted_rung))


def _cache_types(spec: Spec, info: ModelInfo, flags: Flags) -> list[str]:
    # A quantised cache needs flash attention, and heads that are whole blocks of 32.
    quantisable = (
        _flash_attention(flags)
        and not flags.has("-ctk", "--cache-type-k", "-ctv", "--cache-type-v")
        and any(cache.heads for cache in info.caches)
        and all(cache.key_size % 32 == cache.value_size % 32 == 0 for cache in info.caches)
    )
    return [spec.kv_cache] if spec.kv_cache else ["f16", "q8_0"] if quantisable else ["f16"]


def _flash_attention(flags: Flags) -> bool:
    return flags.text("-fa", "--flash-attn") not in ("off", "false", "0", "disabled")


def _buffers(info: ModelInfo, rung: Rung, flags: Flags, budget: Budget) -> Buffers:
    # Pooling over all tokens needs the whole input in one batch.
    whole = info.task is not Task.CHAT and info.pooling != "last"
    value_bytes = CACHE_TYPES.get(flags.text("-ctv", "--cache-type-v") or rung.cache_type, 2)
    head_size = max((c.key_size for c in info.caches), default=0)
    head_size = head_size or info.width // max(1, info.heads)
    has_kernel = on_cpu(budget) or head_size >= _SMALLEST_FLASH_HEAD
    return Buffers(
        info=info,
        context=rung.context,
        slots=rung.slots,
        batch=flags.count("-ub", "--ubatch-size") or (rung.context if whole else _DEFAULT_BATCH),
        key_bytes=CACHE_TYPES.get(flags.text("-ctk", "--cache-type-k") or rung.cache_type, 2),
        value_bytes=value_bytes,
        flash_attention=_flash_attention(flags) and (has_kernel or value_bytes < 2),
        full_windows=flags.has("--swa-full"),
    )


def _on_cpu(buffers: Buffers, rung: Rung, budget: Budget) -> Fit | NoFit:
    info, host = buffers.info, budget.host
    need = info.weights_bytes + buffers.kv_bytes + buffers.companion_bytes
    need += buffers.compute_bytes + buffers.output_bytes
    if need > host.free_bytes:
        return NoFit(
            f"It needs {format_bytes(need)} of RAM for {rung} "
            f"({format_bytes(info.loaded_bytes)} is weights), and {on_offer(host)}."
        )
    reason = f"Fits on {host.device.name}, and runs on the CPU."
    return _fit(buffers, rung, budget, {host.device.name: need}, reason, {"gpu_layers": 0})


def _on_gpus(
    buffers: Buffers, rung: Rung, budget: Budget, flags: Flags, *, may_spill: bool
) -> Fit | NoFit:
    info, gpus = buffers.info, budget.compute
    all_layers = len(info.layers) + 1
    chosen = all_layers if flags.text(*_LAYER_FLAGS) == "all" else flags.count(*_LAYER_FLAGS)
    layers = all_layers if chosen is None else min(chosen, all_layers)
    moe_layers = flags.count("-ncmoe", "--n-cpu-moe")
    if flags.has("-cmoe", "--cpu-moe"):
        moe_layers = len(info.layers)

    overhead = sum(overheads(buffers, gpus))
    whole = overhead + info.layer_bytes + info.output_bytes + buffers.kv_bytes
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

    host_bytes = info.embedding_bytes + placed.spilled_bytes + placed.spilled_kv_bytes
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


def _with_ram_caches(fit: Fit, buffers: Buffers, budget: Budget, flags: Flags) -> Fit:
    """Give what RAM is left to checkpoints, and then to the cache of past prompts."""
    host, options, compromises = budget.host.device.name, dict(fit.options), fit.compromises
    host_bytes = fit.footprint[host]
    if buffers.info.task is Task.CHAT and (each := fit.slots * buffers.checkpoint_bytes):
        spare = budget.host.free_bytes - host_bytes
        wanted = max(_FEWEST_CHECKPOINTS, min(_MOST_CHECKPOINTS, _CHECKPOINTS_BYTES // each))
        chosen = flags.count("-ctxcp", "--ctx-checkpoints", "--swa-checkpoints")
        options["checkpoints"] = count = min(wanted, spare // each) if chosen is None else chosen
        if chosen is None and count < _FEWEST_CHECKPOINTS:
            compromises += ("too little RAM to resume a conversation without reading it again",)
        host_bytes += min(spare, count * each)
    # The cache of past prompts grows as it is used. Nothing is promised for it, so it may have
    # only a quarter of what is left.
    spare_mib = (budget.host.free_bytes - host_bytes) // MIB
    options["prompt_cache_mib"] = min(_DEFAULT_PROMPT_CACHE_MIB, spare_mib // 1024 * 256)
    return replace(
        fit,
        footprint={**fit.footprint, host: host_bytes},
        deferred_bytes=host_bytes - fit.footprint[host],
        options=options,
        compromises=compromises,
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
    # Left to `auto`, llama.cpp does without it on a GPU that has no kernel for this model.
    flash = "off" if not buffers.flash_attention else "on" if buffers.value_bytes < 2 else "auto"
    asked_for = {
        "shared_cache": int(buffers.shared),
        "older_batch": buffers.scored_tokens,
        "ngram_tokens": buffers.draft_tokens,
        "mtp_tokens": buffers.mtp_tokens,
    }
    return Fit(
        devices=tuple(room.device for room in budget.compute),
        footprint=footprint,
        context=rung.context,
        slots=rung.slots,
        weights_bytes=buffers.info.loaded_bytes,
        kv_bytes=buffers.kv_bytes + buffers.draft_kv_bytes,
        request_kv_bytes=replace(buffers, slots=1).kv_bytes,
        reason=reason,
        options={
            "total_context": buffers.total_context,
            "kv_cache": rung.cache_type,
            "flash_attention": flash,
            "batch": buffers.batch,
            **{name: value for name, value in asked_for.items() if value},
            **options,
        },
    )
