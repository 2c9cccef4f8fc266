"""What GGUF and safetensors describe alike."""

import re
from collections.abc import Mapping, Sequence

from engines.headers.fields import Fields
from engines.model_info import Cache, Layer

DEFAULT_CONTEXT = 2048  # vLLM's guess too, for a model that states no trained length

_SAMPLING_NAMES = {
    "temperature": ("temperature", "temp"),
    "top_p": ("top_p",),
    "top_k": ("top_k",),
    "min_p": ("min_p",),
    "repetition_penalty": ("repetition_penalty", "penalty_repeat"),
}


def gather_layers(
    sizes: Mapping[str, int], caches: Sequence[Cache], layer: re.Pattern[str], expert_mark: str
) -> tuple[Layer, ...]:
    """Add up tensors by layer. The pattern's one group is the layer's number."""
    weights, experts = [0] * len(caches), [0] * len(caches)
    for name, size in sizes.items():
        if (match := layer.match(name)) and (index := int(match[1])) < len(caches):
            weights[index] += size
            experts[index] += size if expert_mark in name else 0
    return tuple(map(Layer, weights, experts, caches))


def mamba_state_size(*, kernel: int, inner: int, groups: int, state: int) -> int:
    """The convolution's window and the state matrix, of Mamba and gated DeltaNet layers."""
    return max(0, kernel - 1) * (inner + 2 * groups * state) + state * inner


def sampling_of(fields: Fields) -> dict[str, float]:
    values = {name: fields.number(*spellings) for name, spellings in _SAMPLING_NAMES.items()}
    # GGUF stores float32, in which 0.6 is 0.6000000238.
    return {name: round(value, 6) for name, value in values.items() if value is not None}
