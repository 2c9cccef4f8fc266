"""The arithmetic of KV caches."""

from collections.abc import Collection
from dataclasses import dataclass

from engines.errors import BadSpec
from engines.model_info import Cache, ModelInfo
from engines.sizing import round_up
from engines.spec import Spec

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

    def request_bytes(self, info: ModelInfo | None, tokens: int) -> int:
        """What one request of this length holds, over all layers."""
        caches = info.caches if info else {}
        return sum(self.layer_bytes(cache, tokens) * count for cache, count in caches.items())


def require_cache_type(spec: Spec, known: Collection[str]) -> None:
    if spec.kv_cache not in (None, *known):
        raise BadSpec(
            f"{spec.engine} has no `kv_cache` of {spec.kv_cache}. Use one of {', '.join(known)}."
        )
