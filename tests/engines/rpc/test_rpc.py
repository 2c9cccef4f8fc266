"""An `RpcInstance` and its server, over a real socket."""

import asyncio
from contextlib import aclosing

import msgspec
import pytest
from aiohttp import web

from engines.base import Instance, Loaded
from engines.errors import ContextOverflow, Fault, Refused
from engines.http import Endpoint, HttpClient
from engines.messages import (
    Delta,
    Embeddings,
    EngineMetrics,
    Finish,
    Generation,
    Logprob,
    Ranking,
    ToolCallDelta,
    Usage,
)
from engines.rpc.client import RpcInstance
from engines.rpc.server import RpcServer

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

    async def metrics(self):
        return EngineMetrics(2, 1, 0.5, withheld=3)

    async def count_tokens(self, request):
        return len(request.prefix) or None

    async def wait(self): ...
    async def stop(self): ...


class Client(RpcInstance):
    async def wait(self): ...
    async def stop(self): ...


class Pair:
    def __init__(self, socket):
        self.engine = Scripted()
        self.instances = {"key": self.engine}
        self.server = RpcServer(self.instances)
        self.client = HttpClient(Endpoint("http://localhost", socket))
        self.remote = Client(self.client, "key")

    async def answer(self):
        return [event async for event in self.remote.generate(CHAT)]


@pytest.fixture
async def pair(tmp_path_factory):
    socket = tmp_path_factory.mktemp("rpc") / "s"
    pair = Pair(socket)
    await pair.server.runner.setup()
    await web.UnixSite(pair.server.runner, str(socket)).start()
    yield pair
    await pair.client.close()
    await pair.server.close()


async def test_what_was_loaded_crosses(pair):
    pair.engine.loaded = Loaded(buffers={"gpu0": 5}, context=8, warnings=("slow",))
    assert await pair.remote.read_loaded() == pair.engine.loaded


async def test_metrics_cross_and_are_none_once_the_engine_or_its_server_has_gone(pair):
    assert await pair.remote.metrics() == EngineMetrics(2, 1, 0.5, withheld=3)
    pair.instances.clear()
    assert await pair.remote.metrics() is None
    await pair.server.close()
    assert await pair.remote.metrics() is None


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
