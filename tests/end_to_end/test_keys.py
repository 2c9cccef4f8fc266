"""A key's limits on every operation that the gateway has, with a real llama-server behind it."""

import pytest

from engines.spec import Task
from gateway.api.operations import OPERATIONS
from tests.support.coder import coder_gguf
from tests.support.gateway import eventually, running_gateway
from tests.support.real import llamacpp_variant, minilm_gguf, reranker_gguf

FREE = ("count_tokens", "input_tokens", "tokenize")
"""The ends of the paths on which no model computes."""
KEYS = {
    "ops": {"admin": True},
    "team": {"tokens": "1M/day", "models": ["chat", "embedding", "rerank"]},
    "spent": {"tokens": "1/day"},
    "outsider": {"models": "other"},
    "hasty": {"rate": "1/day"},
    "leaver": {"tokens": "1M/day"},
}
TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"

every_operation = pytest.mark.parametrize("operation", OPERATIONS, ids=lambda each: each.path)


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    def encoder(weights):
        return {"variants": {"v": llamacpp_variant(weights=str(weights), context=None)}}

    models = {
        Task.CHAT.value: {
            "defaults": {"max_tokens": 4},
            **llamacpp_variant(weights=str(coder_gguf())),
        },
        Task.EMBEDDING.value: encoder(minilm_gguf()),
        Task.RERANK.value: encoder(reranker_gguf()),
        "other": {"variants": {"v": llamacpp_variant()}},
    }
    keys = [{"key": f"{name}-secret", "name": name, **limits} for name, limits in KEYS.items()]
    config = {"server": {"api_keys": keys}, "models": models}
    with running_gateway(tmp_path_factory.mktemp("keys"), config, key="ops-secret") as gateway:
        for name in ("spent", "hasty"):
            gateway.chat(model="chat", headers=signed(name)).raise_for_status()
        yield gateway


def signed(name):
    return {"authorization": f"Bearer {name}-secret"}


def ask(gateway, operation, key, model=None, **headers):
    body = {"model": model or operation.task, **operation.example}
    if "max_tokens" in body:
        body["max_tokens"] = 4
    return gateway.http.post(operation.path, json=body, headers=signed(key) | headers)


def use(gateway, name):
    def idle():
        return [k for k in gateway.status()["keys"] if k["name"] == name and not k["running"]]

    return eventually(idle)[0]


@every_operation
def test_a_request_is_counted_charged_and_traced(gateway, operation):
    before = use(gateway, "team")
    reply = ask(gateway, operation, "team", traceparent=f"00-{TRACE}-00f067aa0ba902b7-01")
    assert reply.status_code == 200, reply.text

    after = use(gateway, "team")
    assert after["requests"]["ok"] == before["requests"].get("ok", 0) + 1
    tokens = after["prompt_tokens"] + after["output_tokens"]
    assert after["quotas"][0]["used_tokens"] == tokens
    assert (tokens == before["quotas"][0]["used_tokens"]) == operation.path.endswith(FREE)
    id = reply.headers["x-request-id"]
    [line] = eventually(lambda: [line for line in gateway.log().splitlines() if id in line])
    assert line.endswith(f"key team | trace {TRACE}")


@every_operation
def test_a_key_at_its_limit_is_refused_and_that_is_counted(gateway, operation):
    for name, outcome in [("spent", "insufficient_quota"), ("hasty", "rate_limit_exceeded")]:
        before = use(gateway, name)["requests"].get(outcome, 0)
        reply = ask(gateway, operation, name)
        if name == "spent" and operation.path.endswith(FREE):
            assert reply.status_code == 200
            continue
        assert (reply.status_code, reply.headers["x-should-retry"]) == (429, "false")
        assert int(reply.headers["retry-after"]) > 80_000
        assert use(gateway, name)["requests"][outcome] == before + 1


@every_operation
def test_a_model_that_is_not_the_keys_is_like_one_that_is_not_there(gateway, operation):
    hidden = ask(gateway, operation, "outsider")
    assert hidden.status_code == 404
    for name in (f"{operation.task}x", f"org/{operation.task.upper()}:latest"):
        reply = ask(gateway, operation, "outsider", name)
        assert reply.text.replace(name, operation.task) == hidden.text
        assert f"`{operation.task}`" not in reply.text


def test_no_listing_names_a_model_that_is_not_the_keys(gateway):
    paths = gateway.http.get("/openapi.json").json()["paths"]
    listings = [path for path, methods in paths.items() if "get" in methods and "{" not in path]
    replies = {path: gateway.http.get(path, headers=signed("team")) for path in listings}
    assert [card["id"] for card in replies["/v1/models"].json()["data"]] == KEYS["team"]["models"]
    assert replies["/metrics"].status_code == replies["/admin/status"].status_code == 403
    assert [path for path, reply in replies.items() if '"other' in reply.text] == []
    assert gateway.http.get("/v1/models/other", headers=signed("team")).status_code == 404


def test_ollamas_own_routes_keep_to_the_key(gateway):
    def call(method, route, key, **body):
        return gateway.http.request(method, f"/api/{route}", json=body, headers=signed(key))

    for key, loaded in [("team", True), ("outsider", False)]:
        assert ('"chat:latest"' in call("GET", "ps", key).text) is loaded
        assert call("POST", "show", key, model="chat").status_code == (200 if loaded else 404)
    assert call("POST", "generate", "outsider", model="chat", keep_alive=0).status_code == 404
    assert call("DELETE", "delete", "team", model="chat").status_code == 403
    assert call("POST", "pull", "team").status_code == 403
    assert use(gateway, "team")["requests"]["forbidden"] == 2


def test_a_cancelled_answer_is_charged_the_prompt_as_the_engine_counted_it(gateway):
    asked = {"prompt": "潮汐" * 40, "model": "chat", "temperature": 0}
    prompt_tokens = gateway.chat(**asked).json()["usage"]["prompt_tokens"]
    endless = {"max_tokens": 1000, "extra_body": {"ignore_eos": True}}
    with gateway.stream(**asked, **endless, extra_headers=signed("leaver")) as stream:
        next(chunk for chunk in stream if chunk.choices[0].delta.content)
    after = use(gateway, "leaver")
    assert (after["requests"], after["prompt_tokens"]) == ({"cancelled": 1}, prompt_tokens)
    assert after["quotas"][0]["used_tokens"] == prompt_tokens + after["output_tokens"]
