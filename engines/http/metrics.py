"""An engine's load, from its Prometheus page."""

import math
import re
from collections import defaultdict

from engines.messages import EngineMetrics

_MEANINGS = {
    b"vllm:num_requests_running": "running",
    b"vllm:num_requests_waiting": "waiting",
    b"vllm:kv_cache_usage_perc": "kv",  # From 0 to 1, despite the name.
    b"vllm:gpu_cache_usage_perc": "kv",  # Before 0.10.
    b"llamacpp:requests_processing": "running",
    b"llamacpp:requests_deferred": "waiting",
    b"llamacpp:kv_cache_usage_ratio": "kv",  # Until mid-2025.
    b"worker:requests_running": "running",
    b"worker:requests_waiting": "waiting",
    b"worker:kv_cache_usage_ratio": "kv",
}
# vLLM's page is 60 kB of histograms, which a full parser would take milliseconds to read.
_SAMPLE = re.compile(
    rb"\n(%b)(?:\{.*\})?[ \t]+([-+]?\d+\.?\d*(?:[eE][-+]?\d+)?)" % b"|".join(_MEANINGS)
)


def read_metrics(page: bytes) -> EngineMetrics | None:
    """`None` if the page has no figures that we know. Labelled series are one engine's parts."""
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
    )
