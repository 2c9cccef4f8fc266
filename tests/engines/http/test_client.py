"""The HTTP client, against servers that write raw bytes, on both kinds of event loop."""

import asyncio
import ssl
from contextlib import asynccontextmanager, suppress

import pytest
import trustme
import uvloop

from engines.errors import Fault
from engines.http import Endpoint, HttpClient, transport

OK = b"HTTP/1.1 200 OK\r\n"
HELLO = OK + b"Content-Length: 5\r\n\r\nhello"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"
PUBLIC = "engine.example"  # Never looked up: only the test's own proxy is dialled.


@pytest.fixture(params=[asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def run(request):
    return lambda scenario: request.param(asyncio.wait_for(scenario(), 60))


@pytest.fixture
def certified(tmp_path, monkeypatch):
    """Gives the TLS context of a server that the client trusts under a name."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    transport._load_tls.cache_clear()

    def context_for(name):
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert(name).configure_cert(context)
        return context

    yield context_for
    transport._load_tls.cache_clear()


class Peer:
    """Answers each head with bytes, or by a function of the stream's writer."""

    def __init__(self, replies):
        self.replies, self.heads, self.tasks = iter(replies), [], []
        self.hung_up = asyncio.Event()

    async def serve(self, reader, writer):
        self.tasks.append(asyncio.current_task())
        with suppress(OSError, asyncio.IncompleteReadError):
            while True:
                self.heads.append((await reader.readuntil(b"\r\n\r\n")).decode())
                reply = next(self.replies)
                await reply(writer) if callable(reply) else writer.write(reply)
        writer.transport.abort()
        self.hung_up.set()


@asynccontextmanager
async def peer(*replies, tls=None):
    server = Peer(replies)
    listener = await asyncio.start_server(server.serve, "127.0.0.1", 0, ssl=tls)
    server.place = f"127.0.0.1:{listener.sockets[0].getsockname()[1]}"
    try:
        yield server
    finally:
        listener.close()
        await asyncio.gather(*server.tasks)


@asynccontextmanager
async def client_of(url, key=None):
    client = HttpClient(Endpoint(f"{url}/v1", api_key=key))
    try:
        yield client
    finally:
        await client.close()


@pytest.fixture(params=["127.0.0.1", "localhost"])
def talking(request):
    """The address is reached by `LocalTransport`, and the name by `NetworkTransport`."""

    @asynccontextmanager
    async def connect(*replies):
        async with (
            peer(*replies) as server,
            client_of(f"http://{server.place.replace('127.0.0.1', request.param)}") as client,
        ):
            yield server, client

    return connect


def then_closes(data):
    async def reply(writer):
        writer.write(data)
        writer.close()

    return reply


async def byte_by_byte(writer):
    for byte in CHUNKED + b"2\r\nhe\r\n3\r\nllo\r\n0\r\nA: trailer\r\n\r\n":
        writer.write(bytes([byte]))
        await asyncio.sleep(0)


@pytest.mark.parametrize(
    "reply",
    [
        HELLO,
        byte_by_byte,
        then_closes(b"HTTP/1.0 200 OK\r\n\r\nhello"),
        then_closes(OK + b"Connection: close\r\nContent-Length: 5\r\n\r\nhello"),
        b"HTTP/1.1 103 Early Hints\r\n\r\n" + HELLO,
        HELLO + HELLO.replace(b"hello", b"stray"),
    ],
)
def test_a_reply_is_read_however_it_is_framed(run, talking, reply):
    async def scenario():
        async with talking(reply, reply) as (_, client):
            assert [await client.get("models") for _ in range(2)] == [(200, b"hello")] * 2

    run(scenario)


@pytest.mark.parametrize(
    "reply",
    [
        then_closes(HELLO[:-1]),
        then_closes(CHUNKED + b"5\r\nhello\r\n"),
        b"SSH-2.0-OpenSSH\r\n",
        OK + b"Endless: " + b"x" * 2 * transport.MAX_HEAD_BYTES,
    ],
    ids=["short", "no last chunk", "not HTTP", "endless head"],
)
def test_a_broken_reply_is_a_fault(run, talking, reply):
    async def scenario():
        async with talking(reply) as (_, client):
            with pytest.raises(Fault, match="broke"):
                await client.get("models")

    run(scenario)


def test_a_slow_reader_holds_the_server_back_and_loses_nothing(run, talking):
    size = 2**25  # More than the kernel's buffers hold.

    async def scenario():
        writers = []

        async def flood(writer):
            writers.append(writer)
            writer.write(OK + b"Content-Length: %d\r\n\r\n" % size + bytes(size))

        async with talking(flood, HELLO) as (server, client):
            response = await client.open("GET", "models")
            await asyncio.sleep(0.2)
            assert writers[0].transport.get_write_buffer_size() > 0
            first = await response.readany()
            assert len(first) < 2**20
            assert len(first) + len(await response.read()) == size
            assert await client.get("models") == (200, b"hello")
            assert len(server.tasks) == 1

    run(scenario)


def test_cancelling_before_the_head_hangs_up(run, talking):
    async def scenario():
        async def cancel(_):
            asking.cancel()

        async with talking(cancel) as (server, client):
            asking = asyncio.create_task(client.open("GET", "models"))
            await server.hung_up.wait()
            assert asking.cancelled()

    run(scenario)


def test_closing_a_whole_reply_spares_the_next_one_on_its_socket(run, talking):
    async def scenario():
        async with talking(HELLO, CHUNKED, HELLO) as (server, client):
            first = await client.open("GET", "models")
            second = await client.open("GET", "models")
            first.close()
            assert await client.get("models") == (200, b"hello")
            assert (len(server.tasks), second.ended) == (2, False)

    run(scenario)


def test_closing_the_connection_fails_what_is_under_way_and_what_follows(run, talking):
    async def scenario():
        async with talking(OK + b"\r\n") as (_, client):
            response = await client.open("GET", "models")
            await client.close()
            with pytest.raises(ConnectionError):
                await response.read()
            with pytest.raises(Fault, match="stopped"):
                await client.get("models")

    run(scenario)


def test_an_idle_socket_is_closed(run, talking, monkeypatch):
    monkeypatch.setattr(transport, "IDLE_SECONDS", 0.01)

    async def scenario():
        async with talking(HELLO) as (server, client):
            assert await client.get("models") == (200, b"hello")
            await server.hung_up.wait()

    run(scenario)


def test_credentials_in_the_url_are_sent_and_a_key_cannot_add_a_header(run):
    async def scenario():
        async with peer(HELLO) as server:
            async with client_of(f"http://name:word@{server.place}") as client:
                await client.get("models")
            async with client_of(f"http://{server.place}", "key\r\nA: b") as client:
                with pytest.raises(Fault, match="api_key"):
                    await client.get("models")
        [head] = server.heads
        assert f"Host: {server.place}\r\n" in head
        assert "\nAuthorization: Basic bmFtZTp3b3Jk\r\n" in head

    run(scenario)


def test_https_checks_the_servers_name(run, certified):
    async def ask(name):
        async with (
            peer(HELLO, tls=certified(name)) as server,
            client_of(f"https://{server.place}") as client,
        ):
            return await client.get("models")

    assert run(lambda: ask("127.0.0.1")) == (200, b"hello")
    with pytest.raises(Fault, match="certificate"):
        run(lambda: ask(PUBLIC))


@pytest.fixture
def use_proxy(monkeypatch):
    def use(scheme, url):
        monkeypatch.setenv(f"{scheme}_proxy", url)
        monkeypatch.setenv("no_proxy", "")

    return use


def test_plain_http_goes_through_the_proxy(run, use_proxy):
    async def scenario():
        async with peer(HELLO) as proxy:
            use_proxy("http", f"http://name:word@{proxy.place}")
            async with client_of(f"http://{PUBLIC}") as client:
                assert await client.get("models") == (200, b"hello")
        assert proxy.heads[0].startswith(f"GET http://{PUBLIC}/v1/models HTTP/1.1\r\n")
        assert "Proxy-Authorization: Basic bmFtZTp3b3Jk\r\n" in proxy.heads[0]

    run(scenario)


def test_https_is_tunnelled_and_each_party_sees_only_its_own_secret(run, certified, use_proxy):
    async def tunnel(writer):
        writer.write(OK + b"\r\n")
        await writer.start_tls(certified(PUBLIC))

    async def scenario():
        async with peer(b"HTTP/1.1 407 Who\r\n\r\n", tunnel, HELLO, HELLO) as proxy:
            use_proxy("https", f"http://name:word@{proxy.place}")
            async with client_of(f"https://{PUBLIC}", "secret") as client:
                with pytest.raises(Fault, match="answers 407") as refusal:
                    await client.get("models")
                assert [await client.get("models") for _ in range(2)] == [(200, b"hello")] * 2
        _, outside, inside, _ = proxy.heads
        assert outside.startswith(f"CONNECT {PUBLIC}:443 ") and "Proxy-Authorization" in outside
        assert "Bearer secret" in inside and "Proxy-Authorization" not in inside
        assert "secret" not in outside and "word" not in str(refusal.value)

    run(scenario)
