import asyncio

import pytest

from gateway.api import event_stream
from gateway.api.event_stream import EventStream
from gateway.api.outlet import Outlet
from tests.support.scripted_app import PlainLine


class Socket(PlainLine):
    """Like uvicorn's: once it has room again, a push can come before a send that was waiting."""

    def __init__(self):
        self.written = b""
        self.room, self.blocked = asyncio.Event(), asyncio.Event()
        self.room.set()

    def push(self, data):
        if self.room.is_set():
            self.written += data
        return self.room.is_set()

    async def send(self, message):
        if not self.room.is_set():
            self.blocked.set()
            await self.room.wait()
        self.written += message.get("body", b"")


@pytest.fixture
def socket():
    return Socket()


async def test_nothing_overtakes_a_write_that_waits_for_room(socket):
    with EventStream(Outlet(socket, socket.send)) as stream:
        socket.room.clear()
        assert not stream.push(b"1")
        waiting = asyncio.create_task(stream.flush())
        await socket.blocked.wait()
        socket.room.set()
        assert not stream.push(b"2")
        await stream.flush()
        await waiting
        assert stream.push(b"3")
    assert socket.written == b"123"


async def test_a_write_that_is_cancelled_goes_with_the_last(socket):
    with EventStream(Outlet(socket, socket.send)) as stream:
        stream.hold(b"1")
        await stream.flush()
        socket.room.clear()
        stream.push(b"2")
        waiting = asyncio.create_task(stream.flush())
        await socket.blocked.wait()
        waiting.cancel()
        socket.room.set()
        stream.hold(b"3")
        await stream.flush(last=True)
    assert socket.written == b"123"


async def test_tokens_that_a_dialect_leaves_out_do_not_stop_the_comments(socket, monkeypatch):
    monkeypatch.setattr(event_stream, "KEEP_ALIVE_SECONDS", 0.01)
    with EventStream(Outlet(socket, socket.send)) as stream:
        async with asyncio.timeout(30):
            while not socket.written:
                stream.push(b"")
                await asyncio.sleep(0)
    assert socket.written == b": keep-alive\n\n"
