"""What a server says about itself, in its list of models and on its Prometheus page."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from engines.http.client import HttpClient
from engines.messages import EngineMetrics

_MEANINGS = {
    b"vllm:num_requests_running": "running",
    b"vllm:num_requests_waiting": "waiting",
    b"vllm:kv_cache_usage_perc": "kv",  # From 0 to 1, despite the name.
    b"vllm:gpu_cache_usage_perc": "kv",  # Before 0.10.
    b"vllm:prompt_tokens_total": "steps",
    b"vllm:generation_tokens_total": "steps",
    b"llamacpp:n_decode_total": "steps",
    b"llamacpp:requests_processing": "running",
    b"llamacpp:requests_deferred": "waiting",
    b"llamacpp:kv_cache_usage_ratio": "kv",  # Until mid-2025.
}
# vLLM's page is 60 kB of histograms, which a full parser would take milliseconds to read.
_SAMPLE = re.compile(
    rb"\n(%b)(?:\{.*\})?[ \t]+([-+]?\d+\.?\d*(?:[eE][-+]?\d+)?)" % b"|".join(_MEANINGS)
)


@dataclass(frozen=True)
class Listing:
    names: tuple[str, ...]
    owner: str | None = None
    """Most servers give their own name here."""
    context: int | None = None

    def context_within(self, planned: int | None) -> int | None:
        """Tokens per request. If the server has rounded its context up, the plan still holds."""
        return min(filter(None, (self.context, planned)), default=None)


async def read_listing(client: HttpClient, model: str) -> Listing:
    data = (await client.look_up("models")).get("data")
    entries = [e for e in data if isinstance(e, dict)] if isinstance(data, list) else []
    names = tuple(str(entry.get("id")) for entry in entries)
    if not entries:
        return Listing(names)
    entry = entries[names.index(model) if model in names else 0]
    is_ours = model in names or len(names) == 1
    return Listing(names, str(entry.get("owned_by")), _context(entry) if is_ours else None)


def _context(entry: dict[str, Any]) -> int | None:
    meta = entry.get("meta")
    stated = (
        entry.get("max_model_len"),  # vLLM
        meta.get("n_ctx") if isinstance(meta, dict) else None,  # llama-server
        entry.get("context_length"),
    )
    return next((value for value in stated if isinstance(value, int) and value > 0), None)


def read_metrics(page: bytes) -> EngineMetrics | None:
    """`None` if the page has no figures that we know. Series with different labels are combined."""
    found: defaultdict[str, list[float]] = defaultdict(list)
    for name, text in _SAMPLE.findall(b"\n" + page):
        if math.isfinite(value := float(text)):
            found[_MEANINGS[name]].append(max(value, 0.0))
    if not found:
        return None
    return EngineMetrics(
        running=sum(map(round, found["running"])),
        waiting=sum(map(round, found["waiting"])),
        kv_usage=min(max(found["kv"]), 1.0) if found["kv"] else None,
        # vLLM counts a prompt only once it is read, but each piece of one takes more of its cache.
        steps=sum(found["steps"]) + sum(found["kv"]) if found["steps"] else None,
    )
