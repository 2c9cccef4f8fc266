"""The arithmetic of KV caches."""

from dataclasses import dataclass

from engines.shape import Cache, Shape
from engines.sizing import round_up

_STATE_BYTES = 4  # recurrent state is float32, whatever the cache's precision


@dataclass(frozen=True)
class Layout:
    """How an engine stores a cache."""

    key_bytes: float
    value_bytes: float
    """Per element, with a quantised block's scales spread over it."""
    page_tokens: int
    window_slack: int | None = None
    """Tokens kept beyond a sliding window. `None` if such layers keep the whole context."""
    shards: int = 1
    """GPUs that share out the heads. Sizes are for one of them."""

    def layer_bytes(self, cache: Cache, tokens: int) -> int:
        if cache.window is not None and self.window_slack is not None:
            tokens = min(tokens, cache.window + self.window_slack)
        heads = -(-cache.heads // self.shards)
        per_head = cache.key_size * self.key_bytes + cache.value_size * self.value_bytes
        state_bytes = cache.state_size * _STATE_BYTES // self.shards
        return int(round_up(tokens, self.page_tokens) * heads * per_head) + state_bytes

    def request_bytes(self, shape: Shape | None, tokens: int) -> int:
        """What one request of this length holds, over all layers."""
        caches = shape.caches if shape else {}
        return sum(self.layer_bytes(cache, tokens) * count for cache, count in caches.items())
