"""Sizing for ExLlamaV2 and V3, which run wholly on GPUs or not at all.

`Fit.options`:

- `cache_tokens`: the pool that all requests share, a multiple of 256.
- `kv_cache`: one of `CACHE_TYPES`.
- `gpu_split`: with several GPUs, the GiB that each may give, such as "20.5,11.2".
- `speculation`: "ngrams" or "mtp", if it is to draft with no draft model.
"""

from engines.command_line import Flags
from engines.fit import Budget, DeviceKind, Fit, NoFit
from engines.model_info import ModelInfo
from engines.sizing import (
    DRIVER_BYTES,
    GIB,
    MIB,
    Layout,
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

_PAGE_TOKENS = 256
# Q6 is 8-bit keys with 4-bit values. Each block of 32 carries a 16-bit scale.
CACHE_TYPES = {
    "fp16": Layout(2, 2, _PAGE_TOKENS),
    "q8": Layout(34 / 32, 34 / 32, _PAGE_TOKENS),
    "q6": Layout(34 / 32, 18 / 32, _PAGE_TOKENS),
    "q4": Layout(18 / 32, 18 / 32, _PAGE_TOKENS),
}
_DEFAULT_SLOTS = 4
_CHUNK_TOKENS = 2048  # the libraries' default for reading a prompt
_TORCH_BYTES = 256 * MIB  # a margin for what torch's allocator keeps cached
_HOST_BYTES = 2 * GIB  # a margin for Python with a CUDA build of torch
_METHODS = {"mtp": "its MTP head", "ngrams": "n-grams"}


def fit(spec: Spec, info: ModelInfo | None, budget: Budget, *, mtp: bool = False) -> Fit | NoFit:
    """`mtp` is true if the library can draft with a model's MTP head."""
    assert info is not None
    gpus = budget.compute
    if gpus[0].device.kind not in (DeviceKind.CUDA, DeviceKind.ROCM):
        reason = f"ExLlama needs an NVIDIA or AMD GPU, and {names(gpus)} is not one."
        return NoFit(reason, no_device=True)
    host_bytes = _HOST_BYTES + info.embedding_bytes
    if host_bytes > budget.host.free_bytes:
        return NoFit(f"It needs {format_bytes(host_bytes)} of RAM, and {on_offer(budget.host)}.")

    overhead = DRIVER_BYTES[gpus[0].device.kind] + _TORCH_BYTES + _scratch_bytes(info)
    spare = [room.free_bytes - overhead for room in gpus]
    weights_bytes = info.loaded_bytes - (0 if info.tied else info.embedding_bytes)
    rungs = list(
        ladder(
            contexts(spec.context, info),
            [spec.slots] if spec.slots else range(_DEFAULT_SLOTS, 0, -1),
            [spec.kv_cache] if spec.kv_cache else ["fp16", "q8"],
        )
    )

    def total_bytes(rung: Rung, drafting_bytes: int) -> int:
        # The worker adds a page, since a job works a few tokens past its end.
        page_bytes = CACHE_TYPES[rung.cache_type].request_bytes(info, _PAGE_TOKENS)
        size = weights_bytes + _pool_bytes(info, rung) + page_bytes + drafting_bytes
        # A layer is not divided, so each boundary between GPUs can waste the size of one.
        return size + (len(gpus) - 1) * size // max(1, len(info.layers))

    for rung in rungs:
        need = total_bytes(rung, _drafting_bytes(spec, info, rung) if info.draft else 0)
        if min(spare) > 0 and need <= sum(spare):
            break
    else:
        return NoFit(
            f"It needs {format_bytes(need + overhead * len(gpus))} for {rung} "
            f"({format_bytes(weights_bytes)} is weights), and {on_offer(*gpus)}. "
            "ExLlama cannot run from RAM: use fewer bits, `kv_cache: q4` or a shorter `context`."
        )

    options: dict[str, int | float | str] = {
        "cache_tokens": rung.slots * round_up(rung.context, _PAGE_TOKENS),
        "kv_cache": rung.cache_type,
    }
    compromises, reason = rung.given_up(rungs[0]), f"Fits wholly on {names(gpus)}."
    # Speculation gets only what is left over: no context or slot is given up for it.
    for method in (methods := _methods(spec, info, mtp=mtp)):
        drafting = total_bytes(rung, _drafting_bytes(spec, info, rung, mtp=method == "mtp"))
        if drafting <= sum(spare):
            need, options["speculation"] = drafting, method
            reason += f" Speculates with {_METHODS[method]}."
            break
    if methods and "speculation" not in options:
        compromises += ("speculation turned off",)
    shares = [overhead + need * room // sum(spare) for room in spare]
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
        kv_bytes=_pool_bytes(info, rung),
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


def _pool_bytes(info: ModelInfo, rung: Rung) -> int:
    layout = CACHE_TYPES[rung.cache_type]
    return rung.slots * sum(layout.request_bytes(m, rung.context) for m in (info, info.draft))


def _drafting_bytes(spec: Spec, info: ModelInfo, rung: Rung, *, mtp: bool = False) -> int:
    """A spare page for each further slot, recurrent states to go back to, and a head's cache."""
    layout = CACHE_TYPES[rung.cache_type]
    state_bytes = sum(layout.request_bytes(model, 0) for model in (info, info.draft))
    page_bytes = sum(layout.request_bytes(m, _PAGE_TOKENS) for m in (info, info.draft))
    tokens = Flags(spec.args).count("--draft-tokens") or DRAFT_TOKENS
    size = (rung.slots - 1) * (page_bytes - state_bytes) + rung.slots * tokens * state_bytes
    if mtp:
        layers = (layout.layer_bytes(cache, rung.context + _PAGE_TOKENS) for cache in info.caches)
        size += rung.slots * info.mtp_layers * max(layers)
    return size


def _scratch_bytes(info: ModelInfo) -> int:
    """One chunk's 16-bit activations, and one matrix dequantised to multiply them by."""
    activations = _CHUNK_TOKENS * (2 * info.feed_forward + 4 * info.width)
    return 2 * (activations + info.width * info.feed_forward)
