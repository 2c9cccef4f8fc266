"""Our figures against the libraries' own size calculations."""

import pytest

from engines.exllama.buffers import ExLlamaBuffers
from engines.sizing import MIB, Rung
from tests.support import configs
from tests.support.engine_sizes import ask_exllama

pytestmark = pytest.mark.full

BOTH = ("LLAMA_8B", "LLAMA_70B", "QWEN3_30B_A3B", "GEMMA_3_4B", "GEMMA_3_27B")
ONLY_V3 = ("QWEN3_5_27B", "GPT_OSS_20B", "NEMOTRON_H")
# Each is (context, slots, cache type, draft tokens).
SETTINGS = [(32768, 1, "fp16", 0), (8192, 4, "q8", 4), (3000, 2, "q6", 7), (8192, 1, "q4", 0)]
CASES = [
    (model, v3, *settings)
    for v3, models in ((False, BOTH), (True, BOTH + ONLY_V3))
    for model in models
    for settings in SETTINGS
]


@pytest.fixture(scope="module")
def figures(tmp_path_factory):
    place, asked = tmp_path_factory.mktemp("models"), []
    for model, v3, *rung, draft_tokens in CASES:
        info = configs.outline(place / model, getattr(configs, model))
        buffers = ExLlamaBuffers(info=info, rung=Rung(*rung), v3=v3, draft_tokens=draft_tokens)
        asked.append((place / model, buffers))
    pairs = zip(asked, ask_exllama(asked), strict=True)
    return dict(zip(CASES, ((ours, its) for (_, ours), its in pairs), strict=True))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_cache_and_scratch_are_never_below_the_librarys(figures, case):
    ours, its = figures[case]
    assert "error" not in its, its["error"]
    assert 1 <= ours.kv_bytes / its["cache_bytes"] <= 1.1
    if not ours.v3:
        assert 1 <= (ours.scratch_bytes - 448 * MIB) / its["scratch_bytes"] <= 1.1
