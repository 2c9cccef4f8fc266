from unittest.mock import AsyncMock

import pytest
from msgspec.structs import replace

from gateway.api.sampling import MAX_ANSWERS, SIDE_TASK_TOKENS
from gateway.scheduling.types import Priority
from tests.support.scripted_app import HELLO, refused_field

OPENAI = {"temperature": 1, "top_p": 1, "frequency_penalty": 0, "presence_penalty": 0}
SIDE_TASK = {"x-gearshift-task": "title_generation"}


async def test_openais_defaults_are_sent_explicitly_and_nothing_else_is(api):
    await api.chat(stream_options={"include_usage": True}, tools=[], stop=[], seed=None, n=1)
    assert api.runtime.body == {"messages": HELLO, **OPENAI}


async def test_the_request_beats_the_models_defaults_unless_it_is_null(api):
    api.runtime.defaults = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "mirostat": 2}
    await api.chat(temperature=0, top_p=None)
    wanted = {"temperature": 0, "top_p": 0.9, "top_k": 20, "mirostat": 2}
    assert wanted.items() <= api.runtime.body.items()


async def test_a_bad_default_is_blamed_on_the_configuration(api):
    api.runtime.defaults = {"temperature": "hot"}
    assert "`defaults` of `m`" in (await api.chat()).json()["error"]["message"]


async def test_unknown_fields_pass_through(api):
    await api.chat(mirostat=2, extra={"deep": [1, None]})
    assert api.runtime.body["mirostat"] == 2
    assert api.runtime.body["extra"] == {"deep": [1, None]}


@pytest.mark.parametrize(
    ("defaults", "fields", "length"),
    [
        ({}, {"max_tokens": 5, "max_completion_tokens": 7}, 7),
        ({"max_completion_tokens": 9}, {"max_tokens": 5}, 5),
        ({"max_tokens": 9}, {"max_completion_tokens": 5}, 5),
        ({"max_completion_tokens": 9}, {}, 9),
    ],
)
async def test_the_two_spellings_of_the_length_become_one(api, defaults, fields, length):
    api.runtime.defaults = defaults
    await api.chat(**fields)
    assert api.runtime.body["max_tokens"] == length
    assert "max_completion_tokens" not in api.runtime.body


@pytest.mark.parametrize(
    ("field", "sent", "wanted"),
    [
        ("stop", "END", ["END"]),
        ("stop", ["", "a"], ["a"]),
        ("stop", "", None),
        ("top_k", -1, 0),
        ("top_p", 0, 1e-6),
        ("seed", 42, 42),
        ("seed", -1, None),
        ("seed", 2**32 + 1, 2),
        ("logit_bias", {"17": -100}, {"17": -100}),
        ("logit_bias", {}, None),
    ],
)
async def test_values_take_the_form_that_every_engine_accepts(api, field, sent, wanted):
    await api.chat(**{field: sent})
    assert api.runtime.body.get(field) == wanted


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("temperature", -0.1),
        ("temperature", "nan"),
        ("top_p", 1.5),
        ("max_tokens", 0),
        ("max_tokens", -3),
        ("max_tokens", 1.5),
        ("max_tokens", True),
        ("n", 0),
        ("n", MAX_ANSWERS + 1),
        ("seed", 10**30),
        ("user", {"id": 1}),
        ("stop", 5),
        ("stream", "yes"),
        ("logit_bias", {"word": 1}),
        ("logit_bias", {"1": 101}),
        ("lora", [{"id": 0, "scale": 1}]),
        ("chat_template", "{{ 1 }}"),
        ("use_beam_search", True),
        ("grammar_lazy", True),
        ("best_of", 2),
        ("top_logprobs", 3),
        ("model", 5),
        ("model", None),
        ("messages", None),
        ("messages", []),
    ],
)
async def test_a_bad_value_is_refused_by_name(api, field, value):
    assert refused_field(await api.chat(**{field: value})) == field
    assert not api.runtime.asked


async def test_a_field_that_cannot_be_honoured_may_be_sent_turned_off(api):
    assert (await api.chat(use_beam_search=False, best_of=1, lora=[])).status_code == 200


async def test_a_bias_for_a_token_that_the_model_lacks_is_refused(api):
    model = replace(await api.runtime.model("m"), vocabulary=100)
    api.runtime.model = AsyncMock(return_value=model)
    assert (await api.chat(logit_bias={"99": 1})).status_code == 200
    assert refused_field(await api.chat(logit_bias={"99": 1, "100": 1})) == "logit_bias"


async def test_an_error_does_not_echo_a_huge_value(api):
    response = await api.chat(reasoning_effort="x" * 100_000)
    assert refused_field(response) == "reasoning_effort"
    assert len(response.content) < 1000


@pytest.mark.parametrize("seed", [7, None])
async def test_each_of_n_answers_has_a_seed_of_its_own(api, seed):
    await api.chat(n=3, seed=seed)
    seeds = [generation.body["seed"] for _, generation in api.runtime.asked]
    assert len(set(seeds)) == 3
    assert seed in (None, seeds[0])


async def test_a_side_task_is_low_short_and_thoughtless(api):
    api.runtime.defaults = {"max_tokens": 9000, "chat_template_kwargs": {"enable_thinking": True}}
    await api.chat(headers=SIDE_TASK)
    assert (api.runtime.job.side_task, api.runtime.job.priority) == (True, Priority.LOW)
    assert api.runtime.body["max_tokens"] == SIDE_TASK_TOKENS
    assert api.runtime.body["chat_template_kwargs"] == {"enable_thinking": False}


async def test_what_a_side_task_asks_for_itself_stands(api):
    headers = SIDE_TASK | {"x-gearshift-priority": "High"}
    await api.chat(headers=headers, max_tokens=1000, chat_template_kwargs={"enable_thinking": True})
    assert api.runtime.job.priority is Priority.HIGH
    assert api.runtime.body["max_tokens"] == 1000
    assert api.runtime.body["chat_template_kwargs"] == {"enable_thinking": True}

    await api.chat(headers=SIDE_TASK, reasoning_effort="low")
    assert api.runtime.body["reasoning_effort"] == "low"
    assert "chat_template_kwargs" not in api.runtime.body


async def test_an_empty_task_header_marks_nothing(api):
    await api.chat(headers={"x-gearshift-task": ""})
    assert (api.runtime.job.side_task, api.runtime.job.priority) == (False, Priority.NORMAL)
    assert "max_tokens" not in api.runtime.body
