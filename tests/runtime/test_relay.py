"""A runtime in the test's own loop, in front of a server that answers exactly as it is told to."""

import asyncio
import gc
import weakref

import httpx
import pytest

from engines.messages import Delta, Generation
from gateway.api.app import create_app
from gateway.config.load import parse_config
from gateway.errors import GatewayError
from gateway.runtime.request import Job
from gateway.runtime.runtime import Runtime
from tests.support.asking import chat
from tests.support.gateway import one_model
from tests.support.scripted_app import HELLO, events
from tests.support.wire_server import CUT, DONE, chunk, event

WHOLE = [chunk("Hi", "stop"), DONE]


async def ignore(event):
    pass


class SlowClient:
    """Takes a token, and then waits until `flowing` is set."""

    def __init__(self):
        self.deltas = []
        self.flowing, self.paused = asyncio.Event(), asyncio.Event()

    async def emit(self, event):
        if isinstance(event, Delta):
            self.deltas.append(event)
            self.paused.set()
            await self.flowing.wait()


class Body(dict):
    """Unlike a plain dict, it can be referred to weakly."""


@pytest.fixture(params=["127.0.0.1", "localhost"])
async def runtime(wire, request):
    """The address is reached by `LocalTransport`, and the name by `NetworkTransport`."""
    url = wire.url.replace("127.0.0.1", request.param)
    config = one_model(only={"engine": "openai", "url": f"{url}/v1"})
    async with Runtime(parse_config(config, "test")) as runtime:
        yield runtime


@pytest.fixture
async def job(runtime):
    return Job(id="1", model=await runtime.model("m"), size_bytes=2, prompt_tokens=1)


@pytest.mark.parametrize(
    "first",
    [
        pytest.param([event({"error": {"code": 500, "message": "Oops"}})], id="error"),
        pytest.param([b": wait\n\n", CUT], id="cut"),
        pytest.param([CUT], id="cut before the head"),
        pytest.param([chunk("Hi", "stop"), CUT], id="cut after the end"),
    ],
)
async def test_a_body_that_met_a_fault_is_freed_without_the_collector(wire, runtime, job, first):
    replies = iter([first, WHOLE])
    wire.routes["/v1/chat/completions"] = lambda body: next(replies)
    request = Generation("chat", Body(chat("Hi").body))
    body = weakref.ref(request.body)
    gc.disable()
    try:
        assert (await runtime.stream(job, request, ignore)).reason == "stop"
        del request
        await asyncio.sleep(0)
        assert body() is None
    finally:
        gc.enable()


async def test_a_stream_that_waits_for_its_client_still_hears_of_a_shutdown(wire, runtime, job):
    wire.answers(chunk("a"), asyncio.Event())
    client = SlowClient()
    streaming = asyncio.create_task(runtime.stream(job, chat("Hi"), client.emit))
    await client.paused.wait()
    runtime.abort()
    client.flowing.set()
    with pytest.raises(GatewayError, match="stopping"):
        await asyncio.wait_for(streaming, 10)


async def test_a_slow_client_holds_the_answer_back_and_loses_nothing(wire, runtime, job):
    wire.answers(chunk("a"), more := asyncio.Event(), chunk("b"), chunk("c", "stop"), DONE)
    client = SlowClient()
    streaming = asyncio.create_task(runtime.stream(job, chat("Hi"), client.emit))
    await client.paused.wait()
    more.set()
    await asyncio.sleep(0.05)
    assert client.deltas == [Delta("a")]
    client.flowing.set()
    assert (await streaming).reason == "stop"
    assert client.deltas == [Delta("a"), Delta("b"), Delta("c")]


async def test_a_bug_in_the_consumer_reaches_the_caller_and_hangs_up(wire, runtime, job):
    async def buggy(event):
        if event == Delta("b"):
            raise KeyError

    wire.answers(chunk("a"), chunk("b"), asyncio.Event())
    with pytest.raises(KeyError):
        await runtime.stream(job, chat("Hi"), buggy)
    await wire.hung_up.wait()


async def test_cancelling_a_stream_that_waits_for_its_client_hangs_up(wire, runtime, job):
    wire.answers(chunk("a"), asyncio.Event())
    client = SlowClient()
    streaming = asyncio.create_task(runtime.stream(job, chat("Hi"), client.emit))
    await client.paused.wait()
    streaming.cancel()
    await wire.hung_up.wait()
    assert streaming.cancelled()


async def test_a_chat_streams_through_the_whole_app_as_plain_asgi(wire, runtime):
    wire.answers(chunk("Hi"), chunk(" there", "stop"), DONE)
    transport = httpx.ASGITransport(create_app(runtime))
    async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
        body = {"model": "m", "messages": HELLO, "stream": True}
        response = await client.post("/v1/chat/completions", json=body)
    assert (response.status_code, response.headers["x-gearshift-variant"]) == (200, "only")
    *chunks, done = events(response)
    choices = [each["choices"][0] for each in chunks]
    assert [choice["delta"].get("content") for choice in choices] == ["", "Hi", " there", None]
    assert (choices[-1]["finish_reason"], done) == ("stop", "[DONE]")
