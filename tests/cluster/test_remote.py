"""A `RemoteInstance` and a node's server, over real HTTP and without Ray."""

import asyncio

import aiohttp
import pytest

from engines.base import Instance, Loaded
from engines.http import Endpoint, HttpClient
from engines.messages import (
    Delta,
    Finish,
    Generation,
)
from gateway.cluster.remote import InstanceInfo, NodeServer, RemoteInstance

SECRET = "only-ours"
CHAT = Generation("chat", {})
ANSWER = [Delta("Hi"), Finish("stop")]


class Scripted(Instance):
    asked = False

    async def generate(self, request):
        self.asked = True
        for event in ANSWER:
            yield event

    async def wait(self): ...
    async def stop(self): ...


class Pair:
    def __init__(self):
        self.engine, self.disconnected = Scripted(), asyncio.Event()
        self.instances = {"key": self.engine}
        self.server = NodeServer(self.instances, SECRET, self.disconnected.set)


@pytest.fixture
async def pair():
    pair = Pair()
    pair.url = await pair.server.open("127.0.0.1", 0)
    pair.connection = HttpClient(Endpoint(pair.url, api_key=SECRET))
    pair.remote = RemoteInstance("key", InstanceInfo(Loaded(), 1, False), pair.connection, None)
    yield pair
    await pair.connection.close()
    await pair.server.close()


async def test_the_holder_of_the_secret_is_answered(pair):
    assert [event async for event in pair.remote.generate(CHAT)] == ANSWER


async def test_the_node_learns_when_the_gateway_is_gone(pair):
    session = await pair.connection.open("GET", "/session")
    assert not pair.disconnected.is_set()
    session.close()
    await asyncio.wait_for(pair.disconnected.wait(), 30)


@pytest.mark.parametrize("given", [None, "Bearer ", "Bearer only-our", "Bearer é", SECRET])
async def test_every_route_demands_the_secret(pair, given):
    paths = ["/session", "/", "/health", "/metrics"]
    paths += [
        f"/key/{route}" for route in ("generate", "embed", "rerank", "count", "metrics", "loaded")
    ]
    async with aiohttp.ClientSession(pair.url, headers=given and {"Authorization": given}) as http:
        for path in paths:
            for method in ("GET", "POST"):
                async with http.request(method, path) as reply:
                    assert reply.status == 401
    assert not pair.engine.asked
    assert not pair.disconnected.is_set()
