"""The buffers that llama.cpp allocates, for given settings."""

from dataclasses import dataclass

from engines.model_info import Cache, ModelInfo
from engines.sizing import MIB, round_up
from engines.sizing.cache import Layout

_PAGE_TOKENS = 256
_FLOAT_BYTES = 4
_PROJECTOR_SCRATCH_BYTES = 512 * MIB  # a margin: it depends on the largest image


@dataclass(frozen=True, kw_only=True)
class Buffers:
    info: ModelInfo
    context: int
    slots: int
    batch: int
    key_bytes: float
    value_bytes: float
    flash_attention: bool = True
    full_windows: bool = False
    scored_tokens: int | None = None
    """How many of a batch's tokens have room for logits, if not all."""
    shared: bool = False
    """The slots share one context's worth of cache."""
    draft_tokens: int = 0
    """The most tokens that speculation guesses at once."""
    mtp_tokens: int = 0
    """Likewise, by the model's own head; zero if that is not used."""

    @property
    def total_context(self) -> int:
        """Unless it is shared, llama.cpp divides this among the slots, in whole pages."""
        return (1 if self.shared else self.slots) * round_up(self.context, _PAGE_TOKENS)

    @property
    def kv_bytes(self) -> int:
        return sum(self._cache_bytes(cache) * count for cache, count in self.info.caches.items())

    def layer_kv_bytes(self) -> list[int]:
        sizes = {cache: self._cache_bytes(cache) for cache in self.info.caches}
        return [sizes[layer.cache] for layer in self.info.layers]

    @property
    def compute_bytes(self) -> int:
        return self._compute_bytes(self.info)

    @property
    def staging_bytes(self) -> int:
        """RAM through which a batch's inputs and attention mask reach a GPU."""
        return self.batch * (self.context + 2 * self.info.width) * _FLOAT_BYTES

    @property
    def output_bytes(self) -> int:
        return self.slots * (1 + self.draft_tokens) * self.info.vocabulary * _FLOAT_BYTES

    @property
    def draft_kv_bytes(self) -> int:
        """A draft's cache stays at 16 bits, whatever the model's."""
        layout = Layout(2, 2, _PAGE_TOKENS, self._layout.window_slack)
        size = layout.request_bytes(self.info.draft, self.context)
        if self.mtp_tokens:
            widest = max(layout.layer_bytes(cache, self.context) for cache in self.info.caches)
            size += self.info.mtp_layers * widest
        return size * (1 if self.shared else self.slots)

    @property
    def companion_bytes(self) -> int:
        """The draft, the projector and the adapters, with their own buffers."""
        info = self.info
        size = info.loaded_bytes - info.weights_bytes
        if info.draft or self.mtp_tokens:
            size += self.draft_kv_bytes + self._compute_bytes(info.draft or info)
        return size + (_PROJECTOR_SCRATCH_BYTES if info.projector_bytes else 0)

    @property
    def _layout(self) -> Layout:
        slack = None if self.full_windows else self.batch
        return Layout(self.key_bytes, self.value_bytes, _PAGE_TOKENS, slack)

    def _cache_bytes(self, cache: Cache) -> int:
        """Each slot has a window and a recurrent state of its own, even in a shared cache."""
        layout, attention = self._layout, cache._replace(state_size=0)
        # The state is kept after each token that the head guesses, to go back to.
        states = self.slots * (1 + self.mtp_tokens) * layout.layer_bytes(cache, 0)
        if not self.shared:
            return states + self.slots * layout.layer_bytes(attention, self.context)
        windows = cache.window and cache.window * self.slots
        return states + layout.layer_bytes(attention._replace(window=windows), self.context)

    def _compute_bytes(self, info: ModelInfo) -> int:
        """The graph reuses one buffer, so this is its widest step, in floats for each token."""
        head = info.vocabulary + 2 * info.width if any(c.heads for c in info.caches) else 0
        head = head * (self.scored_tokens or self.batch) // self.batch
        feed_forward = 3 * info.feed_forward + 3 * info.width
        scores = 0 if self.flash_attention else info.heads * self.context + 4 * info.width
        mask = self.context * 3 // 2  # in 32 bits, and again in 16
        return self.batch * _FLOAT_BYTES * (max(head, feed_forward, scores) + mask)
