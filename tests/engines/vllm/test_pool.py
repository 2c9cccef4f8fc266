"""Figures that vLLM 0.32 gave. test_own_checks.py asks it afresh."""

import pytest

from engines.sizing import MIB
from tests.support import configs
from tests.support.configs import outline
from tests.support.engine_sizes import H100, RTX_3090, RTX_4090, vllm_launch


@pytest.mark.parametrize(
    ("config", "mib"),
    [
        (configs.LLAMA_8B, 4098),
        (configs.GEMMA_3_27B, 10728.75),
        (configs.QWEN3_5_27B, 2401),
        (configs.GPT_OSS_20B, 1155.75),
        (configs.DEEPSEEK_V3_2, 4 * (73728 + 8448) * 513 / MIB),
    ],
    ids=["plain", "windows", "recurrent", "short windows", "latent with an indexer"],
)
def test_one_request_needs_what_vllm_says(tmp_path, config, mib):
    fit = vllm_launch(tmp_path, outline(tmp_path, config), H100).fit
    assert (fit.context, fit.request_kv_bytes) == (32768, mib * MIB)


def test_gemma_3_at_four_bits_gets_the_cache_that_vllm_asks_for_on_a_4090(tmp_path):
    info = outline(tmp_path, configs.GEMMA_3_27B | configs.COMPRESSED)
    fit = vllm_launch(tmp_path, info, RTX_4090).fit
    assert fit.context >= 16384
    assert fit.kv_bytes >= fit.request_kv_bytes


def test_a_70b_at_four_bits_fits_on_two_3090s(tmp_path):
    info = outline(tmp_path, configs.LLAMA_70B | configs.FOUR_BITS)
    assert vllm_launch(tmp_path, info, RTX_3090, 2).fit.options["tensor_parallel"] == 2


def test_a_hybrid_has_a_state_for_every_slot_that_the_user_asks_for(tmp_path):
    info = outline(tmp_path, configs.QWEN3_5_27B | configs.FOUR_BITS)
    assert vllm_launch(tmp_path, info, RTX_4090, slots=60).fit.kv_bytes >= 60 * 49 * MIB
    assert vllm_launch(tmp_path, info, RTX_4090, slots=256) is None
