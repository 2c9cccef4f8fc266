import json

import openai
import pytest

from tests.parity.shared import CITIES, NAMES, PLACE, STORY, TOO_LONG, WEATHER, Place, user

ASK = {"model": "m", "messages": user(STORY), "max_tokens": 8, "temperature": 0}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": PLACE, "strict": True}}
    for name in NAMES
]
NAMED = {"type": "function", "function": {"name": "get_weather"}}
CALLING = ASK | {"messages": user(WEATHER), "tools": TOOLS, "max_tokens": 80}
COUNTED = {"include_usage": True}


def create(client, **fields):
    return client.chat.completions.create(**ASK | fields)


def text(client, **fields):
    return create(client, **fields).choices[0].message.content


def assemble(client, **fields):
    """The stream helper's view of an answer, whether or not its length cut it short."""
    with client.chat.completions.stream(**ASK | fields, stream_options=COUNTED) as stream:
        return stream.until_done().current_completion_snapshot


@pytest.fixture(params=[create, assemble])
def ask(request, client):
    return lambda **fields: request.param(client, **fields)


def test_a_reply_has_openais_fields_and_none_of_the_engines(client, variant):
    raw = client.chat.completions.with_raw_response.create(**ASK)
    completion = raw.parse()
    [choice] = completion.choices
    assert (completion.model, completion.system_fingerprint) == ("m", variant)
    assert (choice.finish_reason, choice.logprobs, choice.message.tool_calls) == (
        "length",
        None,
        None,
    )
    assert not (completion.model_extra or choice.model_extra or choice.message.model_extra)
    assert completion.usage.completion_tokens == 8
    assert completion.usage.total_tokens == completion.usage.prompt_tokens + 8
    assert raw.headers["x-gearshift-variant"] == variant
    assert raw.headers["x-gearshift-reason"]
    assert raw.headers["x-request-id"]


def test_a_stream_has_one_shape_and_the_same_text(client, variant):
    chunks = list(create(client, stream=True))
    assert len({(chunk.id, chunk.created) for chunk in chunks}) == 1
    assert {(c.model, c.system_fingerprint, c.usage) for c in chunks} == {("m", variant, None)}
    first, *middle, last = (chunk.choices[0] for chunk in chunks)
    assert first.delta.to_dict() == {"role": "assistant", "content": ""}
    assert {(*choice.delta.to_dict(), choice.finish_reason) for choice in middle} == {
        ("content", None)
    }
    assert (last.delta.to_dict(), last.finish_reason) == ({}, "length")
    assert "".join(choice.delta.content for choice in middle) == text(client)


def test_usage_comes_last_with_no_choices(client):
    *chunks, last = create(client, stream=True, stream_options=COUNTED)
    assert not any(chunk.usage for chunk in chunks)
    assert (last.choices, last.usage.completion_tokens) == ([], 8)


def test_harmless_oddities_change_nothing(client):
    parts = [{"role": "user", "content": [{"type": "text", "text": STORY}], "name": None}]
    odd = {"tools": [], "stop": "", "seed": None, "stream_options": COUNTED, "n": 1}
    assert text(client, messages=parts, **odd, extra_body={"unheard_of": 1}) == text(client)


def test_a_developer_is_the_system(client):
    def told(role):
        reply = create(client, messages=[{"role": role, "content": "Be grim."}, *user(STORY)])
        return reply.choices[0].message.content, reply.usage.prompt_tokens

    assert told("developer") == told("system")


def test_max_completion_tokens_beats_max_tokens(client):
    assert create(client, max_completion_tokens=3).usage.completion_tokens == 3


@pytest.mark.parametrize("max_tokens", [2040, 32000])
def test_max_tokens_beyond_the_context_is_only_a_limit(client, max_tokens):
    stop = text(client).split()[1]
    assert create(client, max_tokens=max_tokens, stop=stop).choices[0].finish_reason == "stop"


def test_a_stop_string_ends_the_answer_and_is_left_out(client, ask):
    whole = text(client)
    stop = whole.split()[3]
    [choice] = ask(stop=stop).choices
    assert (choice.message.content, choice.finish_reason) == (whole.partition(stop)[0], "stop")


def test_a_seed_repeats_an_answer_and_another_does_not(client):
    # A cached prompt gives slightly different logits, so the two that must agree come last.
    other, first, again = (text(client, temperature=2, seed=seed) for seed in (5, 2**40, 2**40))
    assert first == again != other


