import anthropic
import pytest

from tests.parity.shared import CITIES, NAMES, PLACE, STORY, TOO_LONG, WEATHER, Place, user

ASK = {"model": "m", "messages": user(STORY), "max_tokens": 8, "extra_body": {"temperature": 0}}
TOOLS = [{"name": name, "input_schema": PLACE, "strict": True} for name in NAMES]


def create(claude, **fields):
    return claude.messages.create(**ASK | fields)


def assemble(claude, **fields):
    with claude.messages.stream(**ASK | fields) as stream:
        return stream.get_final_message()


@pytest.fixture(params=[create, assemble])
def ask(request, claude):
    return lambda **fields: request.param(claude, **fields)


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_a_message_says_what_the_same_chat_says(client, ask):
    messages = [{"role": "system", "content": "Be grim."}, *user(STORY)]
    chat = client.chat.completions.create(model="m", messages=messages, max_tokens=8, temperature=0)
    message = ask(system="Be grim.")
    assert [block.text for block in message.content] == [chat.choices[0].message.content]
    assert (message.model, message.stop_reason) == ("m", "max_tokens")
    assert (prompt_tokens(message), message.usage.output_tokens) == (chat.usage.prompt_tokens, 8)


def test_a_stream_starts_with_the_length_of_the_prompt(claude, variant):
    create(claude, max_tokens=1)
    start, *_, ending, _ = claude.messages.create(**ASK, stream=True)
    if variant == "quirky":  # It counts only at the end, so this is an estimate.
        assert prompt_tokens(start.message) == pytest.approx(prompt_tokens(ending), rel=0.5)
    else:
        assert prompt_tokens(start.message) == prompt_tokens(ending)
    if variant == "llamacpp":
        cached = start.message.usage.cache_read_input_tokens
        assert cached == ending.usage.cache_read_input_tokens > 0


def test_the_stop_sequence_is_named(ask):
    stop = ask().content[0].text.split()[3]
    message = ask(stop_sequences=["never said", stop])
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", stop)


def test_a_prefilled_answer_is_continued(ask):
    start = ask(max_tokens=4).content[0].text
    rest = ask(messages=[*user(STORY), {"role": "assistant", "content": start}], max_tokens=4)
    assert start + rest.content[0].text == ask().content[0].text


def test_a_schema_is_enforced(claude):
    fields = ASK | {"messages": user(WEATHER), "max_tokens": 40, "output_format": Place}
    assert claude.messages.parse(**fields).parsed_output.city in CITIES


def test_a_tool_is_used_and_taken_back_with_its_result(claude):
    first = assemble(
        claude,
        messages=user(WEATHER),
        tools=TOOLS,
        tool_choice={"type": "tool", "name": "get_weather"},
        max_tokens=80,
    )
    [use] = first.content
    assert (first.stop_reason, use.name) == ("tool_use", "get_weather")
    assert use.input["city"] in CITIES

    result = {"type": "tool_result", "tool_use_id": use.id, "content": "It is sunny."}
    messages = [*user(WEATHER), {"role": "assistant", "content": first.content}, *user([result])]
    second = create(claude, messages=messages, tools=TOOLS, tool_choice={"type": "none"})
    assert [block.type for block in second.content] == ["text"]
    assert prompt_tokens(second) > prompt_tokens(first)


def test_a_count_is_exact_unless_it_says_that_it_is_not(claude):
    fields = {"model": "m", "messages": user(WEATHER), "tools": TOOLS}
    raw = claude.messages.with_raw_response.count_tokens(**fields)
    tolerance = 0.5 if "x-gearshift-estimated" in raw.headers else 0
    used = prompt_tokens(create(claude, **fields, max_tokens=1))
    assert raw.parse().input_tokens == pytest.approx(used, rel=tolerance)


def test_a_prompt_too_long_is_refused_in_anthropics_words(ask):
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as refusal:
        ask(messages=user(TOO_LONG))
    anthropic.types.ErrorResponse.model_validate(refusal.value.body)
