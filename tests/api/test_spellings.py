import pytest

from gateway.api.spellings import MAX_FIELDS
from tests.support.scripted_app import HELLO, refused_field

ROUTES = {
    "chat/completions": {"messages": HELLO},
    "completions": {"prompt": "Once"},
    "responses": {"input": "Hello"},
    "messages": {"messages": HELLO},
}
LENGTHS = ["max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict", "maxNewTokens"]
OFF = {"chat_template_kwargs": {"enable_thinking": False}}


@pytest.mark.parametrize("route", ROUTES)
async def test_every_route_takes_every_name_and_spelling_of_the_limit(api, route):
    api.runtime.defaults = {"max_tokens": 9}
    values = [(7, 7), ("7", 7), (7.0, 7), *((v, None) for v in (-1, "-1", -2, "inf", 2**53 - 1))]
    for name in LENGTHS:
        for sent, wanted in values:
            response = await api.post(route, **ROUTES[route], **{name: sent})
            assert response.status_code == 200, response.text
            assert api.runtime.body.get("max_tokens") == wanted
            assert "x-gearshift-ignored" not in response.headers
            assert "2147483647" not in response.text


@pytest.mark.parametrize(
    ("sent", "wanted"),
    [
        ({"temperature": "0.7", "top_k": 40.0, "seed": "3"}, {"temperature": 0.7, "top_k": 40}),
        ({"topP": 0.5, "Frequency-Penalty": 1}, {"top_p": 0.5, "frequency_penalty": 1}),
        ({"stop_sequences": ["a"]}, {"stop": ["a"]}),
        ({"repeat_penalty": "1.1"}, {"repetition_penalty": 1.1}),
        ({"mirostat": "2", "dryMultiplier": "0.8"}, {"mirostat": 2, "dry_multiplier": 0.8}),
        ({"max_tokens": 5, "n_predict": 9}, {"max_tokens": 5}),
        ({"max_tokens": 5, "max_completion_tokens": -1}, {"max_tokens": 5}),
        ({"logit_bias": [[17, -5]]}, {"logit_bias": {"17": -5}}),
        ({"options": {"num_predict": 4, "top_k": None}}, {"max_tokens": 4}),
        ({"extra_body": {"top_k": 3, "google": 1}}, {"top_k": 3, "extra_body": {"google": 1}}),
        ({"enable_thinking": False}, OFF),
        ({"think": False}, OFF),
        ({"thinking": {"type": "disabled"}}, OFF),
        ({"reasoning": {"effort": "none"}}, OFF),
        ({"think": "high"}, {"reasoning_effort": "high"}),
    ],
    ids=str,
)
async def test_a_plain_meaning_reaches_the_engine_under_its_own_name(api, sent, wanted):
    await api.chat(**sent)
    assert {name: api.runtime.body.get(name) for name in wanted} == wanted


async def test_another_name_in_a_request_beats_the_models_default(api):
    api.runtime.defaults = {"repetition_penalty": 1.3}
    await api.chat(repeat_penalty=1.1)
    assert api.runtime.body["repetition_penalty"] == 1.1


async def test_a_field_gets_the_same_checks_under_any_name(api):
    image = {"type": "image_url", "image_url": "file:///picture.png"}
    wrapped = {"Messages": [{"role": "user", "content": [image]}]}
    assert "content[0]" in refused_field(await api.chat(messages=None, extra_body=wrapped))
    assert refused_field(await api.chat(n_cmpl=99)) == "n"
    assert refused_field(await api.chat(mirostat="two")) == "mirostat"


async def test_a_request_of_countless_fields_is_refused(api):
    many = {f"f{number}": 1 for number in range(MAX_FIELDS + 1)}
    assert refused_field(await api.chat(**many)) == "body"
    assert refused_field(await api.chat(options=many)) == "options"
