import pytest

from gateway.api.embeddings import MAX_INPUTS
from gateway.config.schema import Config
from tests.support.scripted_app import refused_field


async def test_base64_which_the_sdk_asks_for_unbidden_decodes_to_the_floats(api):
    packed = await api.post("embeddings", model="emb", input="a", encoding_format="base64")
    assert packed.json()["data"][0]["embedding"] == "AABAQAAAgEAAAIA/"
    plain = await api.post("embeddings", model="emb", input=["a", "bb"], encoding_format=None)
    assert [item["embedding"] for item in plain.json()["data"]] == [[3, 4, 1], [3, 4, 2]]


async def test_shortened_vectors_have_unit_length(api):
    reply = await api.openai.embeddings.create(
        model="emb", input="a", dimensions=2, encoding_format="float"
    )
    assert reply.data[0].embedding == [0.6, 0.8]


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({}, "input"),
        ({"input": []}, "input"),
        ({"input": "a", "embed_dtype": "float16"}, "embed_dtype"),
        ({"input": ["a"] * (MAX_INPUTS + 1)}, "input"),
        ({"input": "a", "dimensions": 4}, "dimensions"),
        ({"input": "a", "encoding_format": "hex"}, "encoding_format"),
    ],
)
async def test_a_bad_request_is_refused_by_name(api, fields, field):
    assert refused_field(await api.post("embeddings", model="emb", **fields)) == field


async def test_an_empty_text_gets_a_vector_like_the_rest(api):
    response = await api.post("embeddings", model="emb", input=["ab", ""])
    assert [item["index"] for item in response.json()["data"]] == [0, 1]
    assert api.runtime.generation == ["ab", " "]


@pytest.mark.parametrize("ids", [[15339, 1917], [[15339, 1917]], ["text", [15339, 1917]]])
async def test_token_ids_are_refused_unless_the_model_says_that_they_are_its_own(api, ids):
    response = await api.post("embeddings", model="emb", input=ids)
    assert refused_field(response) == "input"
    assert "check_embedding_ctx_length=False" in response.text

    model = {"accept_token_ids": True, "variants": {"solo": {"engine": "openai"}}}
    api.runtime.config = Config(models={"emb": model})
    await api.post("embeddings", model="emb", input=ids)
    assert api.runtime.generation[-1] == [15339, 1917]
