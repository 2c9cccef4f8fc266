"""The cache and scratch that ExLlamaV2 and V3 allocate for given settings.

`make test-full` compares them with the libraries' own size calculations.
"""

import math
from dataclasses import dataclass

from engines.model_info import Cache, ModelInfo, Recurrence
from engines.sizing import MIB, Rung, round_up

PAGE_TOKENS = 256
CACHE_TYPES = {
    "fp16": (2, 2),
    "q8": (34 / 32, 34 / 32),
    "q6": (34 / 32, 18 / 32),
    "q4": (18 / 32, 18 / 32),
}
"""Bytes for an element of a key and of a value. Each block of 32 carries a 16-bit scale."""

_CHUNK_TOKENS = 2048  # the libraries' default for reading a prompt
_ROTARY_SIZE = 64  # the part of a latent vector that is never quantised
_V2_MOST_DEQUANTISED = 512 * MIB  # elements
_V2_LOADING_BYTES = 448 * MIB  # two reserves that it holds until the last layer is loaded
_V3_WINDOW_SLACK = 512
# Where V3 keeps only a window for sliding layers. In other families, and in V2, they keep it all.
_V3_WINDOWS = (
    "afmoe", "deepseek_v4", "gemma4", "gpt_oss", "laguna", "mimo_v2", "muse_glimmer", "spark2_5",
    "step3p",
)  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class ExLlamaBuffers:
    info: ModelInfo
    rung: Rung
    v3: bool
    draft_tokens: int = 0
    mtp: bool = False

    @property
    def tokens(self) -> int:
        """A job works a little past its end, so the worker adds a page, or one for each slot."""
        spare_pages = self.rung.slots if self.draft_tokens else 1
        return (
            self.rung.slots * round_up(self.rung.context, PAGE_TOKENS) + spare_pages * PAGE_TOKENS
        )

    @property
    def kv_bytes(self) -> int:
        size = sum(
            count
            * (self._paged_bytes(model, cache) + self._slot_bytes(model, cache) * self.rung.slots)
            for model in filter(None, (self.info, self.info.draft))
            for cache, count in model.caches.items()
        )
        if self.mtp:
            size += self.info.mtp_layers * max(
                self._paged_bytes(self.info, c) for c in self.info.caches
            )
        return size

    @property
    def has_states(self) -> bool:
        return any(self._slot_bytes(self.info, cache) for cache in self.info.caches)

    @property
    def scratch_bytes(self) -> int:
        """On each GPU: a chunk's activations, a matrix at 16 bits, and a layer's cache likewise."""
        info = self.info
        activations = _CHUNK_TOKENS * (2 * info.feed_forward + 4 * info.width)
        size = 2 * (activations + info.width * info.feed_forward)
        if not self.v3:
            # Its scratch is sized for the largest matrix, which is usually the output head.
            size = max(size, 2 * min(info.width * info.vocabulary, _V2_MOST_DEQUANTISED))
            size += _V2_LOADING_BYTES
        if self.rung.cache_type != "fp16":
            for model in filter(None, (info, info.draft)):
                paged = (cache for cache in model.caches if not self._slides(model, cache))
                size += 2 * self.tokens * max((c.heads * 2 * c.key_size for c in paged), default=0)
        return size

    def _paged_bytes(self, model: ModelInfo, cache: Cache) -> int:
        if self._slides(model, cache) and not cache.compression:
            return 0
        key_bytes, value_bytes = CACHE_TYPES[self.rung.cache_type]
        # Values are padded to the size of keys.
        head_bytes = max(cache.key_size, cache.value_size) * (key_bytes + value_bytes)
        if not cache.value_size:
            head_bytes = (cache.key_size - _ROTARY_SIZE) * key_bytes + 2 * _ROTARY_SIZE
        entries = self.tokens // (cache.compression or 1)
        return math.ceil(entries * (cache.heads * head_bytes + 2 * cache.index_size))

    def _slot_bytes(self, model: ModelInfo, cache: Cache) -> int:
        """What each slot has to itself, which is never quantised."""
        # Two matrices, to go back after a rejected draft, and the drafted tokens' inputs.
        matrix_bytes = 4 if cache.recurrence is Recurrence.MAMBA else 2
        size = 2 * (cache.state_size - cache.conv_size) * matrix_bytes
        size += 2 * cache.conv_size * (2 + self.draft_tokens)
        if self._slides(model, cache):
            tokens = round_up((cache.window or 0) + _V3_WINDOW_SLACK, PAGE_TOKENS)
            size += 2 * tokens * cache.heads * cache.key_size * (2 if cache.value_size else 1)
        if cache.compression:
            # A page of the compressor's inputs. With an indexer, entries overlap and are kept too.
            rows = PAGE_TOKENS + cache.compression * (2 if cache.index_size else 1)
            size += rows * (cache.key_size + cache.index_size) * (16 if cache.index_size else 4)
        return size

    def _slides(self, model: ModelInfo, cache: Cache) -> bool:
        return self.v3 and bool(cache.window) and model.architecture.startswith(_V3_WINDOWS)
