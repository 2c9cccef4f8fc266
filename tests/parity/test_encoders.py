"""Embeddings and reranking, on real llama.cpp."""

import math

import openai
import pytest

from tests.support import real
from tests.support.gateway import running_gateway

TEXTS = ["A cat sleeps on the sofa.", "The stock market fell.", "A kitten naps on the couch."]


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    models = {
        name: {"variants": {"lean": real.llamacpp_variant(weights=str(weights), context=512)}}
        for name, weights in (("emb", real.minilm_gguf()), ("rank", real.reranker_gguf()))
    }
    with running_gateway(tmp_path_factory.mktemp("encoders"), {"models": models}) as gateway:
        yield gateway


def embed(encoders, texts, **fields):
    reply = encoders.openai.embeddings.create(model="emb", input=texts, **fields)
    openai.types.CreateEmbeddingResponse.model_validate(reply.to_dict())
    assert reply.usage.prompt_tokens > 0
    return [item.embedding for item in reply.data]


def test_a_batch_keeps_its_order_and_its_meaning(encoders):
    cat, market, kitten = embed(encoders, TEXTS)
    assert len(cat) == 384
    assert math.hypot(*cat) == pytest.approx(1, abs=1e-3)
    assert math.dist(cat, kitten) < 0.8 * math.dist(cat, market)


def test_base64_floats_and_fewer_dimensions_agree(encoders):
    [unpacked] = embed(encoders, TEXTS[0])
    [floats] = embed(encoders, TEXTS[0], encoding_format="float")
    [short] = embed(encoders, TEXTS[0], dimensions=8)
    assert unpacked == pytest.approx(floats, abs=1e-6)
    assert short == pytest.approx([x / math.hypot(*floats[:8]) for x in floats[:8]], abs=1e-5)


def test_an_input_too_long_is_refused_and_not_truncated(encoders):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 512"):
        embed(encoders, "cat " * 600)


def test_the_document_that_answers_comes_first(encoders):
    documents = ["Bananas are yellow.", "Paris is the capital of France.", "Oslo is cold."]
    body = {"model": "rank", "query": "What is the capital of France?", "documents": documents}
    best, *rest = encoders.http.post("/v1/rerank", json=body).json()["results"]
    assert (best["index"], best["document"]["text"]) == (1, documents[1])
    assert all(0 <= each["relevance_score"] < best["relevance_score"] <= 1 for each in rest)


def test_an_empty_text_does_not_fail_its_batch(encoders):
    cat, nothing = embed(encoders, [TEXTS[0], ""])
    assert cat == pytest.approx(embed(encoders, TEXTS[0])[0], abs=0.01)
    assert math.hypot(*nothing) == pytest.approx(1, abs=1e-3)


def test_a_model_at_its_trained_length_is_not_told_to_raise_its_context(encoders):
    refusal = encoders.http.post("/embeddings", json={"input": "cat " * 600}).text
    assert "truncate" in refusal
    assert "`context`" not in refusal


def test_a_text_that_is_cut_gives_the_vector_of_what_is_left(encoders):
    text = "cat " * 14 + "car " * 600 + "sun " * 14
    for side, left in (("right", "cat " * 14), ("left", "sun " * 14)):
        asked = {"truncate_prompt_tokens": 16, "truncation_side": side}
        [cut] = embed(encoders, text, extra_body=asked)
        assert math.dist(cut, *embed(encoders, left)) < 0.3
    whole = encoders.http.post("/embeddings", json={"input": text, "truncate": True}).json()
    assert 510 <= whole["usage"]["prompt_tokens"] <= 512


@pytest.mark.parametrize(
    ("asked", "tokens"), [({"truncate_prompt_tokens": 64}, 64), ({"max_tokens_per_doc": 20}, 24)]
)
def test_a_long_document_is_cut_when_asked(encoders, asked, tokens):
    body = {"query": "cat", "documents": ["dog " * 600], **asked}
    assert encoders.http.post("/v2/rerank", json=body).json()["usage"]["prompt_tokens"] == tokens
