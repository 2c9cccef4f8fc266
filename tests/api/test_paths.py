import pytest

from gateway.api.paths import canonical_path
from tests.support.scripted_app import HELLO

CHAT = {"model": "m", "messages": HELLO}
KEY = {"authorization": "Bearer secret"}
SPELLINGS = [
    "/chat/completions",
    "/v1/v1/chat/completions",
    "/v1//chat/completions",
    "//v1/chat/completions/",
]


def url(path):
    return f"http://127.0.0.1{path}"


@pytest.mark.parametrize(
    ("path", "meant"),
    [
        ("/models/", "/v1/models"),
        ("/v1/v1/models/org/m", "/v1/models/org/m"),
        ("/v1/v1/messages/count_tokens", "/v1/messages/count_tokens"),
        ("/responses/resp_1/input_items", "/v1/responses/resp_1/input_items"),
        *((path, "/v1/rerank") for path in ("/rerank", "/v2/rerank", "/reranking")),
        *((path, "/api/chat") for path in ("//api/chat/", "/api/api/chat", "/v1/api/chat")),
    ],
)
def test_another_spelling_means_the_same_route(path, meant):
    assert canonical_path(path) == meant


@pytest.mark.parametrize(
    "path", ["/", "//admin/status", "/v1/admin/status", "/v2/chat", "/modelsx"]
)
def test_no_other_path_changes(path):
    assert canonical_path(path) == path


@pytest.mark.parametrize("path", SPELLINGS)
async def test_every_spelling_needs_a_key_and_counts_against_its_rate(api, path):
    api.runtime.configure(api_keys=[{"key": "secret", "rate": "1/min"}])
    statuses = [
        (await api.http.post(url(path), json=CHAT, headers=headers)).status_code
        for headers in ({}, KEY, KEY)
    ]
    assert statuses == [401, 200, 429]
    assert [entry.outcome for entry in api.runtime.entries] == [
        "invalid_api_key",
        "rate_limit_exceeded",
    ]


@pytest.mark.parametrize("headers", [{"host": "other.example"}, {"origin": "http://other.example"}])
async def test_other_sites_are_kept_from_every_spelling(api, headers):
    for path in SPELLINGS:
        assert (await api.http.post(url(path), json=CHAT, headers=headers)).status_code == 403


async def test_an_error_has_the_dialect_of_the_route_that_was_meant(api):
    assert (await api.http.post("/messages", json={})).json()["type"] == "error"
    assert (await api.http.get("/chat/completions")).status_code == 405
