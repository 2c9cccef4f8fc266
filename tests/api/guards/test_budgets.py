"""Budgets and counts by key, in a real gateway."""

import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from tests.support.gateway import (
    eventually,
    one_model,
    read_stream,
    running_gateway,
    sim_variant,
)

ADMIN = "admin-secret"
NAMES = ("huge", "crowd", "leaver", "unlucky", "verbose", "sdk")


def configured(**budgets):
    keys = [{"key": f"{name}-secret", "name": name, "tokens": n} for name, n in budgets.items()]
    variant = sim_variant(sim={"speed": {1: 2000}, "context": 200}, slots=8, preload=True)
    server = {"api_keys": [{"key": ADMIN, "admin": True}, *keys], "continue_streams": False}
    return one_model(server=server, solo=variant)


def signed(name):
    return {"authorization": f"Bearer {name}-secret"}


def key_status(gateway, name):
    return next(key for key in gateway.status()["keys"] if key["name"] == name)


def used(gateway, name):
    """By the budget, which must agree with the counters once nothing is running."""
    key = eventually(lambda: not (key := key_status(gateway, name))["running"] and key)
    assert key["quotas"][0]["used_tokens"] == key["prompt_tokens"] + key["output_tokens"]
    return key["quotas"][0]["used_tokens"]


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    config = configured(**dict.fromkeys(NAMES, "500/day"))
    with running_gateway(tmp_path_factory.mktemp("budgets"), config, key=ADMIN) as gateway:
        yield gateway


def test_one_huge_answer_is_cut_at_the_budget(gateway):
    text, chunks = read_stream(gateway.stream(max_tokens=10**6, extra_headers=signed("huge")))
    assert chunks[-2].choices[0].finish_reason == "length"
    assert chunks[-1].usage.completion_tokens == len(text.split())
    assert chunks[-1].usage.total_tokens == used(gateway, "huge") == 500
    eventually(lambda: "key huge | The answer was cut short" in gateway.log())


def test_many_requests_at_once_overrun_it_by_little(gateway):
    def ask(_):
        return gateway.chat(headers=signed("crowd"), max_tokens=400).status_code

    with ThreadPoolExecutor(40) as pool:
        assert set(pool.map(ask, range(40))) == {200, 429}
    assert 450 < used(gateway, "crowd") < 550


def test_a_cancelled_answer_counts_for_what_it_used(gateway):
    with gateway.stream("[hang:*@30]", max_tokens=400, extra_headers=signed("leaver")) as stream:
        next(chunk for chunk in stream if chunk.choices[0].delta.content == " w29")
    assert 30 < used(gateway, "leaver") < 40
    assert key_status(gateway, "leaver")["requests"] == {"cancelled": 1}


def test_a_failed_answer_counts_and_a_prompt_that_is_turned_away_does_not(gateway):
    with pytest.raises(openai.APIError, match="simulated error"):
        read_stream(gateway.stream("[error:*@30]", max_tokens=99, extra_headers=signed("unlucky")))
    assert 30 < used(gateway, "unlucky") < 40

    assert gateway.chat("a " * 300, headers=signed("verbose")).status_code == 400
    assert gateway.chat("a " * 3000, headers=signed("verbose")).status_code == 429
    assert used(gateway, "verbose") == 0


def test_the_sdks_report_a_spent_budget_at_once(gateway):
    gateway.chat(headers=signed("sdk"), max_tokens=1000).raise_for_status()
    asked = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5}
    with (
        openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="sdk-secret") as one,
        anthropic.Anthropic(base_url=gateway.url, api_key="sdk-secret") as other,
    ):
        for create in (one.chat.completions.create, other.messages.create):
            with pytest.raises((openai.RateLimitError, anthropic.RateLimitError)) as caught:
                create(**asked)
            assert "It renews at" in caught.value.message
            assert 86000 < int(caught.value.response.headers["retry-after"]) <= 86400
        assert [model.id for model in one.models.list()] == ["m"]
    assert key_status(gateway, "sdk")["requests"] == {"ok": 1, "insufficient_quota": 2}


def test_neither_a_reload_nor_a_restart_nor_a_kill_resets_it(serve, tmp_path):
    first = serve(configured(team="100/day"), key=ADMIN)
    first.chat(headers=signed("team"), max_tokens=500).raise_for_status()
    first.rewrite_config(more := configured(other="1/s", team="150/day"))
    first.http.post("/admin/reload").raise_for_status()
    assert used(first, "team") == 100
    first.stop()

    second, file = serve(more, key=ADMIN), tmp_path / "state/keys/usage.json"
    before, began = file.read_text(), time.time()
    assert second.chat(headers=signed("team"), max_tokens=500).json()["usage"]["total_tokens"] == 50
    eventually(lambda: '"ok":2' in file.read_text())
    assert '"ok":1' in before and "secret" not in file.read_text()
    second.process.kill()
    second.process.wait()

    third = serve(more, key=ADMIN)
    assert third.chat(headers=signed("team")).status_code == 429
    assert key_status(third, "team")["quotas"][0]["renews_at"] < began + 86400
    assert third.metric("gearshift_key_budget_used_tokens", key="team") == 150
    assert third.metric("gearshift_key_requests_total", key="team") == 3
