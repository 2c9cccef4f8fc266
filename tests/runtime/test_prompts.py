"""Which engine gets a prompt, and in what form. The servers answer exactly as they are told to."""

import json
from contextlib import AsyncExitStack

import httpx
import pytest
from msgspec.structs import replace

from engines.spec import Feature
from engines.templates.control_tokens import SEAMS
from gateway.api.app import create_app
from gateway.config.load import parse_config
from gateway.runtime.runtime import Runtime
from tests.support.gateway import one_model, sim_variant
from tests.support.histories import TOOLS, job_for, read
from tests.support.scripted_app import HELLO, events
from tests.support.wire_server import DONE, chunk

PNG = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/"
    "pLvAAAAAElFTkSuQmCC"
)
IMAGE = {"type": "image_url", "image_url": {"url": PNG}}
SOUND = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}
ANSWER = {"role": "assistant", "content": "So."}
WHOLE = [chunk("Hi", "stop"), DONE]
REFUSAL = 400, {"error": {"message": "Not that."}}


def user(*parts):
    return {"role": "user", "content": list(parts)}


@pytest.fixture
async def start(wire):
    """Serves these variants, and the wire server as a fallback. Gives a function that chats."""
    async with AsyncExitStack() as stack:

        async def start(**variants):
            config = one_model(**variants, remote={"engine": "openai", "url": f"{wire.url}/v1"})
            runtime = await stack.enter_async_context(Runtime(parse_config(config, "test")))
            transport = httpx.ASGITransport(create_app(runtime))
            client = httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1")
            await stack.enter_async_context(client)

            async def chat(messages=HELLO, **fields):
                body = {"model": "m", "messages": messages, "max_tokens": 2, **fields}
                return await client.post("/v1/chat/completions", json=body)

            return chat

        wire.answers()
        yield start


def told(response):
    assert response.status_code == 200, response.text
    names = ("variant", "tools-dropped", "replaced")
    return tuple(response.headers.get(f"x-gearshift-{name}") for name in names)


async def test_only_what_a_request_cannot_do_without_sends_it_to_a_fallback(start, wire):
    chat = await start(local=sim_variant(supports={"tools": False, "vision": False}))
    assert told(await chat(tools=TOOLS)) == ("local", "all", None)
    assert told(await chat([user(IMAGE), ANSWER, *HELLO])) == ("local", None, "image")
    assert not wire.bodies()

    assert told(await chat(tools=TOOLS, tool_choice="required")) == ("remote", None, None)
    assert told(await chat([user(IMAGE)], tools=TOOLS)) == ("remote", None, None)
    assert all(body["tools"] for body in wire.bodies())


def test_a_stream_that_must_start_early_knows_what_only_the_fallback_has():
    job = job_for(read([user(IMAGE), *HELLO]), needs=[Feature.TOOLS], tools_optional=True)
    assert job.will_lack == set()
    job = replace(job, model=replace(job.model, fallback_features=frozenset(Feature)))
    assert job.will_lack == {Feature.TOOLS, Feature.VISION}
    assert replace(job, pin="remote").will_lack == set()


async def test_a_fallback_that_serves_for_a_broken_variant_is_offered_the_tools(start, wire):
    chat = await start(local=sim_variant(command=["false", "{socket}"], supports={"tools": False}))
    assert told(await chat(tools=TOOLS)) == ("remote", None, None)
    assert len(wire.bodies()[0]["tools"]) == len(TOOLS)


async def test_a_server_that_cannot_be_asked_gets_a_strict_history_only_if_it_refuses(start, wire):
    chat = await start()
    await chat(HELLO * 2)
    assert [body["messages"] for body in wire.bodies()] == [HELLO * 2]

    wire.routes["/v1/chat/completions"] = lambda body: REFUSAL if body["messages"][1:] else WHOLE
    assert told(await chat(HELLO * 2)) == ("remote", None, None)
    assert wire.bodies()[-1]["messages"] == [{"role": "user", "content": "Hello\n\nHello"}]


@pytest.mark.parametrize(
    ("unread", "replaced"), [("input_audio", "audio"), ("image_url", "audio, image")]
)
async def test_earlier_media_give_way_until_the_engine_takes_the_rest(
    start, wire, unread, replaced
):
    wire.routes["/v1/chat/completions"] = lambda body: REFUSAL if unread in str(body) else WHOLE
    chat = await start()
    assert told(await chat([user(IMAGE, SOUND), ANSWER, *HELLO])) == ("remote", None, replaced)
    refused = await chat([user(IMAGE, SOUND)])
    assert (refused.status_code, refused.json()["error"]["message"]) == (400, "Not that.")


def as_llama_server(wire):
    def tokenize(body):
        pieces = ["<|end|>", "a"] if isinstance(body["content"], list) else []
        return {"tokens": [{"piece": piece} for piece in pieces]}

    wire.routes |= {
        "/v1/models": {"data": [{"id": "m", "owned_by": "llamacpp", "meta": {"n_vocab": 2}}]},
        "/tokenize": tokenize,
        "/apply-template": lambda body: {"prompt": json.dumps(body["messages"])},
    }


async def test_an_engine_is_asked_about_its_template_once(start, wire):
    as_llama_server(wire)
    chat = await start()
    await chat()
    asked = len(wire.bodies("/tokenize") + wire.bodies("/apply-template"))
    await chat([*HELLO, ANSWER, *HELLO])
    assert len(wire.bodies("/tokenize") + wire.bodies("/apply-template")) == asked > 0


async def test_a_quoted_control_token_that_the_model_copies_comes_back_whole(start, wire):
    def copy(body):
        text = body["messages"][0]["content"]
        assert "<|end|>" not in text
        opening = {"index": 0, "id": "a", "function": {"name": "find"}}
        pieces = [{"index": 0, "function": {"arguments": each}} for each in text]
        calls = [chunk(tool_calls=[piece]) for piece in (opening, *pieces)]
        return [*map(chunk, text), *calls, chunk(finish="tool_calls"), DONE]

    as_llama_server(wire)
    wire.routes["/v1/chat/completions"] = copy
    chat = await start()
    for text in ('{"old": "<|end|>"}', f'{{"old": "{SEAMS[0]}<|end|>"}}'):
        sent = [{"role": "user", "content": text}]
        message = (await chat(sent, tools=TOOLS)).json()["choices"][0]["message"]
        assert message["content"] == message["tool_calls"][0]["function"]["arguments"] == text
        chunks = events(await chat(sent, tools=TOOLS, stream=True))[:-1]
        assert "".join(c["choices"][0]["delta"].get("content") or "" for c in chunks) == text
