"""What vLLM takes on each device beside its cache, and how it would lay that cache out."""

import math
from dataclasses import dataclass
from functools import lru_cache

from engines import cards
from engines.command_line import Flags
from engines.fit import Budget, Device, DeviceKind
from engines.model_info import Format, ModelInfo
from engines.sizing import (
    DRIVER_BYTES,
    GIB,
    MIB,
    on_cpu,
    round_up,
)
from engines.vllm.pool import BlockPool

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
_STATE_FLAGS = ("--mamba-ssm-cache-dtype", "--mamba-cache-dtype")
DRAFT_TOKENS = 4  # vLLM has no default; its examples use 3 to 5
_GEMMA_4_VIDEO_TOKENS = 2496  # vLLM widens its batch to hold a video whole

_pool = lru_cache(64)(BlockPool)  # The scheduler asks often, and a pool works out its layout once.


@dataclass(frozen=True, kw_only=True)
class Needs:
    info: ModelInfo
    pool: BlockPool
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


def needs_of(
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
    float32_state = info.float32_state or flags.has(*_STATE_FLAGS)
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
            caches_prefixes=not info.architecture.endswith(("mamba", "mamba2")),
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
    slow = device.kind is DeviceKind.CPU or "a100" in device.label.lower()
    size = 0 if slow else device.total_bytes
    batch = 16_384 if size >= 160 * GIB else 8192 if size >= _DATA_CENTRE_BYTES else 2048
    sees_video = info.vision and info.architecture.startswith("gemma4")
    return max(batch, _GEMMA_4_VIDEO_TOKENS) if sees_video else batch


def lacks_bfloat16(budget: Budget) -> bool:
    return cards.any_before(cards.AMPERE, (room.device for room in budget.compute))


def _tensor_parallel(info: ModelInfo, budget: Budget, flags: Flags) -> int:
    """The most devices that can share a layer: they are on one node, and divide all its sides."""
    nodes = [room.device.node for room in budget.compute]
    per_stage = max(1, len(nodes) // (flags.count("--pipeline-parallel-size", "-pp") or 1))
    most = math.gcd(info.heads, per_stage, *(nodes.count(node) for node in nodes))
    # A shard of a 4-bit matrix must be whole groups, which are usually of 128.
    group = 128 if info.format in (Format.AWQ, Format.GPTQ) else 1

    def divides(count: int) -> bool:
        kv_heads = (cache.heads for cache in info.caches if cache.value_size)
        return (
            most % count == 0
            and (info.expert_width or info.feed_forward) % (count * group) == 0
            and all(heads % count == 0 or count % heads == 0 for heads in kv_heads if heads)
        )

    return next(filter(divides, range(most, 1, -1)), 1)
