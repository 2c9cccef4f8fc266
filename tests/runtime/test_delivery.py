"""A runtime in the test's own loop, in front of a server that answers exactly as it is told to."""

import asyncio
import gc
import weakref

import pytest

from engines.messages import Generation
from gateway.config.load import parse_config
from gateway.errors import GatewayError
from gateway.runtime.job import Job
from gateway.runtime.runtime import Runtime
from tests.support.asking import Sink, chat
from tests.support.gateway import one_model
from tests.support.wire_server import CUT, DONE, chunk, event

WHOLE = [chunk("Hi", "stop"), DONE]


class Client(Sink):
    def routed(self, route):
        pass


class Body(dict):
    """Unlike a plain dict, it can be referred to weakly."""


@pytest.fixture
async def runtime(wire):
    config = one_model(only={"engine": "openai", "url": f"{wire.url}/v1"})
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
        assert (await runtime.stream(job, request, Client())).reason == "stop"
        del request
        await asyncio.sleep(0)
        assert body() is None
    finally:
        gc.enable()


async def test_a_stream_that_waits_for_its_client_still_hears_of_a_shutdown(wire, runtime, job):
    wire.answers(chunk("a"), asyncio.Event())
    (client := Client()).flowing.clear()
    streaming = asyncio.create_task(runtime.stream(job, chat("Hi"), client))
    await client.paused.wait()
    runtime.abort()
    client.flowing.set()
    with pytest.raises(GatewayError, match="stopping"):
        await asyncio.wait_for(streaming, 10)
