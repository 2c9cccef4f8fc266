"""Typed access to a header's untrusted metadata, and what GGUF and safetensors describe alike."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from engines.model_info import Cache, Layer, Recurrence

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

# A key that nothing has read may change the cache if its name has a word of the first kind, and
# none of the second. The second kind shape what attention computes, but not what it stores.
_BEARS_ON_CACHE = re.compile(
    r"kv|key_|value|cache|attn|attention|window|swa|mamba|ssm|conv|linear|kda|recur|state|index"
    r"|compress|loop|cycle|layer|head|hybrid|local|global|latent|memory"
)
_HARMLESS = re.compile(
    r"bias|drop|scal|softcap|clamp|clip|norm|eps|rope|rotary|gate|_act|activation|dtype|impl|flash|temperature|sink"
    r"|multiplier|expert|moe|mlp|dense|mtp|nextn|token|vision|image|audio|lm_head|^use_cache$"
    r"|^output_|_rank$|top_?k|_chunk_size$|per_layer_input|attn_res|pruned|use_mamba|k_eq_v"
    r"|max_window_layers|hash_layer|parallel_attn|bidirectional|eigval|causal|time_step|dt_"
    r"|(qk|qk_nope)_head_dim|index(_n_heads|er.head_count)|^mamba_(n_heads|d_head)|_mla$"
    r"|heads_per_layer|sliding_window_size|output_group|is_llama|^num_layers$|^use_kernels$"
)
_WORST_WIDTH = 16_384  # that of Llama 3.1 405B


class Damaged(Exception):
    """A header makes no sense. The message completes "FILE cannot be read: ..."."""


class Fields:
    """Each getter takes the names that a value goes by, and reads the first that is set."""

    def __init__(self, values: object, prefix: str = "") -> None:
        self.values: Mapping[str, Any] = values if isinstance(values, Mapping) else {}
        self._prefix = prefix
        self._asked: set[str] = set()

    def get(self, *names: str) -> Any:
        self._asked.update(names)
        found = (self.values.get(self._prefix + name) for name in names)
        return next((value for value in found if value is not None), None)

    def unread(self) -> list[str]:
        """The keys that are set to something, and that no getter has been asked for."""
        keys = (key for key, value in self.values.items() if value and key.startswith(self._prefix))
        return [name for key in keys if (name := key[len(self._prefix) :]) not in self._asked]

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


def mamba_cache(kind: Recurrence, kernel: int, *, inner: int, groups: int, state: int) -> Cache:
    """The convolution's last inputs and the state matrix, which Mamba's successors share."""
    conv_size = max(0, kernel - 1) * (inner + 2 * groups * state)
    size = conv_size + state * inner
    return Cache(state_size=size, conv_size=conv_size, recurrence=kind) if size else Cache()


def unknown_keys(fields: Fields) -> list[str]:
    """Call it once all that is understood has been read."""
    suspects = filter(_BEARS_ON_CACHE.search, fields.unread())
    return [f"`{name[:60]}`" for name in suspects if not _HARMLESS.search(name)]


def bounded(
    caches: list[Cache], width: int, unknown: Sequence[str]
) -> tuple[list[Cache], tuple[str, ...]]:
    """A decoder's cache is never free: if none was found, each layer keeps all that it sees."""
    if not any(cache.heads * cache.key_size or cache.state_size for cache in caches):
        size = width or _WORST_WIDTH
        caches, unknown = [Cache(1, size, size)] * len(caches), ["its attention heads", *unknown]
    return caches, tuple(dict.fromkeys(unknown))


def sampling_of(fields: Fields) -> dict[str, float]:
    values = {name: fields.number(*spellings) for name, spellings in _SAMPLING_NAMES.items()}
    # GGUF stores float32, in which 0.6 is 0.6000000238.
    return {name: round(value, 6) for name, value in values.items() if value is not None}
