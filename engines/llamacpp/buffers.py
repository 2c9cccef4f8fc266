"""The buffers that llama.cpp allocates for given settings, and which layers go on which GPU."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace

from engines.fit import Room
from engines.model_info import Cache, ModelInfo
from engines.sizing import DRIVER_BYTES, MIB, pace_with, round_up

_PAGE_TOKENS = 256
_FLOAT_BYTES = 4
_PROJECTOR_SCRATCH_BYTES = 512 * MIB  # a margin: it depends on the largest image
# llama.cpp applies a window only in the families for which it has been written to. A GGUF file
# shows whether it has; weights that are yet to be converted are judged by their `model_type`.
_CONVERTED_WITH_WINDOWS = (
    "afmoe", "cohere2", "deepseek_v4", "exaone", "gemma", "gpt_oss", "laguna", "llama4", "mimo_v2",
    "olmo3", "step3p",
)  # fmt: skip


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
        draft = replace(self, info=self.info.draft or self.info, key_bytes=2, value_bytes=2)
        if self.mtp_tokens:
            return self.info.mtp_layers * max(map(draft._attention_bytes, self.info.caches))
        return draft.kv_bytes if self.info.draft else 0

    @property
    def checkpoint_bytes(self) -> int:
        """One copy, in RAM, of what a slot cannot roll back: its windows and its states."""
        size = 0
        for cache, count in self.info.caches.items():
            # The older build saves a window's whole cache, and the newer only what is in sight.
            tokens = self._window_tokens(cache, 1) if self._slides(cache) else 0
            size += count * (tokens * self._token_bytes(cache) + _state_bytes(cache))
        return size

    @property
    def companion_bytes(self) -> int:
        """The draft, the projector and the adapters, with their own buffers."""
        info = self.info
        size = info.loaded_bytes - info.weights_bytes
        if info.draft or self.mtp_tokens:
            size += self.draft_kv_bytes + self._compute_bytes(info.draft or info)
        return size + (_PROJECTOR_SCRATCH_BYTES if info.projector_bytes else 0)

    def _cache_bytes(self, cache: Cache) -> int:
        """Each slot has a recurrent state of its own, even in a shared cache."""
        # The state is kept after each token that the head guesses, to go back to.
        states = self.slots * (1 + self.mtp_tokens) * _state_bytes(cache)
        return states + self._attention_bytes(cache)

    def _attention_bytes(self, cache: Cache) -> int:
        # A model that compresses its context gives each slot a cache of its own regardless.
        shared = self.shared and not any(each.compression for each in self.info.caches)
        copies, sharers = (1, self.slots) if shared else (self.slots, 1)
        whole = round_up(self.context, _PAGE_TOKENS)
        tokens = self._window_tokens(cache, sharers) if self._slides(cache) else whole
        entries, entry_size = whole, cache.index_size
        if cache.compression:
            entries = round_up(-(-whole // cache.compression), _PAGE_TOKENS)
            entry_size += cache.key_size
        return copies * int(
            tokens * self._token_bytes(cache) + entries * entry_size * self.key_bytes
        )

    def _slides(self, cache: Cache) -> bool:
        applied = not self.info.converted or self.info.architecture.startswith(
            _CONVERTED_WITH_WINDOWS
        )
        return cache.window is not None and applied and not self.full_windows

    def _window_tokens(self, cache: Cache, slots: int) -> int:
        return round_up(min(self.context, (cache.window or 0) * slots + self.batch), _PAGE_TOKENS)

    def _token_bytes(self, cache: Cache) -> int:
        head_bytes = cache.key_size * self.key_bytes + cache.value_size * self.value_bytes
        return math.ceil(cache.heads * head_bytes)

    def _compute_bytes(self, info: ModelInfo) -> int:
        """The graph reuses one buffer, so this is its widest step, in floats for each token."""
        head = info.vocabulary + 2 * info.width if any(c.heads for c in info.caches) else 0
        head = head * (self.scored_tokens or self.batch) // self.batch
        feed_forward = 3 * info.feed_forward + 3 * info.width
        scores = 0 if self.flash_attention else info.heads * self.context + 4 * info.width
        mask = self.context * 3 // 2  # in 32 bits, and again in 16
        return self.batch * _FLOAT_BYTES * (max(head, feed_forward, scores) + mask)


def _state_bytes(cache: Cache) -> int:
    """Always float32. A compressor holds values and scores for the entries that it is making."""
    entry_size = cache.key_size + cache.index_size
    overlap = 4 if cache.index_size else 1  # two entries at a time, each twice as wide
    return (cache.state_size + 2 * overlap * cache.compression * entry_size) * _FLOAT_BYTES


@dataclass(frozen=True, kw_only=True)
class Offload:
    """llama.cpp counts the output head as one more layer, and fills the GPUs from that end."""

    counts: tuple[int, ...]
    """Layers on each GPU."""
    gpu_bytes: tuple[int, ...]
    cpu_moe_layers: int
    """The first so many layers leave their experts in RAM."""
    spilled_bytes: int
    spilled_kv_bytes: int
    pace: float


def overheads(buffers: Buffers, gpus: Sequence[Room]) -> list[int]:
    """What each GPU needs before it holds any layer."""
    sizes = [DRIVER_BYTES[room.device.kind] + buffers.compute_bytes for room in gpus]
    sizes[0] += buffers.companion_bytes
    return sizes


def offload(
    buffers: Buffers, gpus: Sequence[Room], most_layers: int, cpu_moe_layers: int | None
) -> Offload | None:
    """As many layers as fit, up to `most_layers`. `None` if a GPU lacks room for its overhead.

    With `cpu_moe_layers` unset, experts go to RAM before any whole layer does.
    """
    info, fixed = buffers.info, overheads(buffers, gpus)
    spare = [room.free_bytes - size for room, size in zip(gpus, fixed, strict=True)]
    if min(spare) < 0:
        return None
    weights = [*(layer.weights_bytes for layer in info.layers), info.output_bytes]
    experts = [*(layer.expert_bytes for layer in info.layers), 0]
    caches = [*buffers.layer_kv_bytes(), 0]
    whole = [size + cache for size, cache in zip(weights, caches, strict=True)]

    def assigned(moe_layers: int) -> list[list[int]]:
        lean = [size - part for size, part in zip(whole, experts[:moe_layers], strict=False)]
        return _assign([*lean, *whole[moe_layers:]][len(whole) - most_layers :], spare)

    if cpu_moe_layers is None:
        cpu_moe_layers = bisect_left(
            range(len(info.layers) if any(experts) else 0),
            True,
            key=lambda count: sum(map(len, assigned(count))) == most_layers,
        )
    shares = assigned(cpu_moe_layers)
    first = len(whole) - sum(map(len, shares))
    spilled = sum(weights[:first]) + sum(experts[first:cpu_moe_layers])
    idle = 1 - info.active_experts
    read = sum(weights) - idle * sum(experts)
    read_from_ram = spilled - idle * sum(experts[: max(first, cpu_moe_layers)])
    return Offload(
        counts=tuple(map(len, shares)),
        gpu_bytes=tuple(size + sum(share) for size, share in zip(fixed, shares, strict=True)),
        cpu_moe_layers=cpu_moe_layers,
        spilled_bytes=spilled,
        spilled_kv_bytes=sum(caches[:first]),
        pace=pace_with(read_from_ram, read),
    )


def _assign(layers: list[int], spare: Sequence[int]) -> list[list[int]]:
    """Give each GPU consecutive layers, from the end, in proportion to its room if all fit."""
    # A GPU wastes less than one layer of its share, so with this much all layers find a place.
    enough = sum(layers) + len(spare) * max(layers, default=0)
    shares: list[list[int]] = [[] for _ in spare]
    for share, room in zip(reversed(shares), reversed(spare), strict=True):
        room = min(room, -(-room * enough // max(1, sum(spare))))
        while layers and layers[-1] <= room:
            room -= layers[-1]
            share.append(layers.pop())
    return shares
