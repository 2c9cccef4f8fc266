import pytest

from engines.truncation import Truncation
from tests.support.scripted_app import HELLO

ROUTES = {
    "chat/completions": {"messages": HELLO},
    "completions": {"prompt": "Once"},
    "responses": {"input": "Hello"},
    "messages": {"messages": HELLO, "max_tokens": 1},
    "embeddings": {"model": "emb", "input": "a"},
    "rerank": {"model": "rank", "query": "q", "documents": ["a"]},
}
ASKED = [
    ({}, None),
    ({"truncate": False, "truncation": "disabled", "truncation_side": "left"}, None),
    ({"truncate": "NONE"}, None),
    ({"truncate": True}, Truncation()),
    ({"truncate": "true"}, Truncation()),
    ({"truncation": "auto"}, Truncation()),
    ({"truncate_prompt_tokens": -1}, Truncation()),
    ({"truncate_prompt_tokens": "256"}, Truncation(prompt_tokens=256)),
    ({"truncate": "START"}, Truncation(side="left")),
    ({"truncate": True, "truncation_direction": "Right"}, Truncation(side="right")),
]


@pytest.mark.parametrize("route", ROUTES)
async def test_every_route_takes_every_way_of_asking(api, route):
    for fields, wanted in ASKED:
        response = await api.post(route, **ROUTES[route], **fields)
        assert response.status_code == 200, response.text
        assert api.runtime.job.truncation == wanted, fields


async def test_a_model_may_ask_for_its_clients_and_a_client_may_decline(api):
    api.runtime.defaults = {"truncate": True}
    await api.chat()
    assert api.runtime.job.truncation == Truncation()
    assert "truncate" not in api.runtime.body
    await api.chat(truncation="disabled")
    assert api.runtime.job.truncation is None


async def test_a_limit_for_each_document_asks_for_it_too(api):
    await api.post("rerank", **ROUTES["rerank"], max_tokens_per_doc=64, max_tokens_per_query=0)
    assert api.runtime.job.truncation == Truncation(document_tokens=64)
