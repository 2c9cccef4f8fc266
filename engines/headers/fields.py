"""Typed access to a header's untrusted metadata, and what GGUF and safetensors describe alike."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from engines.model_info import Cache, Layer

MOST_LAYERS = 2048  # the deepest published models have under 200
_LARGEST_COUNT = 2**40

DEFAULT_CONTEXT = 2048  # vLLM's guess too, for a model that states no trained length

_SAMPLING_NAMES = {
    "temperature": ("temperature", "temp"),
    "top_p": ("top_p",),
    "top_k": ("top_k",),
    "min_p": ("min_p",),
    "repetition_penalty": ("repetition_penalty", "penalty_repeat"),
}


class Damaged(Exception):
    """A header makes no sense. The message completes "FILE cannot be read: ..."."""


class Fields:
    """Each getter takes the names that a value goes by, and reads the first that is set."""

    def __init__(self, values: object, prefix: str = "") -> None:
        self._values: Mapping[str, Any] = values if isinstance(values, Mapping) else {}
        self._prefix = prefix

    def get(self, *names: str) -> Any:
        found = (self._values.get(self._prefix + name) for name in names)
        return next((value for value in found if value is not None), None)

    def section(self, *names: str) -> "Fields":
        return Fields(self.get(*names))

    def text(self, *names: str) -> str:
        value = self.get(*names)
        return value if isinstance(value, str) else ""

    def items(self, *names: str) -> list[Any]:
        value = self.get(*names)
        return value if isinstance(value, list) else []

    def number(self, *names: str) -> float | None:
        value = self.get(*names)
        usable = isinstance(value, int | float) and abs(value) < _LARGEST_COUNT  # false of NaN
        return value if usable else None

    def count(self, *names: str) -> int:
        """Zero if unset. Of one value for each layer, the largest."""
        return max(self._counts(names), default=0)

    def per_layer(self, layers: int, *names: str, default: int = 0) -> list[int]:
        counts = self._counts(names) or [default]
        return (counts + counts[-1:] * layers)[:layers]

    def layer_count(self, *names: str) -> int:
        count = self.count(*names)
        if not 0 < count <= MOST_LAYERS:
            found = f"is {count:,}" if self.get(*names) is not None else "is missing"
            raise Damaged(f"its number of layers (`{self._prefix}{names[0]}`) {found}")
        return count

    def _counts(self, names: tuple[str, ...]) -> list[int]:
        value = self.get(*names)
        counts = value if isinstance(value, list) else [] if value is None else [value]
        if not all(isinstance(count, int) and count < _LARGEST_COUNT for count in counts):
            raise Damaged(f"`{self._prefix}{names[0]}` is not a count")
        # Some publishers write -1 for "none".
        return [max(0, int(count)) for count in counts]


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
