"""A `RemoteInstance` and a node's server, over real HTTP and without Ray."""

import asyncio
from contextlib import aclosing

import aiohttp
import msgspec
import pytest

from engines.base import Instance, Loaded
from engines.errors import ContextOverflow, Fault, Refused
from engines.http import Endpoint, HttpClient
from engines.messages import (
    Delta,
    Embeddings,
    Finish,
    Generation,
    Logprob,
    Ranking,
    ToolCallDelta,
    Usage,
)
from gateway.cluster.node_server import NodeServer
from gateway.cluster.remote import InstanceInfo, RemoteInstance

SECRET = "only-ours"
CHAT = Generation("chat", {"messages": msgspec.Raw(b'[\n{"content": "\\u00e9"}]')}, "So", "lora")
ANSWER = [
    Delta(text="line\nbreak \u2028", reasoning="hm"),
    Delta(tool_calls=(ToolCallDelta(0, "id", "f", "{" * 300_000),)),
    Delta(text="x", logprobs=(Logprob("x", -0.5, [120], [Logprob("y", -2.0)]),)),
    Finish("stop", Usage(3, 2, 1), stop="END"),
]


class Scripted(Instance):
    def __init__(self):
        self.script, self.asked, self.closed = ANSWER, [], asyncio.Event()

    async def generate(self, request):
        self.asked.append(request)
        try:
            for step in self.script:
                if isinstance(step, Exception):
                    raise step
                yield await asyncio.Event().wait() if step == "hang" else step
        finally:
            self.closed.set()

    async def embed(self, inputs):
        return Embeddings([[len(each), 0.25] for each in inputs], Usage(2))

    async def rerank(self, query, documents):
        if not documents:
            raise Refused("No documents.")
        return Ranking([float(query in each) for each in documents], Usage(4))

    async def count_tokens(self, request):
        return len(request.prefix) or None

    async def wait(self): ...
    async def stop(self): ...


class Pair:
    def __init__(self):
        self.engine, self.disconnected = Scripted(), asyncio.Event()
        self.instances = {"key": self.engine}
        self.server = NodeServer(self.instances, SECRET, self.disconnected.set)

    async def answer(self):
        return [event async for event in self.remote.generate(CHAT)]


@pytest.fixture
async def pair():
    pair = Pair()
    pair.url = await pair.server.open("127.0.0.1", 0)
    pair.connection = HttpClient(Endpoint(pair.url, api_key=SECRET))
    pair.remote = RemoteInstance("key", InstanceInfo(Loaded(), 1, False), pair.connection, None)
    yield pair
    await pair.connection.close()
    await pair.server.close()


async def test_a_request_and_its_answer_cross_unchanged(pair):
    assert await pair.answer() == ANSWER
    assert pair.engine.asked == [Generation("chat", {"messages": [{"content": "é"}]}, "So", "lora")]


@pytest.mark.filterwarnings("ignore:Sending a large body")
async def test_embeddings_rankings_and_counts_cross(pair):
    remote = pair.remote
    assert await remote.embed(["abc", [1, 2]]) == Embeddings([[3, 0.25], [2, 0.25]], Usage(2))
    assert (await remote.embed(["a" * 2**22])).vectors == [[2**22, 0.25]]
    assert await remote.rerank("a", ["b", "a"]) == Ranking([0.0, 1.0], Usage(4))
    assert await remote.count_tokens(CHAT) == 2
    assert await remote.count_tokens(Generation("chat", {})) is None
    with pytest.raises(Refused, match="No documents"):
        await remote.rerank("a", [])


@pytest.mark.parametrize("before", [[], ANSWER[:1]])
@pytest.mark.parametrize("error", [Refused("no"), Fault("ill"), ContextOverflow("long", 9, 8)])
async def test_an_error_keeps_its_kind(pair, before, error):
    pair.engine.script, seen = [*before, error], []
    with pytest.raises(type(error)) as raised:
        async for event in pair.remote.generate(CHAT):
            seen.append(event)
    got = raised.value
    assert (seen, type(got), str(got), vars(got)) == (before, type(error), str(error), vars(error))


async def test_an_answer_without_an_end_is_a_fault_and_so_is_a_stopped_engine(pair):
    pair.engine.script = ANSWER[:1]
    with pytest.raises(Fault, match="ended the answer early"):
        await pair.answer()
    pair.instances.clear()
    with pytest.raises(Fault, match="has stopped"):
        await pair.answer()


async def test_closing_the_answer_cancels_the_work(pair):
    pair.engine.script = [ANSWER[0], "hang"]
    async with aclosing(pair.remote.generate(CHAT)) as events:
        assert await anext(events) == ANSWER[0]
    await asyncio.wait_for(pair.engine.closed.wait(), 30)


async def test_the_node_learns_when_the_gateway_is_gone(pair):
    session = await pair.connection.open("GET", "/session")
    assert not pair.disconnected.is_set()
    session.close()
    await asyncio.wait_for(pair.disconnected.wait(), 30)


@pytest.mark.parametrize("given", [None, "Bearer ", "Bearer only-our", "Bearer é", SECRET])
async def test_every_route_demands_the_secret(pair, given):
    paths = ["/session", "/", "/health", "/metrics"]
    paths += [f"/key/{route}" for route in ("generate", "embed", "rerank", "count")]
    async with aiohttp.ClientSession(pair.url, headers=given and {"Authorization": given}) as http:
        for path in paths:
            for method in ("GET", "POST"):
                async with http.request(method, path) as reply:
                    assert reply.status == 401
    assert not pair.engine.asked
    assert not pair.disconnected.is_set()
