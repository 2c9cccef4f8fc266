"""Our plans, put through vLLM's own argument parser, configuration and cache check."""

import pytest

from engines.headers import read_model_info
from engines.progress import Progress
from engines.weights import locate
from tests.support import configs, real
from tests.support.configs import COMPRESSED, FOUR_BITS, outline
from tests.support.engine_sizes import (
    A100,
    H100,
    RTX_3060,
    RTX_3090,
    RTX_4090,
    ask_vllm,
    vllm_launch,
)

pytestmark = pytest.mark.full

MODELS = {
    "llama-8b": configs.LLAMA_8B,
    "llama-8b-awq": configs.LLAMA_8B | FOUR_BITS,
    "llama-70b-awq": configs.LLAMA_70B | FOUR_BITS,
    "gemma-27b": configs.GEMMA_3_27B,
    "gemma-27b-4bit": configs.GEMMA_3_27B | COMPRESSED,
    "qwen3-30b-a3b": configs.QWEN3_30B_A3B,
    "qwen3-30b-a3b-awq": configs.QWEN3_30B_A3B | FOUR_BITS,
    "qwen3.5-27b": configs.QWEN3_5_27B,
    "qwen3.5-27b-awq": configs.QWEN3_5_27B | FOUR_BITS,
    "gpt-oss-20b": configs.GPT_OSS_20B,
    "nemotron-h": configs.NEMOTRON_H,
    "puzzling": configs.GEMMA_3_27B | COMPRESSED,
}
MODELS["puzzling"] |= {"text_config": MODELS["puzzling"]["text_config"] | {"kv_mystery": 2}}
MACHINES = {
    "12": (RTX_3060, 1, {}),
    "24": (RTX_4090, 1, {}),
    "2x24": (RTX_3090, 2, {}),
    "80": (H100, 1, {}),
}
# Each is (model, card, how many, settings).
OTHERS = {
    "a100": ("gemma-27b", A100, 1, {}),
    "four cards": ("llama-70b-awq", H100, 4, {}),
    "pipeline": ("gemma-27b-4bit", RTX_3090, 3, {}),
    "hybrid pipeline": ("qwen3.5-27b-awq", RTX_3090, 3, {}),
    "narrow experts": ("qwen3-30b-a3b-awq", RTX_3060, 4, {}),
    "fp8 cache": ("gemma-27b-4bit", RTX_4090, 1, {"kv_cache": "fp8"}),
    "beside a desktop": ("gemma-27b-4bit", RTX_4090, 1, {"free_gib": 22.6}),
    "many slots": ("qwen3.5-27b-awq", RTX_4090, 1, {"slots": 60}),
    "short": ("gemma-27b-4bit", RTX_4090, 1, {"context": 3000, "slots": 1}),
    "less free": ("llama-8b-awq", RTX_3060, 1, {"context": 2048, "free_gib": 9.3}),
    "a little less free": ("llama-8b-awq", RTX_3060, 1, {"context": 2048, "free_gib": 9.2}),
}
CASES = OTHERS | {
    f"{model} on {name}": (model, *machine)
    for model in MODELS
    for name, machine in MACHINES.items()
}
TOO_LARGE = {
    *(f"{model} on 12" for model in MODELS if model not in ("llama-8b-awq", "nemotron-h")),
    *(f"{m} on {n}" for m in ("gemma-27b", "qwen3-30b-a3b", "qwen3.5-27b") for n in ("24", "2x24")),
    "llama-70b-awq on 24",
}
ACCEPTED = sorted(CASES.keys() - TOO_LARGE)


@pytest.fixture(scope="module")
def launches(tmp_path_factory):
    place = tmp_path_factory.mktemp("models")
    infos = {name: outline(place / name, config) for name, config in MODELS.items()}
    return {
        name: vllm_launch(place / model, infos[model], card, count, **settings)
        for name, (model, card, count, settings) in CASES.items()
    } | {
        "embedder": vllm_launch(
            locate(real.MINILM).fetch(Progress()), read_model_info(locate(real.MINILM)), H100
        )
    }


@pytest.fixture(scope="module")
def verdicts(launches):
    accepted = {name: launch for name, launch in launches.items() if launch}
    return dict(zip(accepted, ask_vllm(accepted.values()), strict=True))


def test_only_what_is_too_large_is_refused(launches):
    assert {name for name, launch in launches.items() if not launch} == TOO_LARGE


@pytest.mark.parametrize("case", ACCEPTED)
def test_vllm_accepts_the_plan_and_needs_what_it_says(launches, verdicts, case):
    fit, verdict = launches[case].fit, verdicts[case]
    assert "error" not in verdict, verdict["error"]
    assert verdict["context"] >= fit.context
    cards = len(fit.devices)
    # These weights are estimated, where real ones are read from their headers.
    assert fit.weights_bytes / cards > 0.97 * verdict["weights_bytes"]
    if not launches[case].info.unknown:
        assert 1 <= fit.request_kv_bytes / cards / verdict["least_bytes"] <= 1.1


def test_an_embedder_gets_its_whole_trained_length(verdicts):
    assert verdicts["embedder"] == {"context": 512}


def test_a_little_less_free_memory_does_not_make_it_compile_again(launches, verdicts):
    assert launches["less free"].fit.slots < 64
    assert verdicts["less free"]["compile_key"] == verdicts["a little less free"]["compile_key"]
