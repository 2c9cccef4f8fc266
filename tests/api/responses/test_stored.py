import asyncio

import openai
import pytest

from engines.messages import Delta, Finish, ToolCallDelta, Usage
from engines.offload import LARGE_BYTES
from gateway.config.schema import Limits
from gateway.errors import Code, GatewayError
from tests.support.scripted_app import HELLO, ROUTE, events, refused_field

ANSWER = {"role": "assistant", "content": "Hi there"}
MORE = {"role": "user", "content": "More"}


async def respond(api, input="Hello", **fields):
    response = await api.post("responses", input=input, **fields)
    return events(response)[-1]["response"] if fields.get("stream") else response.json()


def limit(api, **limits):
    api.runtime.config = api.runtime.config.model_copy(update={"limits": Limits(**limits)})


async def is_absent(api, response, headers=None):
    """True if nothing can reach it, and a client that tries is told what to do."""
    reference = {"type": "item_reference", "id": response["output"][0]["id"]}
    for fields in ({"previous_response_id": response["id"]}, {"input": [reference, MORE]}):
        refusal = await api.post("responses", headers, **{"input": "More", **fields})
        assert refused_field(refusal) in ("previous_response_id", "input[0]")
        assert "`store: false`" in refusal.text
    path = f"/v1/responses/{response['id']}"
    routes = [("GET", path), ("GET", f"{path}/input_items"), ("DELETE", path)]
    return {(await api.http.request(*r, headers=headers)).status_code for r in routes} == {404}


@pytest.mark.parametrize("stream", [False, True])
async def test_a_chain_has_every_item_but_only_the_last_instructions(api, stream):
    first = await respond(api, instructions="A", stream=stream)
    second = await respond(api, "More", previous_response_id=first["id"], stream=stream)
    third = await respond(api, "More", previous_response_id=second["id"], instructions="B")
    system = {"role": "system", "content": "B"}
    assert api.runtime.body["messages"] == [system, *HELLO, ANSWER, MORE, ANSWER, MORE]
    assert third["previous_response_id"] == second["id"]


@pytest.mark.parametrize("form", [{"type": "item_reference"}, {}])
async def test_references_give_the_prompt_that_the_items_themselves_give(api, form):
    call = Delta(tool_calls=(ToolCallDelta(0, "a", "f", "{}"),))
    api.runtime.script = [ROUTE, Delta(reasoning="hm"), Delta("So"), call, Finish("tool_calls")]
    output = (await respond(api))["output"]
    result = {"type": "function_call_output", "call_id": "a", "output": "ok"}
    await respond(api, [*HELLO, *output, result])
    expected = api.runtime.body["messages"]
    await respond(api, [*HELLO, *({"id": item["id"]} | form for item in output), result])
    assert len(api.runtime.asked) == 3
    assert api.runtime.body["messages"] == expected


async def test_the_sdk_retrieves_lists_and_deletes(api):
    responses = api.openai.responses
    first = await responses.create(model="m", input=[*HELLO, ANSWER, MORE], instructions="A")
    second = await responses.create(model="m", input="Last", previous_response_id=first.id)
    assert await responses.retrieve(first.id) == first

    pages = responses.input_items.list(second.id, limit=2)
    texts = [item.content[0].text async for item in pages]
    assert texts == ["Last", "Hi there", "More", "Hi there", "Hello"]

    await responses.delete(first.id)
    assert await is_absent(api, first.to_dict())
    await responses.create(model="m", input="Again", previous_response_id=second.id)
    assert len(api.runtime.body["messages"]) == 7
    with pytest.raises(openai.BadRequestError, match="Events are not stored"):
        await responses.retrieve(second.id, stream=True)


async def test_a_response_belongs_to_its_key_and_not_to_the_keys_name(api):
    api.runtime.configure(api_keys=["first", "second"])
    mine, theirs = {"x-api-key": "first"}, {"x-api-key": "second"}
    response = await respond(api, headers=mine)
    assert await is_absent(api, response, theirs)
    assert (await api.http.get(f"/v1/responses/{response['id']}", headers=mine)).json() == response

    api.runtime.configure(api_keys=["second"])  # It is now `key1`.
    assert await is_absent(api, response, theirs)


@pytest.mark.parametrize(
    ("fields", "limits"),
    [({"store": False}, {}), ({}, {"max_stored_bytes": 0}), ({}, {"max_stored_bytes": "1kB"})],
)
async def test_a_response_that_is_not_kept_says_so(api, fields, limits):
    limit(api, **limits)
    response = await respond(api, **fields)
    assert (response["store"], api.runtime.responses.size_bytes) == (False, 0)
    assert await is_absent(api, response)


async def test_the_items_of_a_failed_stream_can_be_referred_to(api):
    api.runtime.script = [ROUTE, Delta("Hi th"), GatewayError(Code.ENGINE_UNAVAILABLE, "It died.")]
    [item] = (await respond(api, stream=True))["output"]
    await respond(api, [*HELLO, {"type": "item_reference", "id": item["id"]}, MORE])
    assert api.runtime.body["messages"][1] == {"role": "assistant", "content": "Hi th"}


@pytest.mark.parametrize("words", [1, LARGE_BYTES])
async def test_a_stream_that_its_client_left_is_kept_as_far_as_it_went(api, monkeypatch, words):
    monkeypatch.setattr("secrets.token_hex", lambda size: "ab" * size)

    def script(job):
        yield from (ROUTE, Delta("Hi th"))
        request.cancel()
        yield asyncio.Event()

    api.runtime.script = script
    request = asyncio.create_task(respond(api, "Hi " * words, stream=True))
    await asyncio.wait([request])
    response = await api.openai.responses.retrieve("resp_" + "ab" * 12)
    assert (response.status, response.output_text) == ("cancelled", "Hi th")


async def test_references_cannot_add_up_to_more_than_a_request_may_be(api):
    limit(api, max_body=10_000)
    api.runtime.script = [ROUTE, Delta("a" * 4000), Finish("stop", Usage(1))]
    reference = {"id": (await respond(api))["output"][0]["id"]}
    refusal = await respond(api, [reference] * 3)
    assert refusal["error"]["code"] == "request_too_large"
