import json

import openai
import pytest

from tests.parity.shared import CITIES, NAMES, PLACE, STORY, TOO_LONG, WEATHER, Place, user

ASK = {"model": "m", "input": STORY, "max_output_tokens": 8, "temperature": 0}
TOOLS = [{"type": "function", "name": name, "parameters": PLACE, "strict": True} for name in NAMES]


def create(client, **fields):
    return client.responses.create(**ASK | fields)


def assemble(client, **fields):
    with client.responses.stream(**ASK | fields) as stream:
        *events, last = stream
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(deltas) == last.response.output_text
    assert last.type == f"response.{last.response.status}"
    return last.response


@pytest.fixture(params=[create, assemble])
def ask(request, client):
    return lambda **fields: request.param(client, **fields)


def test_a_response_says_what_the_same_chat_says(client, ask):
    messages = [{"role": "system", "content": "Be grim."}, *user(STORY)]
    chat = client.chat.completions.create(model="m", messages=messages, max_tokens=8, temperature=0)
    response = ask(instructions="Be grim.")
    assert response.output_text == chat.choices[0].message.content
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert response.usage.total_tokens == chat.usage.total_tokens


def test_a_schema_is_enforced(client):
    fields = ASK | {"input": WEATHER, "max_output_tokens": 40, "text_format": Place}
    with client.responses.stream(**fields) as stream:
        assert stream.get_final_response().output_parsed.city in CITIES


def test_a_call_is_made_and_taken_back_with_its_output(client):
    choice = {"type": "function", "name": "get_weather"}
    first = assemble(client, input=WEATHER, tools=TOOLS, tool_choice=choice, max_output_tokens=80)
    [call] = first.output
    assert (first.status, call.type, call.name) == ("completed", "function_call", "get_weather")
    assert json.loads(call.arguments)["city"] in CITIES

    output = {"type": "function_call_output", "call_id": call.call_id, "output": "It is sunny."}
    second = create(client, input=[*user(WEATHER), call, output], tools=TOOLS, tool_choice="none")
    assert second.output_text
    assert second.usage.input_tokens > first.usage.input_tokens


def test_a_hosted_tool_is_skipped_aloud(client):
    raw = client.responses.with_raw_response.create(**ASK, tools=[{"type": "web_search"}])
    assert raw.headers["x-gearshift-tools-dropped"] == "web_search"
    assert raw.parse().output_text == create(client).output_text


def test_a_stored_response_stands_for_the_conversation_so_far(client, ask):
    first = ask()
    whole = ask(input=[*user(STORY), *first.output, *user("Go on.")], max_output_tokens=1)
    chained = ask(input="Go on.", previous_response_id=first.id, max_output_tokens=1)
    assert chained.usage.input_tokens == whole.usage.input_tokens > first.usage.total_tokens
    assert client.responses.retrieve(first.id).output_text == first.output_text


def test_a_prompt_too_long_is_refused(ask):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 2048"):
        ask(input=TOO_LONG)
