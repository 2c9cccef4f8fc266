import json
import re
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from tests.support.gateway import (
    GEARSHIFT,
    alive,
    eventually,
    one_model,
    read_stream,
    sim_events,
    sim_variant,
    words,
)

SLOW = {"speed": {1: 20}}


def test_a_variant_starts_on_demand_and_stops_when_idle(serve):
    gateway = serve(one_model(only=sim_variant(idle_timeout="1s")))
    gateway.wait_until_ready()
    assert gateway.descendants() == []

    for _ in range(2):
        assert gateway.chat().is_success
        eventually(lambda: gateway.variant("only")["state"] == "stopped")
        eventually(lambda: not any(map(alive, gateway.descendants())))


def test_a_failed_start_gives_the_client_the_cause(serve):
    gateway = serve(one_model(only=sim_variant(sim={"fail_start": "error: no such tensor"})))
    reply = gateway.chat()

    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "engine_unavailable")
    assert "no such tensor" in reply.json()["error"]["message"]
    line = rf"{reply.headers['x-request-id']} .*no such tensor"
    assert eventually(lambda: re.search(line, gateway.log()))


def test_an_absent_engine_leaves_the_others_serving_and_is_used_once_installed(serve, tmp_path):
    program = tmp_path / "later"
    late = sim_variant()
    python, *arguments = late["command"]
    gateway = serve(
        one_model(late=late | {"command": [str(program), *arguments]}, ok=sim_variant())
    )

    assert gateway.chat().headers["x-gearshift-variant"] == "ok"
    assert gateway.chat(pin="late").json()["error"]["code"] == "engine_unavailable"

    program.write_text(f'#!/bin/sh\nexec "{python}" "$@"\n')
    program.chmod(0o755)
    gateway.http.post("/admin/reload").raise_for_status()
    assert gateway.chat(pin="late").is_success


def test_a_disconnect_cancels_work_that_runs_and_work_that_waits(serve, tmp_path):
    events = tmp_path / "events"
    gateway = serve(one_model(only=sim_variant(sim=SLOW | {"events": events}, slots=1)))
    body = json.dumps({"model": "m", "prompt": "Hi", "max_tokens": 10_000}).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n"
    running, waiting = (socket.create_connection(("127.0.0.1", gateway.port)) for _ in range(2))
    with running, waiting:
        running.sendall(head % len(body) + body)
        eventually(lambda: sim_events(events, "request"))
        waiting.sendall(head % len(body) + body)
        eventually(lambda: gateway.status()["models"][0]["queued"] == 1)
        waiting.close()
        eventually(lambda: gateway.status()["models"][0]["queued"] == 0)

    eventually(lambda: sim_events(events, "cancelled"))
    assert gateway.variant("only")["running"] == 0
    assert len(sim_events(events, "request")) == 1


def test_a_full_queue_and_a_long_wait_are_refused(serve):
    limits = {"max_queued": 1, "max_wait": "3s"}
    gateway = serve(one_model(limits, only=sim_variant(sim=SLOW, slots=1, preload=True)))
    gateway.wait_until_ready()
    with gateway.stream(max_tokens=10_000), ThreadPoolExecutor() as pool:
        waiting = pool.submit(gateway.chat)
        eventually(lambda: gateway.status()["models"][0]["queued"])
        refused = gateway.chat()
        assert waiting.result().json()["error"]["code"] == "queue_timeout"

    assert (refused.status_code, refused.json()["error"]["code"]) == (429, "queue_full")
    assert "retry-after" in refused.headers


def test_sigterm_lets_a_short_answer_finish_and_ends_a_long_one_with_an_error(serve):
    gateway = serve(one_model({"drain_timeout": "4s"}, only=sim_variant(sim={"speed": {2: 80}})))
    long, short = gateway.stream(max_tokens=10_000), gateway.stream(max_tokens=30)
    engines = gateway.descendants()
    gateway.process.terminate()

    assert read_stream(short)[0] == words(30)
    with pytest.raises(httpx.TransportError):
        gateway.chat()
    with pytest.raises(openai.APIError, match="server is stopping"):
        read_stream(long)
    assert gateway.process.wait(60) == 0
    assert not any(map(alive, engines))


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_engine_outlives_the_gateway_even_one_still_starting(serve, tmp_path, ending):
    events = tmp_path / "events"
    gateway = serve(
        one_model(
            ready=sim_variant(sim={"events": events}, preload=True, speed={1: 99}),
            slow=sim_variant(sim={"events": events, "start_seconds": 600}, preload=True),
        )
    )
    eventually(lambda: len(sim_events(events, "start")) == 2)
    engines = gateway.descendants()
    gateway.process.send_signal(ending)
    gateway.process.wait(60)

    eventually(lambda: not any(map(alive, engines)))


def test_a_taken_port_is_explained(serve):
    gateway = serve(one_model(only=sim_variant()))
    command = [*GEARSHIFT, "serve", "--config", gateway.config_file, "--port", str(gateway.port)]
    second = subprocess.run(command, capture_output=True, text=True)

    assert second.returncode == 1
    assert "already in use" in second.stderr
    assert "--port" in second.stderr
    assert "Traceback" not in second.stderr


def test_an_embedding_model_keeps_to_one_variant(serve):
    broken = sim_variant(sim={"fail_start": "error: broken"})
    gateway = serve(
        {"models": {"m": {"task": "embedding", "variants": {"a": broken, "b": sim_variant()}}}}
    )

    def embed(**headers):
        return gateway.http.post("/v1/embeddings", json={"model": "m", "input": "Hi"}, **headers)

    assert embed().status_code == 503
    assert embed(headers={"x-gearshift-variant": "b"}).is_success


def test_an_unload_overtakes_a_load(serve):
    gateway = serve(one_model(only=sim_variant(sim={"start_seconds": 2})))
    with ThreadPoolExecutor() as pool:
        load = pool.submit(gateway.http.post, "/admin/load", json={"model": "m"})
        eventually(lambda: gateway.variant("only").get("state") == "starting")
        gateway.http.post("/admin/unload", json={"model": "m"}).raise_for_status()

        assert gateway.variant("only")["state"] == "stopped"
        assert "unloaded or replaced" in load.result().json()["error"]["message"]
