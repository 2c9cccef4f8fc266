import pytest

from gateway.api.embeddings import MAX_INPUTS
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
        ({"input": ["a", ""]}, "input"),
        ({"input": ["a"] * (MAX_INPUTS + 1)}, "input"),
        ({"input": "a", "dimensions": 4}, "dimensions"),
        ({"input": "a", "encoding_format": "hex"}, "encoding_format"),
    ],
)
async def test_a_bad_request_is_refused_by_name(api, fields, field):
    assert refused_field(await api.post("embeddings", model="emb", **fields)) == field
