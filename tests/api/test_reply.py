import asyncio
import json
import weakref

import pytest
from msgspec.structs import replace

from engines.messages import Delta
from engines.spec import Feature
from gateway.api import reply
from gateway.api.chat.reply import ChatReply
from gateway.api.chat.request import ChatSettings
from gateway.api.reply import EventStream, Responder
from gateway.errors import Code, GatewayError
from tests.support.scripted_app import HELLO, ROUTE, STOP, events

DIED = GatewayError(Code.ENGINE_UNAVAILABLE, "It died.")
TOOLS = [{"type": "function", "function": {"name": "f"}}]


class Client:
    """Drives the app as a server would, to see each write as it happens and to hang up."""

    def __init__(self, api, **fields):
        self.sent = asyncio.Queue()
        self._incoming = asyncio.Queue()
        body = json.dumps({"model": "m", "messages": HELLO, **fields}).encode()
        self._incoming.put_nowait({"type": "http.request", "body": body})
        scope = {"type": "http", "method": "POST", "path": "/v1/chat/completions"}
        scope |= {"headers": [(b"host", b"127.0.0.1")], "client": ("127.0.0.1", 1)}
        scope |= {"query_string": b"", "scheme": "http"}
        self.task = asyncio.create_task(api.app(scope, self._incoming.get, self.sent.put))

    def hang_up(self):
        self._incoming.put_nowait({"type": "http.disconnect"})

    async def rest(self):
        await self.task
        return b"".join(self.sent.get_nowait().get("body", b"") for _ in range(self.sent.qsize()))


async def until_running(api, count):
    for _ in range(1000):
        if api.runtime.running == count:
            return
        await asyncio.sleep(0)
    pytest.fail(f"{api.runtime.running} generations are running, not {count}")


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(reply, "KEEP_ALIVE_SECONDS", 0.01)


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("so_far", [[], [ROUTE, Delta("Hi")]], ids=["queued", "running"])
async def test_a_disconnect_cancels_the_work(api, so_far, stream, n):
    api.runtime.script = [*so_far, asyncio.Event()]
    client = Client(api, stream=stream, n=n)
    await until_running(api, n)
    client.hang_up()
    await client.task
    assert api.runtime.running == 0
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_a_cancellation_by_the_server_is_not_swallowed(api):
    api.runtime.script = [asyncio.Event()]
    client = Client(api)
    await until_running(api, 1)
    client.task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await client.task
    assert api.runtime.running == 0


async def test_a_token_is_sent_before_the_next_one_exists(api):
    api.runtime.script = [ROUTE, Delta("first"), more := asyncio.Event(), STOP]
    client = Client(api, stream=True)
    assert (await client.sent.get())["status"] == 200
    assert b"first" in (await client.sent.get())["body"]
    more.set()
    assert (await client.rest()).endswith(b"data: [DONE]\n\n")


async def test_a_waiting_stream_gets_headers_and_comments(api, impatient):
    api.runtime.features -= {Feature.TOOLS}
    api.runtime.script = [started := asyncio.Event(), ROUTE, Delta("Hi"), STOP]
    client = Client(api, stream=True, tools=TOOLS)
    headers = dict((await client.sent.get())["headers"])
    assert headers[b"content-type"].startswith(b"text/event-stream")
    assert headers[b"x-gearshift-tools-dropped"] == b"all"
    assert b"x-gearshift-variant" not in headers
    assert [(await client.sent.get())["body"] for _ in range(2)] == [b": keep-alive\n\n"] * 2
    started.set()
    assert b'"system_fingerprint":"solo"' in await client.rest()


async def test_every_sdks_helper_reads_past_the_comments(api, impatient):
    def slowly(job):
        for event in (ROUTE, Delta("Hi"), Delta("!"), STOP):
            asyncio.get_running_loop().call_later(0.03, (later := asyncio.Event()).set)
            yield from (later, event)

    api.runtime.script = slowly
    async with api.openai.chat.completions.stream(model="m", messages=HELLO) as stream:
        assert (await stream.get_final_completion()).choices[0].message.content == "Hi!"
    async with api.openai.responses.stream(model="m", input="Hello") as stream:
        assert (await stream.get_final_response()).output_text == "Hi!"
    async with api.anthropic.messages.stream(model="m", messages=HELLO, max_tokens=2) as stream:
        assert await stream.get_final_text() == "Hi!"


