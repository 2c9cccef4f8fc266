"""What vLLM needs on each of its devices, apart from CUDA graphs and the size of its cache."""

import math
from dataclasses import dataclass

from engines import cards
from engines.fit import Budget
from engines.model_info import Format, ModelInfo
from engines.sizing import DRIVER_BYTES, GIB, MIB, on_cpu
from engines.sizing.cache import Layout
from engines.sizing.flags import Flags

_BLOCK_TOKENS = 16
# Margins, until a load has been measured. The log in vLLM's pull request 10511 has 1.8 GiB outside
# torch on one H100, graphs included, and 1.8 GiB more on each of two.
_LIBRARY_BYTES = 512 * MIB
_NCCL_BYTES = 1792 * MIB
_HOST_BYTES_PER_PROCESS = 1536 * MIB
_CPU_BUILD_BYTES = 1792 * MIB  # its processes, less weights and cache: 1.6 GiB with SmolLM2-135M
_OVERFLOW_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4")  # vLLM refuses it for these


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
