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


async def test_there_must_be_a_document(api):
    assert refused_field(await rank(api, documents=[])) == "documents"