async def test_an_error_after_the_comments_is_an_event(api, impatient):
    api.runtime.script = [waited := asyncio.Event(), DIED]
    client = Client(api, stream=True)
    await client.sent.get()
    waited.set()
    last = (await client.rest()).split(b"data: ")[1]
    assert json.loads(last)["error"]["code"] == "engine_unavailable"


async def test_a_reply_that_is_not_a_stream_keeps_its_status_however_long_it_waits(api, impatient):
    api.runtime.script = [waited := asyncio.Event(), DIED]
    client = Client(api)
    await asyncio.sleep(0.05)
    waited.set()
    assert (await client.sent.get())["status"] == 503
    await client.task


@pytest.mark.parametrize(
    ("error", "code"), [(DIED, "engine_unavailable"), (KeyError("bug"), "internal_error")]
)
async def test_a_cut_stream_never_looks_complete(api, error, code):
    api.runtime.script = [ROUTE, Delta("Hi"), error]
    *chunks, last = events(await api.chat(stream=True))
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None, None]
    assert list(last) == ["error"]
    assert last["error"]["code"] == code


async def test_a_failover_changes_the_fingerprint_and_nothing_else(api):
    api.runtime.script = [ROUTE, Delta("a"), replace(ROUTE, variant="batch"), Delta("b"), STOP]
    *chunks, _ = events(await api.chat(stream=True))
    assert [chunk["system_fingerprint"] for chunk in chunks] == ["solo", "solo", "batch", "batch"]
    assert [chunk["choices"][0]["delta"].get("content") for chunk in chunks] == ["", "a", "b", None]
    assert len({chunk["id"] for chunk in chunks}) == 1


@pytest.mark.parametrize("stream", [False, True])
async def test_one_failed_answer_cancels_its_siblings(api, stream):
    api.runtime.script = lambda job: [DIED if job.id.endswith(".2") else asyncio.Event()]
    assert (await api.chat(n=3, stream=stream)).status_code == 503
    assert api.runtime.running == 0


@pytest.mark.parametrize("stream", [False, True])
async def test_a_header_says_that_tools_were_dropped(api, stream):
    assert "x-gearshift-tools-dropped" not in (await api.chat(tools=TOOLS, stream=stream)).headers
    api.runtime.script = [replace(ROUTE, tools_dropped=True), STOP]
    response = await api.chat(tools=TOOLS, stream=stream)
    assert response.headers["x-gearshift-tools-dropped"] == "all"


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


def event_stream(socket):
    return EventStream(Responder(None, socket.send), ChatReply("id", "m", ChatSettings()))


async def test_nothing_overtakes_a_write_that_waits_for_room(socket):
    with event_stream(socket) as stream:
        socket.room.clear()
        waiting = asyncio.create_task(stream.flush(b"1"))
        await socket.blocked.wait()
        socket.room.set()
        await stream.flush(b"2")
        await waiting
        await stream.flush(b"3")
    assert socket.written == b"123"


async def test_a_write_that_is_cancelled_goes_with_the_last(socket):
    with event_stream(socket) as stream:
        await stream.flush(b"1")
        socket.room.clear()
        waiting = asyncio.create_task(stream.flush(b"2"))
        await socket.blocked.wait()
        waiting.cancel()
        socket.room.set()
        await stream.flush(b"3", last=True)
    assert socket.written == b"123"


async def test_tokens_that_a_dialect_leaves_out_do_not_stop_the_comments(socket, monkeypatch):
    monkeypatch.setattr(reply, "KEEP_ALIVE_SECONDS", 0.01)
    with event_stream(socket) as stream:
        async with asyncio.timeout(30):
            while not socket.written:
                await stream.send(b"")
                await asyncio.sleep(0)
    assert socket.written == b": keep-alive\n\n"


async def test_a_lone_writers_events_follow_those_that_were_buffered(socket):
    with event_stream(socket) as stream:
        await stream.send(b"1")
        stream.buffer(b"2")
        await stream.send(b"3")
        await stream.send(b"4")
    assert socket.written == b"1234"


async def test_a_responder_is_freed_without_the_garbage_collector():
    messages = asyncio.Queue()
    with Responder(messages.get, messages.put) as responder:
        await asyncio.sleep(0)
    reference = weakref.ref(responder)
    del responder
    for _ in range(2):  # Its watcher is cancelled, and then ends.
        await asyncio.sleep(0)
    assert reference() is None
