"""A model's system prompt and presets, as a real engine sees them in every dialect."""

import pytest

from tests.support.gateway import running_gateway
from tests.support.real import llamacpp_variant

SYSTEM, HI = "You are a parrot who speaks only of crackers.", [{"role": "user", "content": "Hi"}]
DIALECTS = {
    "/v1/chat/completions": (
        {"messages": HI},
        {"messages": [{"role": "system", "content": SYSTEM}, *HI]},
    ),
    "/v1/responses": ({"input": "Hi"}, {"input": "Hi", "instructions": SYSTEM}),
    "/v1/messages": (
        {"messages": HI, "max_tokens": 1},
        {"messages": HI, "max_tokens": 1, "system": SYSTEM},
    ),
    "/api/chat": ({"messages": HI}, {"messages": [{"role": "system", "content": SYSTEM}, *HI]}),
    "/api/generate": ({"prompt": "Hi"}, {"prompt": "Hi", "system": SYSTEM}),
}


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    presets = {"plain": {"system": ""}, "m:long": {"defaults": {"max_tokens": 3}}}
    defaults = {"max_completion_tokens": 1, "ignore_eos": True}
    model = llamacpp_variant(system=SYSTEM, defaults=defaults, presets=presets)
    with running_gateway(tmp_path_factory.mktemp("presets"), {"models": {"m": model}}) as gateway:
        yield gateway


def prompt_tokens(gateway, path, model, fields):
    reply = gateway.http.post(path, json={"model": model, "stream": False, **fields})
    body = reply.raise_for_status().json()
    usage = body.get("usage") or {"input_tokens": body["prompt_eval_count"]}
    read = usage.get("prompt_tokens") or usage["input_tokens"]
    return read + usage.get("cache_read_input_tokens", 0)


@pytest.mark.parametrize("path", DIALECTS)
def test_the_system_prompt_is_used_where_a_request_has_none(gateway, path):
    without, given = DIALECTS[path]
    whole = prompt_tokens(gateway, path, "plain", given)
    assert prompt_tokens(gateway, path, "m", without) == whole
    assert prompt_tokens(gateway, path, "m:long", without) == whole
    assert prompt_tokens(gateway, path, "m", given) == whole
    assert prompt_tokens(gateway, path, "plain", without) != whole


def test_a_preset_has_its_own_defaults_on_the_same_engine(gateway):
    replies = [gateway.chat(model=name).json() for name in ("m", "m:long")]
    assert [(r["model"], r["usage"]["completion_tokens"]) for r in replies] == [
        ("m", 1),
        ("m:long", 3),
    ]
    assert [model.id for model in gateway.openai.models.list()] == ["m", "plain", "m:long"]
    assert gateway.log().count("started") == 1
