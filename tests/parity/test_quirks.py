"""What the tiny real model cannot be made to do: reason, call two tools, and break off."""

import json

import anthropic
import openai
import pytest

from tests.parity.shared import NAMES, PLACE, user
from tests.support.gateway import running_gateway
from tests.support.quirky_engine import THOUGHT, quirky_variant

TOOLS = [{"type": "function", "function": {"name": name, "parameters": PLACE}} for name in NAMES]
REASONING = "".join(THOUGHT)


@pytest.fixture(scope="module")
def quirky(tmp_path_factory):
    models = {
        "m": {"variants": {"quirky": quirky_variant(supports={"continuation": False})}},
        "plain": {"variants": {"quirky": quirky_variant(supports={"tools": False})}},
    }
    with running_gateway(tmp_path_factory.mktemp("quirks"), {"models": models}) as gateway:
        yield gateway


@pytest.fixture
def anthropics(quirky):
    with anthropic.Anthropic(base_url=quirky.url, api_key="-", max_retries=0) as client:
        yield client


def test_reasoning_and_calls_without_indexes_or_ids_reach_the_chat_helper(quirky):
    ask = {"model": "m", "messages": user("[think] [calls]"), "tools": TOOLS}
    with quirky.openai.chat.completions.stream(**ask) as stream:
        [choice] = stream.get_final_completion().choices
    calls = choice.message.tool_calls
    assert choice.message.reasoning == choice.message.reasoning_content == REASONING
    assert [call.function.name for call in calls] == NAMES
    assert [json.loads(call.function.arguments) for call in calls] == [{"city": "Paris"}] * 2
    assert len({call.id for call in calls}) == 2
    assert choice.finish_reason == "tool_calls"


def test_they_reach_the_responses_helper(quirky):
    tools = [{"type": "function", **tool["function"]} for tool in TOOLS]
    with quirky.openai.responses.stream(model="m", input="[think] [calls]", tools=tools) as stream:
        thought, *calls = stream.get_final_response().output
    assert (thought.content[0].text, [call.name for call in calls]) == (REASONING, NAMES)


def test_they_reach_anthropics_helper(anthropics):
    tools = [{"name": name, "input_schema": PLACE} for name in NAMES]
    ask = {"model": "m", "messages": user("[think] [calls]"), "tools": tools, "max_tokens": 99}
    with anthropics.messages.stream(**ask) as stream:
        thought, *uses = stream.get_final_message().content
    assert (thought.thinking, [use.name for use in uses]) == (REASONING, NAMES)


def test_a_side_task_does_not_reason(quirky):
    reply = quirky.chat("[think]", headers={"x-gearshift-task": "title"}).json()
    assert "reasoning" not in reply["choices"][0]["message"]


def test_a_stream_that_just_stops_raises_in_every_dialect(quirky, anthropics):
    ask = {"model": "m", "messages": user("[cut]"), "max_tokens": 9, "stream": True}
    with pytest.raises(openai.APIError, match="ended before"):
        list(quirky.openai.chat.completions.create(**ask))
    assert quirky.chat().is_success  # Or the engine would be restarted for failing time after time.
    with pytest.raises(openai.APIError, match="ended before"):
        list(quirky.openai.responses.create(model="m", input="[cut]", stream=True))
    assert quirky.chat().is_success
    with pytest.raises(anthropic.APIStatusError, match="ended before"):
        list(anthropics.messages.create(**ask))


def test_a_model_without_tools_serves_an_offer_and_refuses_a_demand(quirky):
    offered = quirky.chat("[calls]", model="plain", tools=TOOLS)
    assert offered.json()["choices"][0]["message"]["content"]
    assert offered.headers["x-gearshift-tools-dropped"] == "all"
    demanded = quirky.chat(model="plain", tools=TOOLS, tool_choice="required")
    assert demanded.status_code == 400
    assert "tools" in demanded.json()["error"]["message"]
