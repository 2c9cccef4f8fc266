import math

import pytest

from tests.support.scripted_app import refused_field


async def rank(api, **fields):
    return await api.post("rerank", model="rank", query="q", **fields)


async def test_the_best_documents_come_first_under_their_own_indexes(api):
    response = await rank(api, documents=["long", {"text": "a"}, "abc"], top_n=2)
    assert response.json()["results"] == [
        {"index": 1, "relevance_score": 0.5, "document": {"text": "a"}},
        {"index": 2, "relevance_score": 0.25, "document": {"text": "abc"}},
    ]


async def test_documents_can_be_left_out_of_the_reply(api):
    response = await rank(api, documents=["a"], return_documents=False, top_n=5)
    assert response.json()["results"] == [{"index": 0, "relevance_score": 0.5}]


async def test_no_documents_are_ranked_without_an_engine(api):
    assert (await rank(api, documents=[])).json()["results"] == []
    assert not api.runtime.asked


@pytest.mark.parametrize(
    ("limit", "count"), [({"top_n": 0}, 3), ({"top_n": -1}, 3), ({"top_k": 1}, 1)]
)
async def test_other_ways_to_say_how_many(api, limit, count):
    assert len((await rank(api, documents=["a", "", "c"], **limit)).json()["results"]) == count


async def test_teis_request_names_no_model_and_gets_teis_reply(api):
    body = {"query": "q", "texts": ["abc", "a"]}
    plain = await api.http.post("/rerank", json=body)
    assert plain.json() == [{"index": 1, "score": 0.5}, {"index": 0, "score": 0.25}]
    raw = await api.http.post("/rerank", json=body | {"raw_scores": True, "return_text": True})
    assert raw.json()[1] == {"index": 0, "score": pytest.approx(-math.log(3)), "text": "abc"}


async def test_an_object_is_ranked_by_the_fields_named_and_comes_back_whole(api):
    document = {"id": 7, "title": "Cats", "body": "They purr."}
    response = await rank(api, documents=[document], rank_fields=["title", "body"])
    assert api.runtime.generation == ["title: Cats\nbody: They purr."]
    assert response.json()["results"][0]["document"] == document
    assert refused_field(await rank(api, documents=["a", document])) == "documents[1].text"
