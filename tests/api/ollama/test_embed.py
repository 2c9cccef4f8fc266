import pytest

from gateway.api.embeddings import MAX_INPUTS
from gateway.api.ollama.embed import MAX_TEXTS
from tests.support.scripted_app import ignored, ollama_refusal


async def test_vectors_have_unit_length_whatever_their_dimensions(post):
    whole = await post("embed", model="emb", input="x" * 12, options={"num_ctx": 8})
    short = await post("embed", model="emb", input=["a", ""], dimensions=2)

    assert whole.json()["embeddings"] == [pytest.approx([3 / 13, 4 / 13, 12 / 13])]
    assert short.json()["embeddings"] == [[0.6, 0.8]] * 2
    assert ignored(whole) == ["num_ctx"]


async def test_a_batch_beyond_openais_limit_comes_back_whole_and_in_order(api, post):
    reply = (await post("embed", model="emb", input=["a"] * MAX_INPUTS + ["x" * 12])).json()

    assert len(reply["embeddings"]) == MAX_INPUTS + 1
    assert reply["embeddings"][-1][2] == pytest.approx(12 / 13)


@pytest.mark.parametrize(
    ("defaults", "fields", "cut"),
    [({}, {}, True), ({}, {"truncate": False}, False), ({"truncate": False}, {}, False)],
)
async def test_embed_cuts_a_long_input_unless_told_not_to(api, post, defaults, fields, cut):
    api.runtime.defaults = defaults
    await post("embed", model="emb", input="a", **fields)
    assert (api.runtime.job.truncation is not None) is cut


async def test_the_older_route_gives_one_vector_and_cuts_nothing(api, post):
    response = await post("embeddings", model="emb", prompt="a")
    assert response.json() == {"embedding": [3, 4, 1]}
    assert api.runtime.job.truncation is None


@pytest.mark.parametrize(
    ("route", "fields", "named"),
    [
        ("embed", {"prompt": "a"}, "prompt"),
        ("embeddings", {"input": "a"}, "input"),
        ("embed", {"input": [[1, 2]]}, "input"),
        ("embed", {"input": ["a"] * (MAX_TEXTS + 1)}, "input"),
        ("embed", {"input": "a", "dimensions": 4}, "dimensions"),
        ("embed", {"input": "a", "model": "m"}, "model"),
    ],
)
async def test_a_bad_request_is_refused(post, route, fields, named):
    assert ollama_refusal(await post(route, **{"model": "emb"} | fields)).startswith(f"`{named}")
