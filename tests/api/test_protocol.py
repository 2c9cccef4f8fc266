"""Raw sockets against a real uvicorn, on uvloop as in production."""

import json
import socket
import threading
import time
from contextlib import suppress

import pytest
import uvicorn
from starlette.responses import PlainTextResponse

from gateway.api.protocol import MAX_HEAD_BYTES, protocol
from gateway.config.schema import Config
from tests.support.gateway import eventually, sim_variant

TIMEOUT_SECONDS = 0.3


class Site:
    def __init__(self):
        self.set_timeout(60)
        self.told_of_disconnect = threading.Event()
        config = uvicorn.Config(
            self.app,
            port=0,
            interface="asgi3",
            http=protocol(lambda: self.config),
            ws="none",
            lifespan="off",
            log_config=None,
            timeout_keep_alive=600,
        )
        self.server = uvicorn.Server(config)

    def set_timeout(self, seconds):
        models = {"m": {"variants": {"v": sim_variant()}}}
        self.config = Config(limits={"client_timeout": seconds}, models=models)

    async def app(self, scope, receive, send):
        if scope["path"] in ("/wait", "/flood"):
            await send({"type": "http.response.start", "status": 200})
            body = b"x" * 2**24 if scope["path"] == "/flood" else b"begun"
            await send({"type": "http.response.body", "body": body, "more_body": True})
            while (await receive())["type"] != "http.disconnect":
                pass
            self.told_of_disconnect.set()
            return
        size = 0
        while scope["path"] == "/read":
            message = await receive()
            size += len(message.get("body", b""))
            if not message.get("more_body"):
                break
        await PlainTextResponse(f"read {size}.")(scope, receive, send)

    def connect(self, data=b""):
        client = socket.create_connection(self.server.servers[0].sockets[0].getsockname(), 30)
        client.sendall(data)
        return client


@pytest.fixture(scope="module")
def running():
    site = Site()
    thread = threading.Thread(target=site.server.run, daemon=True)
    thread.start()
    eventually(lambda: site.server.started)
    yield site
    site.server.should_exit = True
    thread.join()


@pytest.fixture
def site(running):
    running.set_timeout(60)
    running.told_of_disconnect.clear()
    yield running
    eventually(lambda: not running.server.server_state.connections)


def head(path="/", *lines):
    return "\r\n".join([f"POST {path} HTTP/1.1", "host: localhost", *lines, "", ""]).encode()


def read(client, until=None):
    """What arrives before the given bytes have, or before the server hangs up."""
    data = b""
    with suppress(ConnectionResetError):
        while not (until and until in data) and (chunk := client.recv(65536)):
            data += chunk
    return data


def drip(client, data):
    for _ in range(1000):
        client.sendall(data)
        time.sleep(0.02)


def test_a_client_that_says_nothing_is_dropped(site):
    site.set_timeout(TIMEOUT_SECONDS)
    with site.connect() as client:
        assert read(client) == b""


@pytest.mark.parametrize(
    ("beginning", "drop"),
    [
        (b"GET / HTTP/1.1\r\nx-slow: ", b"a"),
        (head(), b"\r\n"),
        (head("/", "content-length: 1000000"), b"a"),
    ],
    ids=["a head", "blank lines between requests", "a body that nobody wants"],
)
def test_sending_a_little_at_a_time_buys_no_time(site, beginning, drop):
    site.set_timeout(TIMEOUT_SECONDS)
    with site.connect(beginning) as client, pytest.raises(ConnectionError):
        drip(client, drop)


@pytest.mark.parametrize("ending", [b"", b"\r\n\r\n"], ids=["unfinished", "finished"])
def test_a_head_over_the_limit_is_refused(site, ending):
    with site.connect(b"GET / HTTP/1.1\r\nx-big: " + b"a" * MAX_HEAD_BYTES + ending) as client:
        status, _, body = read(client).partition(b"\r\n\r\n")
    assert status.startswith(b"HTTP/1.1 431")
    assert json.loads(body)["error"]["code"] == "request_too_large"


def test_trailers_are_bounded_like_a_head(site):
    beginning = head("/read", "transfer-encoding: chunked") + b"0\r\n"
    with site.connect(beginning) as client, pytest.raises(ConnectionError):
        drip(client, b"x-trailer: " + b"a" * 30_000 + b"\r\n")


def test_large_heads_and_bodies_do_not_add_up_over_a_connection(site):
    request = head("/read", "cookie: " + "a" * 60_000, "content-length: 500000") + b"b" * 500_000
    with site.connect() as client:
        for _ in range(3):
            client.sendall(request)
            assert read(client, b".").endswith(b"read 500000.")


def test_a_client_refused_early_can_finish_sending_and_then_read_why(site):
    with site.connect(head("/", f"content-length: {2**24}") + b"a" * 2**24) as client:
        assert read(client, b".").endswith(b"read 0.")


def test_an_offer_of_http2_is_declined_without_losing_the_body(site):
    offer = head("/read", "connection: Upgrade", "upgrade: h2c", "content-length: 5")
    with site.connect() as client:
        for _ in range(2):
            client.sendall(offer + b"hello")
            assert read(client, b".").endswith(b"read 5.")


@pytest.mark.parametrize("data", [b"\x16\x03\x01 TLS", b"CONNECT localhost:1 HTTP/1.1\r\n\r\n"])
def test_what_is_not_a_request_gets_a_json_error(site, data):
    with site.connect(data) as client:
        status, _, body = read(client).partition(b"\r\n\r\n")
    assert status.startswith(b"HTTP/1.1 400")
    assert json.loads(body)["error"]["code"] == "invalid_request"


def test_pipelined_requests_are_left_for_a_new_connection(site):
    with site.connect(head() * 100) as client:
        reply = read(client)
    assert reply.count(b"HTTP/1.1") == 1
    assert b"connection: close" in reply and reply.endswith(b"read 0.")


def test_a_client_that_stops_reading_is_dropped_and_the_app_is_told(site):
    site.set_timeout(TIMEOUT_SECONDS)
    with site.connect(head("/flood")):
        assert site.told_of_disconnect.wait(30)


def test_an_idle_connection_is_kept_for_a_while_and_then_closed(site, monkeypatch):
    monkeypatch.setattr(site.server.config, "timeout_keep_alive", TIMEOUT_SECONDS)
    with site.connect(head()) as client:
        assert b"connection: close" not in read(client, b".")
        assert read(client) == b""


def test_a_connection_is_not_idle_while_it_is_answered(site, monkeypatch):
    monkeypatch.setattr(site.server.config, "timeout_keep_alive", 1)
    with site.connect(head()) as client:
        read(client, b".")
        client.sendall(head("/wait"))
        assert not site.told_of_disconnect.wait(1.5)


def test_a_client_that_waits_for_a_slow_answer_is_not_slow(site):
    site.set_timeout(1)
    with site.connect(head("/wait")) as client:
        assert b"begun" in read(client, b"begun")
        assert not site.told_of_disconnect.wait(1.5)
    assert site.told_of_disconnect.wait(30)
