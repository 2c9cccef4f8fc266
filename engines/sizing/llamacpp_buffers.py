"""The buffers that llama.cpp allocates, for given settings."""

from dataclasses import dataclass

from engines.shape import Shape
from engines.sizing import MIB, round_up
from engines.sizing.cache import Layout

_PAGE_TOKENS = 256
_FLOAT_BYTES = 4
_PROJECTOR_SCRATCH_BYTES = 512 * MIB  # a margin: it depends on the largest image


@dataclass(frozen=True, kw_only=True)
class Buffers:
    shape: Shape
    context: int
    slots: int
    batch: int
    key_bytes: float
    value_bytes: float
    flash_attention: bool = True
    full_windows: bool = False

    @property
    def total_context(self) -> int:
        """llama.cpp divides this among the slots, each share a whole number of pages."""
        return self.slots * round_up(self.context, _PAGE_TOKENS)

    @property
    def kv_bytes(self) -> int:
        return self.slots * self._layout.request_bytes(self.shape, self.context)

    def layer_kv_bytes(self) -> list[int]:
        layout = self._layout
        sizes = {cache: layout.layer_bytes(cache, self.context) for cache in self.shape.caches}
        return [self.slots * sizes[layer.cache] for layer in self.shape.layers]

    @property
    def compute_bytes(self) -> int:
        return self._compute_bytes(self.shape)

    @property
    def staging_bytes(self) -> int:
        """RAM through which a batch's inputs and attention mask reach a GPU."""
        return self.batch * (self.context + 2 * self.shape.width) * _FLOAT_BYTES

    @property
    def output_bytes(self) -> int:
        return self.slots * self.shape.vocabulary * _FLOAT_BYTES

    @property
    def draft_kv_bytes(self) -> int:
        """A draft's cache stays at 16 bits, whatever the model's."""
        layout = Layout(2, 2, _PAGE_TOKENS, self._layout.window_slack)
        return self.slots * layout.request_bytes(self.shape.draft, self.context)

    @property
    def companion_bytes(self) -> int:
        """The draft, the projector and the adapters, with their own buffers."""
        shape = self.shape
        size = shape.loaded_bytes - shape.weights_bytes
        if shape.draft:
            size += self.draft_kv_bytes + self._compute_bytes(shape.draft)
        return size + (_PROJECTOR_SCRATCH_BYTES if shape.projector_bytes else 0)

    @property
    def _layout(self) -> Layout:
        slack = None if self.full_windows else self.batch
        return Layout(self.key_bytes, self.value_bytes, _PAGE_TOKENS, slack)

    def _compute_bytes(self, shape: Shape) -> int:
        """The graph reuses one buffer, so this is its widest step, in floats for each token."""
        head = shape.vocabulary + 2 * shape.width if any(c.heads for c in shape.caches) else 0
        feed_forward = 3 * shape.feed_forward + 3 * shape.width
        scores = 0 if self.flash_attention else shape.heads * self.context + 4 * shape.width
        mask = self.context * 3 // 2  # in 32 bits, and again in 16
        return self.batch * _FLOAT_BYTES * (max(head, feed_forward, scores) + mask)
