"""A real gateway on a real Ray cluster. The head is the gateway's own machine."""

import json
import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from engines.sizing import GIB
from tests.cluster.loopback import RAY_ENV, ray_cluster
from tests.support import real
from tests.support.gateway import (
    GEARSHIFT,
    alive,
    eventually,
    one_model,
    read_stream,
    sim_variant,
    words,
)
from tests.support.tools import free_port

pytestmark = pytest.mark.full

TWO = {"min": 2, "max": 2}


@pytest.fixture(scope="module")
def shared_head():
    with ray_cluster() as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_head):
    yield shared_head
    shared_head.shrink_to(1)


def copies(gateway):
    """The ready ones, by device."""
    variants = gateway.status()["models"][0]["variants"]
    return {v["devices"][0]: v for v in variants if v["state"] == "ready"}


def devices(gateway):
    return {device["name"]: device for device in gateway.status()["devices"]}


def run(*args):
    env = os.environ | RAY_ENV | {"COLUMNS": "200"}
    return subprocess.run([*GEARSHIFT, *args], env=env, capture_output=True, text=True)


def test_llamacpp_on_two_nodes_loses_no_request_when_one_is_killed_and_uses_it_again(
    cluster, serve
):
    node = cluster.add("Box")
    variant = real.llamacpp_variant(replicas=TWO, context=512)
    gateway = serve(cluster.config(one_model(lean=variant)), env=RAY_ENV)
    eventually(lambda: copies(gateway).keys() == {"host", "box/host"}, 120)
    remote = psutil.Process(copies(gateway)["box/host"]["pid"])
    assert remote.name() == "llama-server"
    assert remote in node.processes()

    def answer(number):
        fields = {"max_tokens": 24, "temperature": 0, "extra_body": {"ignore_eos": True}}
        return read_stream(gateway.stream(f"Tell story number {number}.", **fields))

    with ThreadPoolExecutor(4) as clients:
        answers = clients.map(answer, range(4))
        eventually(lambda: copies(gateway)["box/host"]["output_tokens"] >= 4)
        left = node.kill()
        for text, chunks in answers:
            assert text
            assert chunks[-2].choices[0].finish_reason == "length"
    assert gateway.metric("gearshift_requests_total", outcome="ok") == 4
    assert gateway.metric("gearshift_failovers_total") >= 1
    eventually(lambda: not any(map(alive, left)), 20)
    assert devices(gateway).keys() == {"host"}

    cluster.add("Box")
    eventually(lambda: copies(gateway).keys() == {"host", "box/host"}, 120)


def test_nodes_show_everywhere_and_their_engines_die_with_the_gateway(cluster, serve, tmp_path):
    nodes = [cluster.add(), cluster.add()]
    variant = sim_variant(replicas=TWO, memory="1GiB")
    # A child that ignores its parent's death, as vLLM's engine core does.
    variant["command"] = ["sh", "-c", 'echo hello; sleep 600 & exec "$@"', "-", *variant["command"]]
    first = os.uname().nodename.lower()
    declared = {f"{name}/gpu0": {"memory": "8GiB"} for name in (first, f"{first}-2")}
    config = cluster.config(one_model(sim=variant)) | {
        "devices": declared | {f"{first}/host": {"memory": "1GiB"}}
    }
    gateway = serve(config, env=RAY_ENV)
    eventually(lambda: copies(gateway).keys() == declared.keys())
    assert devices(gateway).keys() == {"host", f"{first}/host", f"{first}-2/host", *declared}
    assert devices(gateway)[f"{first}/host"]["capacity_bytes"] == GIB
    assert read_stream(gateway.stream(max_tokens=8))[0] == words(8)

    for replica in (0, 1):
        asked = {"model": "m", "variant": "sim", "replica": replica}
        assert "hello" in gateway.http.get("/admin/log", params=asked).text
    assert not list(tmp_path.glob("state/logs/*"))
    assert gateway.metric("gearshift_device_memory_promised_bytes", node=f"{first}-2") >= GIB
    assert f"{first}-2/gpu0" in run("ps", "--url", gateway.url).stdout
    plan = json.loads(run("plan", "--config", gateway.config_file, "--json").stdout)
    assert {device["name"] for device in plan["devices"]} == devices(gateway).keys()
    assert plan["variants"][0]["devices"][0] in declared

    engines = [p for node in nodes for p in set(node.processes()) - set(node.rays_own())]
    assert len(engines) == 2 * len(("warden", "engine", "child"))
    gateway.process.kill()
    eventually(lambda: not any(map(alive, engines)), 20)


def test_an_engine_on_some_nodes_runs_there_and_a_hung_node_holds_up_no_other(
    cluster, serve, tmp_path
):
    variant = sim_variant(sim={"speed": {1: 40, 2: 80}}, replicas=TWO)
    program = tmp_path / "bin" / "only-there"
    program.parent.mkdir()
    program.write_text(f'#!/bin/sh\nexec {variant["command"][0]} "$@"\n')
    program.chmod(0o755)
    variant["command"][0] = program.name
    cluster.add("without")
    gateway = serve(cluster.config(one_model(sim=variant)), env=RAY_ENV)
    assert "`only-there` is not on PATH" in gateway.chat().json()["error"]["message"]

    env = {"PATH": f"{program.parent}:{os.environ['PATH']}"}
    hung, _ = cluster.add("hung", env=env), cluster.add("well", env=env)
    eventually(lambda: copies(gateway).keys() == {"hung/host", "well/host"})
    engine = psutil.Process(copies(gateway)["hung/host"]["pid"])
    frozen, begun = hung.rays_own(), threading.Barrier(3)

    def answer(number):
        stream = gateway.stream(f"Question {number}", max_tokens=80)
        return read_stream(stream, lambda count: count == 3 and begun.wait())[0]

    with ThreadPoolExecutor(2) as clients:
        answers = clients.map(answer, range(2))
        begun.wait(60)
        for process in frozen:
            process.send_signal(signal.SIGSTOP)
        # Before it is given up, the others' readings go on changing.
        readings, ballast = set(), []
        while "hung/host" in (now := devices(gateway)):
            readings.add(now["well/host"]["free_bytes"])
            ballast.append(os.urandom(4 * 2**20))
            time.sleep(0.25)
        assert len(readings) > 2
        assert list(answers) == [words(80)] * 2
    assert "The node hung was lost: it has not answered" in gateway.log()

    for process in frozen:
        process.send_signal(signal.SIGCONT)
    eventually(lambda: not alive(engine))
    eventually(lambda: copies(gateway).keys() == {"hung/host", "well/host"})


def test_a_cluster_that_does_not_answer_is_reported(tmp_path):
    file, address = tmp_path / "gearshift.yaml", f"127.0.0.1:{free_port()}"
    file.write_text(
        json.dumps(one_model(sim=sim_variant()) | {"cluster": {"ray_address": address}})
    )
    for command in (["serve", "--port", "0"], ["plan"], ["check"]):
        ended = run(*command, "--config", file)
        assert ended.returncode == 1
        assert f"Cannot join the Ray cluster at {address}" in ended.stdout + ended.stderr
        assert "Traceback" not in ended.stderr
