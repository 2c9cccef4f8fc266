"""Sizing for ExLlamaV2 and V3, which run wholly on GPUs or not at all.

`Fit.options`:

- `cache_tokens`: the pool that all requests share, a multiple of 256.
- `kv_cache`: one of `CACHE_TYPES`.
- `gpu_split`: with several GPUs, the GiB that each may give, such as "20.5,11.2".
- `speculation`: "ngrams" or "mtp", if it is to draft with no draft model.
- `checkpoint_mib`: the RAM for copies of windows and recurrent state, if the model has them.
"""

from engines.command_line import Flags
from engines.exllama.buffers import PAGE_TOKENS, ExLlamaBuffers
from engines.fit import Budget, DeviceKind, Fit, NoFit
from engines.model_info import ModelInfo
from engines.sizing import (
    DRIVER_BYTES,
    GIB,
    MIB,
    Rung,
    contexts,
    format_bytes,
    ladder,
    names,
    on_offer,
    round_up,
)
from engines.spec import Spec, Speculation
from engines.worker.ngrams import DRAFT_TOKENS

_DEFAULT_SLOTS = 4
_TORCH_BYTES = 256 * MIB  # a margin for what torch's allocator keeps cached
_HOST_BYTES = 2 * GIB  # a margin for Python with a CUDA build of torch
_CHECKPOINTS_BYTES = 4 * GIB  # ExLlamaV3's default
_METHODS = {"mtp": "its MTP head", "ngrams": "n-grams"}


def fit(spec: Spec, info: ModelInfo | None, budget: Budget, *, v3: bool = False) -> Fit | NoFit:
    assert info is not None
    gpus = budget.compute
    if gpus[0].device.kind not in (DeviceKind.CUDA, DeviceKind.ROCM):
        reason = f"ExLlama needs an NVIDIA or AMD GPU, and {names(gpus)} is not one."
        return NoFit(reason, no_device=True)
    host_bytes = _HOST_BYTES + info.embedding_bytes
    if host_bytes > budget.host.free_bytes:
        return NoFit(f"It needs {format_bytes(host_bytes)} of RAM, and {on_offer(budget.host)}.")

    overhead = DRIVER_BYTES[gpus[0].device.kind] + _TORCH_BYTES
    weights_bytes = info.loaded_bytes - (0 if info.tied else info.embedding_bytes)
    rungs = list(
        ladder(
            contexts(spec.context, info),
            [spec.slots] if spec.slots else range(_DEFAULT_SLOTS, 0, -1),
            [spec.kv_cache] if spec.kv_cache else ["fp16", "q8"],
        )
    )

    tokens = Flags(spec.args).count("--draft-tokens") or DRAFT_TOKENS

    def buffers_for(rung: Rung, method: str | None = None) -> ExLlamaBuffers:
        draft_tokens = tokens if method or info.draft else 0
        return ExLlamaBuffers(
            info=info, rung=rung, v3=v3, draft_tokens=draft_tokens, mtp=method == "mtp"
        )

    def shared_bytes(buffers: ExLlamaBuffers) -> int:
        size = weights_bytes + buffers.kv_bytes
        # A layer is not divided, so each boundary between GPUs can waste the size of one.
        return size + (len(gpus) - 1) * size // max(1, len(info.layers))

    def spare_beside(buffers: ExLlamaBuffers) -> list[int]:
        return [room.free_bytes - overhead - buffers.scratch_bytes for room in gpus]

    def fits(buffers: ExLlamaBuffers) -> bool:
        spare = spare_beside(buffers)
        return min(spare) > 0 and shared_bytes(buffers) <= sum(spare)

    if (buffers := next(filter(fits, map(buffers_for, rungs)), None)) is None:
        least = buffers_for(rungs[-1])
        need = shared_bytes(least) + (overhead + least.scratch_bytes) * len(gpus)
        remedies = {
            "fewer bits": True,
            "`kv_cache: q4`": fits(buffers_for(least.rung._replace(cache_type="q4"))),
            "a shorter `context`": fits(buffers_for(least.rung._replace(context=PAGE_TOKENS))),
        }
        return NoFit(
            f"It needs {format_bytes(need)} for {least.rung} "
            f"({format_bytes(weights_bytes)} is weights), and {on_offer(*gpus)}. "
            f"ExLlama cannot run from RAM: use {', or '.join(r for r in remedies if remedies[r])}."
        )

    rung = buffers.rung
    options: dict[str, int | float | str] = {
        "cache_tokens": rung.slots * round_up(rung.context, PAGE_TOKENS),
        "kv_cache": rung.cache_type,
    }
    compromises, reason = rung.given_up(rungs[0]), f"Fits wholly on {names(gpus)}."
    # Speculation gets only what is left over: no context or slot is given up for it.
    for method in (methods := _methods(spec, info, mtp=v3)):
        if fits(drafting := buffers_for(rung, method)):
            buffers, options["speculation"] = drafting, method
            reason += f" Speculates with {_METHODS[method]}."
            break
    if methods and "speculation" not in options:
        compromises += ("speculation turned off",)
    checkpoint_bytes = 0
    if buffers.has_states:
        checkpoint_bytes = min(_CHECKPOINTS_BYTES, (budget.host.free_bytes - host_bytes) // 2)
        options["checkpoint_mib"] = checkpoint_bytes // MIB
        host_bytes += checkpoint_bytes
    spare, need = spare_beside(buffers), shared_bytes(buffers)
    shares = [overhead + buffers.scratch_bytes + need * room // sum(spare) for room in spare]
    if len(gpus) > 1:
        driver_bytes = DRIVER_BYTES[gpus[0].device.kind]
        options["gpu_split"] = ",".join(f"{(s - driver_bytes) / GIB:.2f}" for s in shares)
    footprint = {room.device.name: share for room, share in zip(gpus, shares, strict=True)}
    return Fit(
        devices=tuple(room.device for room in gpus),
        footprint=footprint | {budget.host.device.name: host_bytes},
        context=rung.context,
        slots=rung.slots,
        weights_bytes=info.loaded_bytes,
        kv_bytes=buffers.kv_bytes,
        request_kv_bytes=buffers_for(rung._replace(slots=1)).kv_bytes,
        deferred_bytes=checkpoint_bytes,
        compromises=compromises,
        reason=reason,
        options=options,
    )


def _methods(spec: Spec, info: ModelInfo, *, mtp: bool) -> list[str]:
    """The ways in which it could draft with no draft model, from the best."""
    if info.draft or spec.speculation is Speculation.OFF:
        return []
    has_head = mtp and info.mtp_layers and not Flags(spec.args).has("--tensor-parallel")
    return ["mtp", "ngrams"] if has_head else ["ngrams"]
