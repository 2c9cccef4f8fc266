"""How vLLM lays out its cache, and so how much of it a request needs.

The pool is made of equal blocks. Layers of one kind are gathered into groups of equal size, and a
block holds one page for each layer of a group. So pages are padded to the largest kind's, and each
kind's layers to a whole number of groups. `make test-full` compares all this with vLLM's own.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from engines.model_info import Cache, Recurrence
from engines.sizing import round_up

_BLOCK_TOKENS = 16
_MLA_BLOCK_TOKENS = 64
_HYBRID_MLA_BLOCK_TOKENS = 128
_INDEX_SCALE_BYTES = 4  # An indexer's keys are always FP8.
_SPARSE_FP8_EXTRA_BYTES = 80  # scales, and 64 rotary elements that stay at 16 bits

# A model that compresses its context has a layout of its own, always in FP8.
_COMPRESSED_BLOCK_TOKENS = 256
_COMPRESSED_EXTRA_BYTES = 72
_COMPRESSED_PAGE_STEP = 576


@dataclass(frozen=True, kw_only=True)
class BlockPool:
    """Sizes are for the fullest device."""

    caches: Sequence[Cache]
    """Of every layer, in order."""
    element_bytes: int
    float_bytes: int = 2
    state_bytes: int = 4
    """For an element of a recurrent state's matrix. KDA's is always float32."""
    block_tokens: int | None = None
    """If it is not left to the attention back end."""
    in_flight_tokens: int
    """Those being computed at once, which a window holds beyond its own length."""
    full_windows: bool = False
    caches_prefixes: bool = True
    draft_tokens: int = 0
    shards: int = 1
    stages: int = 1

    def least_bytes(self, tokens: int, slots: int = 1) -> int:
        """The smallest pool with which vLLM starts. It keeps one block back."""
        blocks = self._blocks(tokens, peak=True) + 1
        if any(cache.state_size for cache in self._groups):
            blocks = max(blocks, slots)  # CUDA graphs need a state for each slot.
        return blocks * self._block_bytes

    def request_bytes(self, tokens: int) -> int:
        """The most that a request takes, which is while its prompt is read."""
        return self._blocks(tokens, peak=True) * self._block_bytes

    def held_bytes(self, tokens: int) -> int:
        """What a request holds while it generates."""
        return self._blocks(tokens, peak=False) * self._block_bytes

    def _blocks(self, tokens: int, *, peak: bool) -> int:
        in_flight = self.in_flight_tokens if peak else 0
        if self._compresses:
            return self._compressed_blocks(tokens, in_flight)
        if len(self._groups) == 1 and not any(c.window or c.state_size for c in self._groups):
            return -(-tokens // self._tokens_per_block)
        blocks = 0
        for cache, groups in self._groups.items():
            if cache.state_size:
                # To cache prefixes, it keeps the state before a step
                # too, and for most kinds a checkpoint.
                checkpoints = cache.recurrence in (Recurrence.MAMBA, Recurrence.KDA)
                earlier = 1 + checkpoints if peak and self.caches_prefixes else 0
                blocks += len(groups) * (1 + self.draft_tokens + earlier)
                continue
            # A smaller kind of page holds more tokens if it divides the largest, or else is padded.
            times, rest = divmod(
                self._page_bytes, self._tokens_per_block * self._token_bytes(cache)
            )
            size = self._tokens_per_block * (1 if rest else times)
            blocks += len(groups) * _span(tokens, cache.window, in_flight, size)
        return blocks

    @cached_property
    def _kinds(self) -> list[tuple[int, Cache]]:
        """Each layer's number and kind. One with both attention and a state is there twice."""
        kinds = []
        for number, cache in enumerate(self.caches):
            if cache.heads * cache.key_size:
                window = None if self.full_windows and not cache.compression else cache.window
                attention = cache._replace(
                    window=window, state_size=0, conv_size=0, recurrence=None
                )
                kinds.append((number, attention))
            if cache.state_size:
                state = cache._replace(heads=0, window=None, index_size=0)
                kinds.append((number, state))
        return kinds

    @cached_property
    def _groups(self) -> dict[Cache, list[list[int]]]:
        """The numbers of the layers in each kind's groups."""
        numbers: dict[Cache, list[int]] = {}
        for number, kind in self._kinds:
            numbers.setdefault(kind, []).append(number)
        if self._is_plain:
            return {Cache(): [[number for number, _ in self._kinds]]}
        fewest, most = min(map(len, numbers.values())), max(map(len, numbers.values()))
        size = most if most < 1.5 * fewest else fewest
        counts = {kind: -(-len(layers) // size) for kind, layers in numbers.items()}
        return {kind: [numbers[kind][i::n] for i in range(n)] for kind, n in counts.items()}

    @cached_property
    def _is_plain(self) -> bool:
        """If all layers keep every token, they are one group, and no page is padded."""
        return not any(kind.window or kind.state_size for _, kind in self._kinds)

    @cached_property
    def _compresses(self) -> bool:
        return any(cache.compression for cache in self.caches)

    @cached_property
    def _block_bytes(self) -> int:
        if self._is_plain or self._compresses:
            sizes = Counter[int]()
            for number, kind in self._kinds:
                plain_bytes = self._tokens_per_block * self._token_bytes(kind)
                sizes[self._stage(number)] += (
                    _compressed_bytes(kind) if self._compresses else plain_bytes
                )
            return max(sizes.values(), default=0)
        groups = (group for groups in self._groups.values() for group in groups)
        return self._page_bytes * max(max(Counter(map(self._stage, g)).values()) for g in groups)

    @cached_property
    def _page_bytes(self) -> int:
        return self._tokens_per_block * self._widest_token_bytes or self._state_page_bytes

    @cached_property
    def _tokens_per_block(self) -> int:
        """Beside recurrent layers, enough for a page of attention to be as large as a state."""
        latent = any(kind.heads and not kind.value_size for _, kind in self._kinds)
        step = self.block_tokens or (_MLA_BLOCK_TOKENS if latent else _BLOCK_TOKENS)
        if not (self._state_page_bytes and self._widest_token_bytes):
            return step
        step = max(step, _HYBRID_MLA_BLOCK_TOKENS) if latent else step
        return round_up(-(-self._state_page_bytes // self._widest_token_bytes), step)

    @cached_property
    def _widest_token_bytes(self) -> int:
        return max(map(self._token_bytes, {kind for _, kind in self._kinds}), default=0)

    @cached_property
    def _state_page_bytes(self) -> int:
        # The convolution keeps one more input for each drafted token. It usually keeps three.
        conv_bytes = self.float_bytes * (3 + self.draft_tokens) / 3
        sizes = (
            cache.conv_size * conv_bytes
            + (cache.state_size - cache.conv_size)
            * (4 if cache.recurrence is Recurrence.KDA else self.state_bytes)
            for cache in set(self.caches)
        )
        return -int(-max(sizes, default=0) // self.shards)

    def _token_bytes(self, cache: Cache) -> int:
        # Every shard keeps all of a latent cache.
        heads = -(-cache.heads // self.shards) if cache.value_size else cache.heads
        size = heads * (cache.key_size + cache.value_size) * self.element_bytes
        if cache.index_size:
            size += cache.index_size * (self.float_bytes if cache.value_size else 1)
            size += _INDEX_SCALE_BYTES + _SPARSE_FP8_EXTRA_BYTES * (self.element_bytes == 1)
        return size

    def _stage(self, number: int) -> int:
        """Layers that do not divide evenly go one each to the stages just before the last."""
        each, rest = divmod(len(self.caches), self.stages)
        for stage in range(self.stages):
            number -= each + (self.stages - 1 - rest <= stage < self.stages - 1)
            if number < 0:
                break
        return stage

    def _compressed_blocks(self, tokens: int, in_flight: int) -> int:
        """The compressed entries, the windows, and for each ratio what its compressor holds."""
        windows = [kind for _, kind in self._kinds]
        window_bytes = sum(_entries_bytes(_MLA_BLOCK_TOKENS, kind.key_size) for kind in windows)
        window_groups = -(-window_bytes // sum(map(_compressed_bytes, windows)))
        blocks = -(-tokens // _COMPRESSED_BLOCK_TOKENS)
        blocks += window_groups * _span(tokens, windows[0].window, in_flight, _MLA_BLOCK_TOKENS)
        for ratio in {kind.compression for kind in windows} - {0}:
            window, size = (2 * ratio, 4) if ratio <= 4 else (ratio, 8)
            blocks += _span(tokens, window, in_flight, size)
        return blocks


def _span(tokens: int, window: int | None, in_flight: int, block_tokens: int) -> int:
    """The blocks that a request's tokens lie in. A window need not begin where a block does."""
    if window is None:
        return -(-tokens // block_tokens)
    return -(-min(tokens, window - 1 + in_flight) // block_tokens) + 1


def _compressed_bytes(cache: Cache) -> int:
    """One layer's part of a block."""
    if not cache.compression:
        return 0
    entries = -(-_COMPRESSED_BLOCK_TOKENS // cache.compression)
    index_bytes = entries * (cache.index_size + _INDEX_SCALE_BYTES) if cache.index_size else 0
    return _entries_bytes(entries, cache.key_size) + round_up(index_bytes, _COMPRESSED_PAGE_STEP)


def _entries_bytes(entries: int, size: int) -> int:
    return round_up(entries * (size + _COMPRESSED_EXTRA_BYTES), _COMPRESSED_PAGE_STEP)