def test_n_answers_differ_and_may_outnumber_the_slots(ask):
    completion = ask(n=3, temperature=2, seed=1, max_tokens=4)
    assert [choice.index for choice in completion.choices] == [0, 1, 2]
    assert len({choice.message.content for choice in completion.choices}) == 3
    assert completion.usage.completion_tokens == 12
    assert completion.usage.prompt_tokens == ask(max_tokens=1).usage.prompt_tokens


def test_n_answers_are_allowed_at_temperature_zero(client):
    assert len(create(client, n=2, max_tokens=1).choices) == 2


def test_a_full_bias_forces_a_token(client):
    one, three = (text(client, logit_bias={"1000": 100}, max_tokens=count) for count in (1, 3))
    assert three == one * 3


@pytest.mark.parametrize("alternatives", [None, 2])
def test_logprobs_have_just_the_alternatives_asked_for(ask, alternatives):
    [choice] = ask(logprobs=True, top_logprobs=alternatives, max_tokens=4).choices
    tokens = choice.logprobs.content
    assert b"".join(bytes(token.bytes) for token in tokens).decode() == choice.message.content
    assert {len(token.top_logprobs) for token in tokens} == {alternatives or 0}
    assert all(token.logprob <= 0 and not token.model_extra for token in tokens)


def test_a_last_assistant_message_is_a_finished_turn_unless_it_is_continued(client):
    whole = text(client)
    start = text(client, max_tokens=4)
    messages = [*user(STORY), {"role": "assistant", "content": start}]
    flags = {"continue_final_message": True, "add_generation_prompt": False}
    continued = create(client, messages=messages, max_tokens=4, extra_body=flags)
    assert start + continued.choices[0].message.content == whole
    assert create(client, messages=messages).usage.prompt_tokens > continued.usage.prompt_tokens
    assert create(client, messages=messages + messages[1:], max_tokens=1).choices


def test_a_schema_is_enforced(client):
    fields = ASK | {"messages": user(WEATHER), "max_tokens": 40, "response_format": Place}
    assert client.chat.completions.parse(**fields).choices[0].message.parsed.city in CITIES


def test_json_object_is_enforced(client):
    assert text(client, response_format={"type": "json_object"}).lstrip().startswith("{")


@pytest.mark.parametrize("choice", [NAMED, "required"], ids=["named", "required"])
def test_a_demanded_call_is_made(ask, choice):
    [answer] = ask(**CALLING, tool_choice=choice, parallel_tool_calls=False).choices
    [call] = answer.message.tool_calls
    assert answer.finish_reason == "tool_calls"
    assert call.id
    assert call.function.name == "get_weather" or choice == "required"
    assert json.loads(call.function.arguments)["city"] in CITIES


def test_a_call_cut_by_its_length_says_so(client):
    cut = create(client, **CALLING | {"max_tokens": 3}, tool_choice=NAMED)
    assert cut.choices[0].finish_reason == "length"


def test_a_call_and_its_result_are_taken_back_as_the_sdk_dumps_them(client):
    first = create(client, **CALLING, tool_choice=NAMED)
    said = first.choices[0].message
    result = {"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": "It is sunny."}
    messages = [*user(WEATHER), said.model_dump() | {"reasoning_content": "Hm."}, result]
    second = create(client, messages=messages, tools=TOOLS, tool_choice="none")
    assert second.choices[0].message.tool_calls is None
    assert second.usage.prompt_tokens > first.usage.prompt_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_too_long_is_refused_with_the_numbers(client, stream):
    with pytest.raises(openai.BadRequestError, match="2048") as refusal:
        create(client, messages=user(TOO_LONG), stream=stream)
    assert refusal.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    "fields",
    [{"messages": []}, {"temperature": -1}, {"max_tokens": 0}, {"max_tokens": -3}, {"user": {}}],
    ids=str,
)
def test_a_bad_value_is_refused_by_name(client, fields):
    with pytest.raises(openai.BadRequestError) as refusal:
        create(client, **fields)
    error = refusal.value
    assert (error.code, error.type, error.param) == (
        "invalid_request",
        "invalid_request_error",
        *fields,
    )


def test_an_unknown_model_is_not_found(client):
    with pytest.raises(openai.NotFoundError) as refusal:
        create(client, model="other")
    assert refusal.value.code == "model_not_found"


def test_the_model_is_listed_with_its_context_features_and_state(client):
    assert [model.id for model in client.models.list()] == ["org/m", "m"]
    model = client.models.retrieve("org/m")
    assert (model.context_length, model.state) == (2048, "ready")
    assert {"tools", "json_schema", "logprobs"} <= set(model.features)
