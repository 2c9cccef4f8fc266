"""The arithmetic, against load logs that others have published. docs/benchmarks.md cites them."""

from dataclasses import replace

import pytest

from engines.llamacpp import sizing as llamacpp
from engines.sizing import DRIVER_BYTES, GIB, MIB
from engines.vllm import sizing as vllm
from engines.vllm.pool import BlockPool
from tests.support.made_up import LLAMA_8B, LLAMA_70B, QWEN3_30B_A3B, TINY, Model

GLM_32B = Model(
    architecture="glm4", layers=61, width=6144, heads=48, kv_heads=2, feed_forward=23040,
    vocabulary=151552, context=32768,
)  # fmt: skip
DEEPSEEK_V3 = replace(
    TINY,
    architecture="deepseek2",
    layers=61,
    metadata={
        "attention.head_count": 128,
        "attention.key_length": 576,
        "attention.value_length": 512,
        "attention.key_length_mla": 192,
    },
)
GEMMA_4_12B = replace(
    TINY,
    architecture="gemma4",
    layers=48,
    metadata={
        "attention.head_count_kv": [8, 8, 8, 8, 8, 1] * 8,
        "attention.key_length": 512,
        "attention.value_length": 512,
        "attention.key_length_swa": 256,
        "attention.value_length_swa": 256,
        "attention.sliding_window": 1024,
        "attention.sliding_window_pattern": [True, True, True, True, True, False] * 8,
    },
)
HYBRID = replace(
    TINY,
    architecture="qwen35",
    layers=64,
    metadata={
        "full_attention_interval": 4,
        "ssm.inner_size": 6144,
        "ssm.state_size": 128,
        "ssm.group_count": 16,
        "ssm.conv_kernel": 4,
    },
)
MIXED_CACHE = ("-ctk", "iq4_nl", "-fa", "off")


@pytest.mark.parametrize(
    ("model", "settings", "mib"),
    [
        (LLAMA_8B, {"context": 16384}, 2048),
        (GLM_32B, {"context": 32768}, 1952),
        (QWEN3_30B_A3B, {"context": 16384}, 1536),
        (DEEPSEEK_V3, {"context": 16384}, 1098),
        (LLAMA_70B, {"context": 8192}, 2560),
        (LLAMA_8B, {"context": 2048, "slots": 4}, 1024),
        (LLAMA_8B, {"context": 1024, "args": MIXED_CACHE}, 18 + 64),
        (GEMMA_4_12B, {"context": 16384, "kv_cache": "q8_0"}, 136 + 255),
        # Its 16 layers of attention are not in the log; its recurrent state is.
        (HYBRID, {"context": 256, "slots": 3}, 448.875 + 16 * 3 * 256 * 512 / MIB),
    ],
)
def test_llamacpp_kv_is_exact(info_of, fit_on, model, settings, mib):
    fit = fit_on(llamacpp, info_of(model), 80, **{"slots": 1} | settings)
    assert fit.kv_bytes == mib * MIB


@pytest.mark.parametrize(
    ("model", "context", "args", "compute_mib"),
    [
        (LLAMA_8B, 16384, ("-ub", "1024"), 613.01),
        (GLM_32B, 32768, (), 353),
        (QWEN3_30B_A3B, 16384, ("-fa", "off"), 1080),
        (LLAMA_8B, 8192, ("-fa", "off"), 560),
        (LLAMA_70B, 8192, (), 240.01),
    ],
)
def test_llamacpp_compute_buffers_are_covered(info_of, fit_on, model, context, args, compute_mib):
    info = info_of(model)
    fit = fit_on(llamacpp, info, 80, context=context, slots=1, args=args)
    known = info.layer_bytes + info.output_bytes + fit.kv_bytes + DRIVER_BYTES["cuda"]
    assert compute_mib <= (fit.footprint["gpu0"] - known) / MIB <= 1.3 * compute_mib


@pytest.mark.parametrize(
    ("model", "shards", "tokens", "gib"),
    [(LLAMA_70B, 1, 1381 * 16, 6.74), (replace(QWEN3_30B_A3B, layers=94), 4, 178_880, 8.11)],
)
def test_vllm_kv_is_within_two_percent(info_of, model, shards, tokens, gib):
    caches = [layer.cache for layer in info_of(model, "fp8").layers]
    pool = BlockPool(caches=caches, element_bytes=2, in_flight_tokens=0, shards=shards)
    size = pool.request_bytes(tokens)
    assert size / GIB == pytest.approx(gib, rel=0.02)


@pytest.mark.parametrize(("cards", "left_gib"), [(1, 53.29), (2, 58.97)])
def test_what_vllm_has_left_for_kv_is_within_two_percent(info_of, fit_on, cards, left_gib):
    args = ("--gpu-memory-utilization", "0.9")
    fit = fit_on(vllm, info_of(LLAMA_8B, "bf16"), *[79.22] * cards, slots=256, args=args)
    assert fit.weights_bytes / GIB == pytest.approx(14.96, abs=0.01)
    assert fit.options["kv_cache_bytes"] / GIB == pytest.approx(left_gib, rel=0.02)
