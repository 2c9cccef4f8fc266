import math

import pytest

from tests.support.scripted_app import ignored, ollama_refusal

KEYS = [{"key": "admin-key", "admin": True}, {"key": "user-key"}]


@pytest.mark.parametrize(
    ("sent", "seconds"),
    [
        *((each, 5400) for each in (5400, "5400", "90m", "1h30m", "1.5h", "+5400000ms")),
        *((each, math.inf) for each in (-1, "-1", "-1s", "-5m")),
        *((each, 0) for each in (0, "0", "0s", "-0s")),
    ],
)
async def test_a_time_is_read_as_ollama_reads_it(api, chat, sent, seconds):
    assert (await chat(keep_alive=sent)).json()["message"]["content"] == "Hi there"
    assert api.runtime.kept_alive == [("m", seconds)]


@pytest.mark.parametrize("sent", ["5 minutes", "1d", "m", "1m1", "1" * 100, True])
async def test_any_other_time_is_refused(chat, sent):
    assert ollama_refusal(await chat(keep_alive=sent)).startswith("`keep_alive`")


@pytest.mark.parametrize("sent", [None, ""])
async def test_without_a_time_the_configured_one_stands(api, chat, sent):
    assert (await chat(keep_alive=sent)).is_success
    assert api.runtime.kept_alive == []


@pytest.mark.parametrize("route", ["chat", "generate"])
@pytest.mark.parametrize("model", ["m", "emb"])
async def test_a_request_with_no_input_loads_or_unloads_any_model(api, post, route, model):
    assert (await post(route, model=model)).json()["done_reason"] == "load"
    assert (api.runtime.job.model.name, api.runtime.unloaded) == (model, [])

    assert (await post(route, model=model, keep_alive="0s")).json()["done_reason"] == "unload"
    assert (len(api.runtime.asked), api.runtime.unloaded) == (1, [model])


@pytest.mark.parametrize(
    ("keys", "headers"),
    [(KEYS, {"authorization": "Bearer user-key"}), ([], {"x-forwarded-for": "192.0.2.1"})],
    ids=["another key", "another machine"],
)
async def test_anyone_else_may_load_but_not_decide_how_long_for(api, post, chat, keys, headers):
    api.runtime.configure(api_keys=keys)

    assert ignored(await chat(keep_alive=0, headers=headers)) == ["keep_alive"]
    assert ignored(await post("generate", headers, keep_alive=-1)) == ["keep_alive"]
    refused = await post("generate", headers, keep_alive=0)

    assert refused.status_code == 403
    assert "admin" in refused.json()["error"]
    assert api.runtime.kept_alive == api.runtime.unloaded == []


async def test_an_admins_key_may_unload(api, post):
    api.runtime.configure(api_keys=KEYS)
    await post("generate", {"authorization": "Bearer admin-key"}, keep_alive=0)
    assert api.runtime.unloaded == ["m"]
