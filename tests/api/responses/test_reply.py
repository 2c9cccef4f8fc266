import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from engines.messages import Delta, Finish, ToolCallDelta, Usage
from gateway.errors import Code, GatewayError
from tests.support.scripted_app import ROUTE, events

LS = {"type": "function", "name": "ls", "parameters": {}, "strict": False}
TOOLS = [
    {"type": "custom", "name": "patch"},
    {"type": "namespace", "name": "fs", "description": "Files.", "tools": [LS]},
]
ASK = {"model": "m", "input": "Hi", "tools": TOOLS}
EVENT = TypeAdapter(ResponseStreamEvent)


async def streamed(api):
    sent = events(await api.post("responses", **ASK, stream=True))
    assert [event["sequence_number"] for event in sent] == list(range(len(sent)))
    return [EVENT.validate_python(event) for event in sent]


async def test_reasoning_text_and_calls_are_items_under_the_clients_own_names(api):
    calls = [ToolCallDelta(0, "a", "fs__ls", "{}"), ToolCallDelta(1, "b", "patch", '{"input":')]
    calls.append(ToolCallDelta(1, arguments='"+x\\n"}'))
    deltas = [Delta(reasoning="hm"), Delta("On it."), *(Delta(tool_calls=(c,)) for c in calls)]
    api.runtime.script = [ROUTE, *deltas, Finish("tool_calls", Usage(10, 5, 4, 1))]
    whole = await api.openai.responses.create(**ASK)
    async with api.openai.responses.stream(**ASK) as stream:
        assembled = await stream.get_final_response()
    for response in (whole, assembled):
        thought, _, function, custom = response.output
        assert (thought.content[0].text, response.output_text) == ("hm", "On it.")
        assert (thought.summary[0].text, response.usage.output_tokens_details.reasoning_tokens) == (
            "hm",
            1,
        )
        assert (function.namespace, function.name, function.call_id) == ("fs", "ls", "a")
        assert (custom.type, custom.input) == ("custom_tool_call", "+x\n")
        assert len({item.id for item in response.output}) == 4
        assert (response.status, response.usage.total_tokens) == ("completed", 15)
    sent = await streamed(api)
    done = [event.item for event in sent if event.type == "response.output_item.done"]
    assert done == sent[-1].response.output
    assert [e.delta for e in sent if e.type == "response.reasoning_summary_text.delta"] == ["hm"]


async def test_a_response_repeats_its_settings_with_those_that_were_left_out(api):
    function = {"type": "function", "name": "ls"}
    choice = {"type": "allowed_tools", "tools": [function]}
    tools = [function, {"type": "web_search"}]
    response = await api.post("responses", input="Hi", tools=tools, tool_choice=choice, text={})
    absent = {"description": None, "parameters": None, "strict": None, "defer_loading": False}
    assert response.json()["completed_at"] >= response.json()["created_at"]
    assert {
        "tools": [function | absent],
        "tool_choice": choice | {"mode": "auto"},
        "text": {"format": {"type": "text"}},
        "truncation": "disabled",
        "service_tier": "default",
        "store": True,
        "background": False,
        **dict.fromkeys(("frequency_penalty", "presence_penalty", "top_logprobs"), 0),
        **dict.fromkeys(("previous_response_id", "reasoning", "max_tool_calls")),
        **dict.fromkeys(("safety_identifier", "prompt_cache_key", "max_output_tokens")),
    }.items() <= response.json().items()


async def test_text_streams_in_openais_order(api):
    assert [event.type.removeprefix("response.") for event in await streamed(api)] == [
        "created",
        "in_progress",
        "output_item.added",
        "content_part.added",
        "output_text.delta",
        "output_text.delta",
        "output_text.done",
        "content_part.done",
        "output_item.done",
        "completed",
    ]


async def test_an_answer_cut_by_its_length_is_incomplete(api):
    api.runtime.script = [ROUTE, Delta("a"), Finish("length", Usage(1, 1))]
    last = (await streamed(api))[-1]
    assert last.type == "response.incomplete"
    for response in (last.response, await api.openai.responses.create(**ASK)):
        assert response.status == response.output[0].status == "incomplete"
        assert response.incomplete_details.reason == "max_output_tokens"


async def test_a_cut_stream_fails_for_the_sdk_and_for_clients_that_read_the_response(api):
    api.runtime.script = [ROUTE, Delta("a"), GatewayError(Code.ENGINE_UNAVAILABLE, "It died.")]
    last = (await streamed(api))[-1]
    assert (last.type, last.response.error.message) == ("response.failed", "It died.")
    with pytest.raises(openai.APIError, match="It died"):
        async with api.openai.responses.stream(**ASK) as stream:
            await stream.until_done()
