"""What docs/security.md promises, checked on a whole running gateway."""

import json
import socket
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest
import yaml

from tests.support.gateway import GEARSHIFT, eventually, running_gateway, sim_events, sim_variant

ADMIN, SINGLE = "sk-admin-5f2c", "sk-single-91ab"
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("promises")


@pytest.fixture(scope="module")
def gateway(folder):
    keys = [
        {"key": "${ADMIN_KEY}", "admin": True},
        {"key": SINGLE, "name": "solo", "concurrency": 1},
    ]
    variant = sim_variant(sim={"events": folder / "events"}, preload=True)
    config = {
        "server": {"api_keys": keys, "log_level": "debug"},
        "limits": {"max_body": "1MiB", "client_timeout": "2s"},
        "models": {"m": {"variants": {"sim": variant}}},
    }
    with running_gateway(folder, config, env={"ADMIN_KEY": ADMIN}, key=ADMIN) as gateway:
        gateway.wait_until_ready()
        yield gateway


def connect(gateway, key, body, length=None):
    client = socket.create_connection(("127.0.0.1", urlsplit(gateway.url).port), 60)
    head = f"POST {CHAT} HTTP/1.1\r\nx-api-key: {key}\r\ncontent-length: {length or len(body)}"
    client.sendall(f"{head}\r\n\r\n{body}".encode())
    return client


def test_every_published_route_but_the_probes_and_the_page_needs_a_key(gateway):
    with httpx.Client(base_url=gateway.url, trust_env=False) as stranger:
        paths = stranger.get("/openapi.json").json()["paths"]
        statuses = {
            path: stranger.request(method, path).status_code
            for path, methods in paths.items()
            for method in methods
        }
        assert stranger.get("/static/..%2f..%2fsystemd.py").status_code == 404
    assert {CHAT, "/admin/load", "/metrics"} <= set(statuses)
    assert {path for path in statuses if statuses[path] != 401} <= {"/", "/health", "/ready"}


def test_keys_reach_no_engine_and_neither_they_nor_prompts_are_written_down(gateway, folder):
    assert gateway.chat("my diary", headers={"x-api-key": SINGLE}).is_success
    assert gateway.chat("my diary", headers={"authorization": f"Bearer {SINGLE}"}).is_success
    assert gateway.chat("my diary", temperature="my diary").status_code == 400
    eventually(lambda: "solo" in gateway.log())

    seen_by_engines = [*sim_events(folder / "events", "request")]
    seen_by_engines += [process.environ() for process in gateway.descendants()]
    assert ADMIN not in str(seen_by_engines) and SINGLE not in str(seen_by_engines)

    written = [gateway.log(), gateway.http.get("/metrics").text, str(gateway.status())]
    written += [file.read_text() for file in (folder / "state").rglob("*") if file.is_file()]
    assert [secret for secret in (ADMIN, SINGLE, "my diary") if secret in str(written)] == []


def test_an_engine_listens_on_a_private_socket_and_no_port(gateway):
    sockets = [each for process in gateway.descendants() for each in process.net_connections("all")]
    assert {each.family for each in sockets} == {socket.AF_UNIX}
    [path] = {each.laddr for each in sockets if each.laddr}
    assert Path(path).parent.stat().st_mode & 0o777 == 0o700


def test_a_clients_text_becomes_no_metric_label(gateway):
    gateway.chat(model="made-up")
    gateway.chat(pin="made-up")
    assert "made-up" not in gateway.http.get("/metrics").text


def test_an_image_url_is_refused_by_naming_the_setting(gateway):
    image = {"type": "image_url", "image_url": {"url": f"{gateway.url}/favicon.ico"}}
    reply = gateway.chat([image])
    assert reply.status_code == 400
    assert "server.fetch_images" in reply.text


def test_every_route_with_a_body_is_bounded(gateway):
    paths = gateway.http.get("/openapi.json").json()["paths"]
    with_body = [path for path in paths if "requestBody" in paths[path].get("post", {})]
    assert {CHAT, "/v1/messages", "/admin/load"} <= set(with_body)
    for path in with_body:
        for body, status in [(b" " * (2**20 + 1), 413), (b"[" * 100_000, 400), (b"\xff", 400)]:
            assert gateway.http.post(path, content=body).status_code == status, path


def test_a_body_that_never_comes_gets_408(gateway):
    with connect(gateway, ADMIN, "{", length=100) as client:
        assert client.recv(4096).startswith(b"HTTP/1.1 408")


def test_a_client_that_stops_reading_loses_its_slot_and_its_place(gateway, folder):
    cancelled = len(sim_events(folder / "events", "cancelled"))
    messages = [{"role": "user", "content": "Hi"}]
    body = json.dumps({"model": "m", "messages": messages, "stream": True, "max_tokens": 10**8})
    single = {"authorization": f"Bearer {SINGLE}"}
    with connect(gateway, SINGLE, body) as client:
        assert client.recv(12) == b"HTTP/1.1 200"
        assert gateway.chat(headers=single).status_code == 429
        eventually(lambda: len(sim_events(folder / "events", "cancelled")) > cancelled, 200)
        eventually(lambda: gateway.chat(headers=single).is_success)


def test_the_queue_is_bounded_in_bytes_and_in_time(tmp_path):
    limits = {"max_queued_bytes": "4KiB", "max_wait": "300ms"}
    variant = sim_variant(slots=1, preload=True)
    config = {"limits": limits, "models": {"m": {"variants": {"sim": variant}}}}
    body = {"model": "m", "messages": [{"role": "user", "content": "[hang:sim@1]"}], "stream": True}
    with running_gateway(tmp_path, config) as gateway:
        gateway.wait_until_ready()
        with gateway.http.stream("POST", CHAT, json=body):  # holds the only slot
            large, small = gateway.chat("a" * 5000), gateway.chat()
    assert (large.status_code, large.json()["error"]["code"]) == (429, "queue_full")
    assert int(large.headers["retry-after"]) >= 1
    assert (small.status_code, small.json()["error"]["code"]) == (503, "queue_timeout")


def test_a_keyless_server_does_not_start_on_the_network(tmp_path):
    file = tmp_path / "gearshift.yaml"
    file.write_text(yaml.safe_dump({"models": {"m": {"variants": {"sim": sim_variant()}}}}))
    # An address kept for documentation: were the refusal missing, nothing could be bound.
    command = [*GEARSHIFT, "serve", "--config", file, "--host", "192.0.2.1"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    assert "server.allow_unauthenticated" in result.stderr
