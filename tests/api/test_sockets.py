"""The whole app behind a real connection, whose socket notes each write."""

import asyncio
import gc
import json
import weakref

import pytest
import uvicorn
from uvicorn.server import ServerState

from engines.messages import Delta
from gateway.api.protocol import protocol
from gateway.config.schema import Limits
from tests.support.scripted_app import HELLO, ROUTE, STOP

BODY = {"model": "m", "messages": HELLO}


class Socket(asyncio.Transport):
    def __init__(self, connection):
        super().__init__()
        self.connection, self.writes = connection, asyncio.Queue()
        self.write = self.writes.put_nowait
        self.close = lambda: None
        self.is_closing = lambda: False
        self.get_write_buffer_size = lambda: 0
        self.reading = True
        connection.connection_made(self)

    def pause_reading(self):
        self.reading = False

    def resume_reading(self):
        self.reading = True

    def ask(self, *headers, upto=None, **fields):
        body = json.dumps(BODY | fields)
        lines = ["POST /v1/chat/completions HTTP/1.1", "host: localhost", *headers]
        lines += [f"content-length: {len(body)}", "", body[:upto]]
        self.connection.data_received("\r\n".join(lines).encode())

    async def reply(self):
        """The head, and the first write of the body."""
        return await self.writes.get(), await self.writes.get()


def connect(api, state):
    config = uvicorn.Config(api.app, interface="asgi3", ws="none", log_config=None)
    return Socket(protocol(lambda: api.runtime.config)(config, state, {}))


@pytest.fixture
async def socket(api):
    yield (socket := connect(api, state := ServerState()))
    socket.connection.connection_lost(None)
    await asyncio.gather(*state.tasks)


async def pause():
    for _ in range(20):
        await asyncio.sleep(0)


async def test_each_whole_reply_has_its_length_and_leaves_the_connection_usable(socket):
    for _ in range(2):
        socket.ask()
        head, body = await socket.reply()
        assert b"content-length: %d\r\n" % len(body) in head
        assert json.loads(body)["choices"][0]["message"]["content"] == "Hi there"


async def test_each_token_is_one_write_made_before_the_next_exists(api, socket):
    second, last = asyncio.Event(), asyncio.Event()
    api.runtime.script = [ROUTE, Delta("one"), second, Delta("twö"), last, STOP]
    socket.ask(stream=True)
    head, first = await socket.reply()
    assert head.startswith(b"HTTP/1.1 200") and b'"one"' in first
    second.set()
    size, event, rest = (await socket.writes.get()).split(b"\r\n")
    assert (int(size, 16), rest) == (len(event), b"") and "twö" in event.decode()
    last.set()
    assert (await socket.writes.get()).endswith(b"[DONE]\n\n\r\n0\r\n\r\n")


async def test_a_full_socket_holds_the_engine_back(api, socket):
    api.runtime.script = [ROUTE, Delta("a"), more := asyncio.Event(), Delta("b"), Delta("c"), STOP]
    socket.ask(stream=True)
    await socket.reply()
    socket.connection.pause_writing()
    more.set()
    await pause()
    assert socket.writes.empty() and api.runtime.running == 1
    socket.connection.resume_writing()
    assert b'"b"' in await socket.writes.get()
    assert b'"c"' in await socket.writes.get()


@pytest.mark.parametrize("stream", [False, True])
async def test_a_hangup_cancels_the_work(api, socket, stream):
    socket.ask()
    await socket.reply()
    api.runtime.script = [ROUTE, Delta("Hi"), asyncio.Event()]
    socket.ask(stream=stream)
    await pause()
    assert api.runtime.running == 1
    socket.connection.connection_lost(None)
    await pause()
    assert api.runtime.running == 0


async def test_the_socket_is_still_read_after_a_large_body_so_that_a_hangup_is_seen(api, socket):
    api.runtime.script = [ROUTE, asyncio.Event()]
    socket.ask(upto=0, user="x" * 100_000)
    await pause()
    socket.connection.data_received(json.dumps(BODY | {"user": "x" * 100_000}).encode())
    await pause()
    assert api.runtime.running == 1 and socket.reading


async def test_an_unread_body_is_freed_with_its_connection(api):
    socket = connect(api, ServerState())
    socket.ask("origin: https://elsewhere.example")
    assert (await socket.writes.get()).startswith(b"HTTP/1.1 403")
    await pause()
    holder = weakref.ref(socket.connection.cycle)
    socket.connection.connection_lost(None)
    gc.disable()
    try:
        del socket.connection
        assert holder() is None
    finally:
        gc.enable()


async def test_a_body_that_stops_arriving_times_out_on_a_used_connection(api, socket):
    socket.ask()
    await socket.reply()
    limits = Limits(client_timeout="20ms")
    api.runtime.config = api.runtime.config.model_copy(update={"limits": limits})
    socket.ask(upto=5)
    assert (await socket.writes.get()).startswith(b"HTTP/1.1 408")


async def test_a_client_that_asks_first_is_told_to_continue(socket):
    socket.ask("expect: 100-continue", upto=0)
    assert await socket.writes.get() == b"HTTP/1.1 100 Continue\r\n\r\n"
    socket.connection.data_received(json.dumps(BODY).encode())
    assert b"Hi there" in (await socket.reply())[1]
