from dataclasses import replace

import pytest

from engines.spec import Feature
from tests.support.scripted_app import HELLO, INFO

KEYS = [{"key": "user-key"}, {"key": "held-key", "models": ["emb"]}]
ROUTES = [
    *(("GET", name) for name in ("tags", "ps", "version")),
    *(("POST", name) for name in ("chat", "generate", "embed", "embeddings", "show", "pull")),
    ("DELETE", "delete"),
]
THINKING = """{% for m in messages %}<|{{ m.role }}|>
{%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif -%}
{{ m.content }}<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"""


def bearer(key):
    return {"authorization": f"Bearer {key}"}


async def test_every_name_is_listed_with_a_tag_that_every_route_takes(api, chat):
    listed = (await api.http.get("/api/tags")).json()["models"]

    names = [model["name"] for model in listed]
    assert names == ["m:latest", "gpt-4o:latest", "org/m:latest", "emb:latest", "rank:latest"]
    assert (await chat(model=names[2])).is_success
    assert api.runtime.job.model.name == "org/m"
    assert (await api.chat(model=names[0])).is_success
    assert (await api.http.get(f"/v1/models/{names[0]}")).json()["id"] == "m"


async def test_show_gives_what_editors_look_for(api, post):
    api.runtime.defaults = {"stop": ['say "no"', "\n"], "repetition_penalty": 1.1, "user": "x"}
    api.runtime.info = replace(INFO, chat_template=THINKING)

    shown = (await api.http.post("/api/show", json={"name": "m"})).json()

    assert shown["capabilities"] == ["completion", "tools", "vision", "insert", "thinking"]
    assert ".Suffix" in shown["template"]
    assert [line.split(None, 1) for line in shown["parameters"].split("\n")] == [
        ["num_ctx", "4096"],
        ["stop", r'"say \"no\""'],
        ["stop", r'"\n"'],
        ["repeat_penalty", "1.1"],
    ]
    assert shown["model_info"]["llama.context_length"] == 4096
    assert shown["details"]["parameter_size"] == "8.0B"


@pytest.mark.parametrize("info", [INFO, replace(INFO, chat_template="{% broken"), None])
async def test_show_claims_nothing_that_a_model_lacks(api, post, info):
    api.runtime.features, api.runtime.info = frozenset({Feature.LOGPROBS}), info
    shown = (await post("show")).json()
    assert shown["capabilities"] == ["completion"]
    assert ".Suffix" not in shown["template"]
    assert (await post("show", model="emb")).json()["capabilities"] == ["embedding"]


@pytest.mark.parametrize(("method", "route"), ROUTES)
async def test_the_guards_hold_and_speak_in_ollamas_shape(api, method, route):
    async def refusal(headers):
        response = await api.http.request(
            method, f"http://127.0.0.1//api/{route}/", headers=headers
        )
        assert isinstance(response.json()["error"], str)
        return response.status_code

    assert await refusal({"origin": "https://other.example"}) == 403
    assert await refusal({"host": "other.example"}) == 403
    api.runtime.configure(api_keys=KEYS)
    assert await refusal({}) == 401
    if route in ("pull", "delete"):
        assert await refusal(bearer("user-key")) == 403


async def test_a_key_that_is_held_to_some_models_sees_no_other(api, post):
    api.runtime.configure(api_keys=KEYS)
    held = bearer("held-key")

    listed = (await api.http.get("/api/tags", headers=held)).json()["models"]

    assert [model["name"] for model in listed] == ["emb:latest"]
    for route, fields in (("show", {}), ("generate", {}), ("chat", {"messages": HELLO})):
        response = await post(route, held, **fields)
        assert response.status_code == 404
        assert response.json() == {"error": "model 'm' not found; the choices are emb."}


@pytest.mark.parametrize(
    ("route", "advice"),
    [("create", "preset"), ("copy", "alias"), ("push", "hub"), ("blobs/sha256:0", "--models-dir")],
)
async def test_a_route_that_is_absent_says_what_to_do_instead(post, route, advice):
    response = await post(route)
    assert response.status_code == 404
    assert advice in response.json()["error"]


async def test_a_heartbeat_is_answered(api):
    for path in ("/", "/api/version", "/api/tags"):
        assert (await api.http.head(path)).status_code == 200
