"""Sizing for ExLlamaV2 and V3, which run wholly on GPUs or not at all.

`Fit.options`:

- `cache_tokens`: the pool that all requests share, a multiple of 256.
- `kv_cache`: one of `CACHE_TYPES`.
- `gpu_split`: with several GPUs, the GiB that each may give, such as "20.5,11.2".
"""

from engines.fit import Budget, DeviceKind, Fit, NoFit
from engines.shape import Shape
from engines.sizing import DRIVER_BYTES, GIB, MIB, format_bytes, names, on_offer, round_up
from engines.sizing.cache import Layout
from engines.sizing.ladder import contexts, ladder
from engines.spec import Spec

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


def fit(spec: Spec, shape: Shape | None, budget: Budget) -> Fit | NoFit:
    assert shape is not None
    gpus = budget.compute
    if gpus[0].device.kind not in (DeviceKind.CUDA, DeviceKind.ROCM):
        reason = f"ExLlama needs an NVIDIA or AMD GPU, and {names(gpus)} is not one."
        return NoFit(reason, no_device=True)
    host_bytes = _HOST_BYTES + shape.embedding_bytes
    if host_bytes > budget.host.free_bytes:
        return NoFit(f"It needs {format_bytes(host_bytes)} of RAM, and {on_offer(budget.host)}.")

    overhead = DRIVER_BYTES[gpus[0].device.kind] + _TORCH_BYTES + _scratch_bytes(shape)
    spare = [room.free_bytes - overhead for room in gpus]
    weights_bytes = shape.loaded_bytes - (0 if shape.tied else shape.embedding_bytes)
    rungs = list(
        ladder(
            contexts(spec.context, shape),
            [spec.slots] if spec.slots else range(_DEFAULT_SLOTS, 0, -1),
            [spec.kv_cache] if spec.kv_cache else ["fp16", "q8"],
        )
    )
    for rung in rungs:
        layout = CACHE_TYPES[rung.cache_type]
        kv_bytes = rung.slots * sum(
            layout.request_bytes(model, rung.context) for model in (shape, shape.draft)
        )
        # The worker adds a page, since a job works a few tokens past its end.
        need = weights_bytes + kv_bytes + layout.request_bytes(shape, _PAGE_TOKENS)
        # A layer is not divided, so each boundary between GPUs can waste the size of one.
        need += (len(gpus) - 1) * need // max(1, len(shape.layers))
        if min(spare) > 0 and need <= sum(spare):
            break
    else:
        return NoFit(
            f"It needs {format_bytes(need + overhead * len(gpus))} for {rung} "
            f"({format_bytes(weights_bytes)} is weights), and {on_offer(*gpus)}. "
            "ExLlama cannot run from RAM: use fewer bits, `kv_cache: q4` or a shorter `context`."
        )

    shares = [overhead + need * room // sum(spare) for room in spare]
    options: dict[str, int | float | str] = {
        "cache_tokens": rung.slots * round_up(rung.context, _PAGE_TOKENS),
        "kv_cache": rung.cache_type,
    }
    if len(gpus) > 1:
        driver_bytes = DRIVER_BYTES[gpus[0].device.kind]
        options["gpu_split"] = ",".join(f"{(s - driver_bytes) / GIB:.2f}" for s in shares)
    footprint = {room.device.name: share for room, share in zip(gpus, shares, strict=True)}
    return Fit(
        devices=tuple(room.device for room in gpus),
        footprint=footprint | {budget.host.device.name: host_bytes},
        context=rung.context,
        slots=rung.slots,
        weights_bytes=shape.loaded_bytes,
        kv_bytes=kv_bytes,
        compromises=rung.given_up(rungs[0]),
        reason=f"Fits wholly on {names(gpus)}.",
        options=options,
    )


def _scratch_bytes(shape: Shape) -> int:
    """One chunk's 16-bit activations, and one matrix dequantised to multiply them by."""
    activations = _CHUNK_TOKENS * (2 * shape.feed_forward + 4 * shape.width)
    return 2 * (activations + shape.width * shape.feed_forward)
