"""Embeddings and reranking, on the real engines that serve them."""

import math

import pytest

from engines.errors import ContextOverflow
from tests.support import real
from tests.support.launching import launch_of, started

pytestmark = pytest.mark.parametrize(
    "variant",
    [
        pytest.param(real.llamacpp_variant, id="llamacpp"),
        pytest.param(
            real.vllm_variant, id="vllm", marks=[pytest.mark.full, pytest.mark.timeout(3600)]
        ),
    ],
)
QUERY = "How do I bake bread?"
DOCUMENTS = ["The moon orbits the earth.", "To bake bread, knead the dough and put it in the oven."]


async def test_embeds_a_batch_in_order_and_never_truncates(variant, tmp_path):
    launch = launch_of(variant(weights=real.MINILM, context=256), tmp_path)
    async with started(launch) as instance:
        made = await instance.embed([QUERY, *DOCUMENTS, "cat " * 250, QUERY])
        by_ids = await instance.embed([[101, 4937, 102]])
        by_text = await instance.embed(["cat"])
        with pytest.raises(ContextOverflow) as overflow:
            await instance.embed([QUERY, "cat " * 300])
    query, moon, bread, _, again = made.vectors
    assert math.hypot(*query) == pytest.approx(1, abs=1e-3) and len(query) == 384
    assert math.dist(query, again) < 0.05 < math.dist(query, bread) < math.dist(query, moon)
    assert math.dist(by_ids.vectors[0], by_text.vectors[0]) < 0.05
    assert 280 < made.usage.prompt_tokens < 310
    assert overflow.value.context == 256


async def test_scores_documents_in_order_from_0_to_1(variant, tmp_path):
    launch = launch_of(variant(weights=real.RERANKER, context=256), tmp_path)
    async with started(launch) as instance:
        ranking = await instance.rerank(QUERY, DOCUMENTS)
    moon, bread = ranking.scores
    assert 0 <= moon < 0.001 and 0.999 < bread <= 1  # transformers gives 0.9996
    assert ranking.usage.prompt_tokens > 30
