import json

import pytest

from tests.support.scripted_app import HELLO, ignored, ollama_refusal

SCHEMA = {"type": "object", "properties": {"age": {"type": "integer"}}}


async def test_options_reach_the_engine_under_its_own_names(api, chat):
    same = {"temperature": 0.1, "top_k": 5, "top_p": 0.5, "min_p": 0.1, "seed": 0, "stop": ["\n"]}
    same |= {"presence_penalty": 1, "frequency_penalty": -1, "mirostat": 2, "repeat_last_n": 8}

    response = await chat(options=same | {"num_predict": 7, "repeat_penalty": 1.2})

    assert api.runtime.body == same | {
        "max_tokens": 7,
        "repetition_penalty": 1.2,
        "messages": HELLO,
    }
    assert ignored(response) == []


async def test_ollamas_defaults_apply_where_the_model_has_none(api, chat):
    api.runtime.defaults = {"top_p": 0.5, "max_completion_tokens": 9}
    await chat(options={"temperature": None})
    sent = {
        name: api.runtime.body[name] for name in ("temperature", "top_k", "top_p", "max_tokens")
    }
    assert sent == {"temperature": 0.8, "top_k": 40, "top_p": 0.5, "max_tokens": 9}


@pytest.mark.parametrize("length", [-1, -2, 0, 2**40])
@pytest.mark.parametrize("raw", [False, True])
async def test_a_length_that_means_none_lifts_the_models_limit(api, generate, length, raw):
    api.runtime.defaults = {"max_tokens": 9}
    assert (await generate(options={"num_predict": length}, raw=raw)).is_success
    assert "max_tokens" not in api.runtime.body


async def test_what_has_no_effect_is_named_in_one_header_and_sent_to_no_engine(api, chat):
    options = {"num_ctx": 8192, "num_gpu": 99, "tfs_z": 1, "n": 3}

    response = await chat(options=options, shift=True, top_logprobs=2)

    assert response.headers.get_list("x-gearshift-ignored") == [
        "n, num_ctx, num_gpu, shift, tfs_z, top_logprobs"
    ]
    assert not api.runtime.body.keys() & {*options, "shift", "top_logprobs"}
    assert len(api.runtime.asked) == 1


async def test_a_field_on_the_wrong_side_of_options_is_understood(api, chat):
    options = {"format": "json", "think": "false", "topK": "3", "temperature": 0.2}

    response = await chat(options=options, max_tokens=5, temperature=1.5)

    body = api.runtime.body
    assert (body["max_tokens"], body["top_k"], body["temperature"]) == (5, 3, 0.2)
    assert body["chat_template_kwargs"] == {"enable_thinking": False}
    assert api.runtime.generation.constraint.schema == {"type": "object"}
    assert ignored(response) == []


@pytest.mark.parametrize(
    ("sent", "schema"),
    [
        *((each, {"type": "object"}) for each in ("json", {})),
        *((each, SCHEMA) for each in (SCHEMA, json.dumps(SCHEMA))),
        *((each, None) for each in ("", None)),
    ],
)
async def test_format_is_a_constraint(api, chat, sent, schema):
    assert (await chat(format=sent)).is_success
    assert getattr(api.runtime.generation.constraint, "schema", None) == schema


@pytest.mark.parametrize(
    ("think", "enabled", "effort"),
    [(None, None, None), (True, True, None), (False, False, None), ("high", True, "high")],
)
async def test_think_switches_reasoning_and_sets_its_effort(api, chat, think, enabled, effort):
    await chat(think=think)
    body = api.runtime.body
    assert body.get("chat_template_kwargs", {}).get("enable_thinking") is enabled
    assert body.get("reasoning_effort") == effort


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"options": {"num_predict": "many"}}, "num_predict"),
        ({"options": {"repeat_penalty": -1}}, "repeat_penalty"),
        ({"options": {"mirostat": "on"}}, "mirostat"),
        ({"options": "fast"}, "options"),
        ({"options": dict.fromkeys(map(str, range(2000)), 1)}, "options"),
        ({"format": "xml"}, "format"),
        ({"format": "{unfinished"}, "format"),
        ({"think": "hard"}, "think"),
        ({"top_logprobs": 21}, "top_logprobs"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"model": "emb"}, "model"),
    ],
)
async def test_a_bad_field_is_refused_under_the_name_that_it_came_by(api, chat, fields, named):
    assert ollama_refusal(await chat(**fields)).startswith(f"`{named}`")
    assert not api.runtime.asked


async def test_a_prompt_is_cut_only_if_that_is_asked_for(api, chat):
    await chat(options={"num_ctx": 16})
    assert api.runtime.job.truncation is None
    await chat(truncate=True)
    assert api.runtime.job.truncation is not None


@pytest.mark.parametrize("kind", ["application/x-www-form-urlencoded", "text/plain"])
async def test_the_body_is_json_whatever_its_header_says(api, kind):
    for route, fields in (("chat", {"messages": HELLO}), ("show", {})):
        body = json.dumps({"model": "m:latest", **fields})
        response = await api.http.post(
            f"/api/{route}", content=body, headers={"content-type": kind}
        )
        assert response.is_success, response.text
