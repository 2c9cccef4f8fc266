import asyncio

import pytest

from gateway.api import responder
from gateway.api.responder import EventStream, Responder


class Socket:
    """Like uvicorn's: once it has room again, a new send can come before one that was waiting."""

    def __init__(self):
        self.written = b""
        self.room, self.blocked = asyncio.Event(), asyncio.Event()
        self.room.set()

    async def send(self, message):
        if not self.room.is_set():
            self.blocked.set()
            await self.room.wait()
        self.written += message.get("body", b"")


@pytest.fixture
def socket():
    return Socket()


async def test_nothing_overtakes_a_write_that_waits_for_room(socket):
    with EventStream(Responder(None, socket.send)) as stream:
        socket.room.clear()
        waiting = asyncio.create_task(stream.flush(b"1"))
        await socket.blocked.wait()
        socket.room.set()
        await stream.flush(b"2")
        await waiting
        await stream.flush(b"3")
    assert socket.written == b"123"


async def test_a_write_that_is_cancelled_goes_with_the_last(socket):
    with EventStream(Responder(None, socket.send)) as stream:
        await stream.flush(b"1")
        socket.room.clear()
        waiting = asyncio.create_task(stream.flush(b"2"))
        await socket.blocked.wait()
        waiting.cancel()
        socket.room.set()
        await stream.flush(b"3", last=True)
    assert socket.written == b"123"


async def test_tokens_that_a_dialect_leaves_out_do_not_stop_the_comments(socket, monkeypatch):
    monkeypatch.setattr(responder, "KEEP_ALIVE_SECONDS", 0.01)
    with EventStream(Responder(None, socket.send)) as stream:
        async with asyncio.timeout(30):
            while not socket.written:
                await stream.send(b"")
                await asyncio.sleep(0)
    assert socket.written == b": keep-alive\n\n"


async def test_a_lone_writers_events_follow_those_that_were_buffered(socket):
    with EventStream(Responder(None, socket.send)) as stream:
        await stream.send(b"1")
        stream.buffer(b"2")
        await stream.send(b"3")
        await stream.send(b"4")
    assert socket.written == b"1234"
