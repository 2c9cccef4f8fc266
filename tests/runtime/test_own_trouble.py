"""The gateway's own trouble costs no engine its life, and gets no request barred."""

import asyncio
import errno
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from engines import own_trouble
from engines.http.transport import CannotConnect, LocalTransport
from engines.messages import Generation
from engines.offload import offload
from engines.own_trouble import fair_timeout
from gateway.config.load import parse_config
from gateway.errors import GatewayError
from gateway.runtime.events import Changed, FailedOver
from gateway.runtime.request import Job
from gateway.runtime.runtime import Runtime
from gateway.runtime.stalls import StallDetector
from tests.support.gateway import eventually, one_model, running_gateway, sim_variant, words
from tests.support.wire_server import DONE, chunk

SILENCE_SECONDS = 2.0  # twice the timeout
on_linux = pytest.mark.skipif(not psutil.LINUX, reason="it changes another process's limits")


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    only = sim_variant(sim={"speed": {1: 20, 4: 80}}, preload=True, slots=4)
    config = one_model({"stall_timeout": "1s"}, only=only)
    with running_gateway(tmp_path_factory.mktemp("gateway"), config) as gateway:
        gateway.wait_until_ready()
        yield gateway


@pytest.fixture
def gateway(running):
    pid = running.variant("only")["pid"]
    yield running
    assert running.variant("only")["pid"] == pid, running.log()
    assert running.metric("gearshift_failovers_total") == 0


def answer(gateway, tokens=10):
    return gateway.chat(max_tokens=tokens).json()["choices"][0]["message"]["content"]


def test_being_suspended(gateway):
    engine = gateway.variant("only")["pid"]
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(answer, gateway, 20)
        eventually(lambda: gateway.variant("only")["running"])
        for pid in (gateway.process.pid, engine):  # as when a container or a machine is paused
            os.kill(pid, signal.SIGSTOP)
        time.sleep(SILENCE_SECONDS)
        os.kill(gateway.process.pid, signal.SIGCONT)
        time.sleep(0.05)
        os.kill(engine, signal.SIGCONT)
        assert asked.result() == words(20)


@on_linux
def test_too_many_open_files(gateway):
    process = psutil.Process(gateway.process.pid)
    limits = process.rlimit(psutil.RLIMIT_NOFILE)
    with ThreadPoolExecutor(4) as pool:
        held = [gateway.http.send(gateway.http.build_request("GET", "/health"), stream=True)]
        held += [gateway.http.send(held[0].request, stream=True) for _ in range(3)]
        for reply in held:  # Now there are four connections to the gateway, and it needs no more.
            reply.read()
        process.rlimit(psutil.RLIMIT_NOFILE, (3, limits[1]))
        asked = [pool.submit(answer, gateway, 50) for _ in range(4)]
        time.sleep(SILENCE_SECONDS)
        process.rlimit(psutil.RLIMIT_NOFILE, limits)
        assert [each.result() for each in asked] == [words(50)] * 4


@on_linux
def test_being_unable_to_write_any_file(gateway):
    process = psutil.Process(gateway.process.pid)
    limits = process.rlimit(psutil.RLIMIT_FSIZE)
    process.rlimit(psutil.RLIMIT_FSIZE, (0, limits[1]))
    answers = [answer(gateway, 1) for _ in range(4)]
    process.rlimit(psutil.RLIMIT_FSIZE, limits)
    assert answers == [words(1)] * 4


@pytest.mark.parametrize(
    ("cause", "named"),
    [(OSError(errno.EMFILE, ""), "open files"), (OSError(errno.ENOMEM, ""), "memory")],
    ids=["files", "memory"],
)
async def test_a_shortage_that_lasts_is_named_to_the_client(wire, monkeypatch, cause, named):
    async def short(*_):
        raise CannotConnect from cause

    monkeypatch.setattr(own_trouble, "PATIENCE_SECONDS", 0)
    config = one_model(only={"engine": "openai", "url": f"{wire.url}/v1"})
    request, seen = Generation("completion", {"prompt": "Hi"}), []
    async with Runtime(parse_config(config, "test")) as runtime:
        job = Job(id="1", model=await runtime.model("m"), size_bytes=2, prompt_tokens=1)
        wire.routes["/v1/completions"] = [chunk("Hi", "stop"), DONE]
        await runtime.complete(job, request)
        runtime.events.subscribe(seen.append)
        with monkeypatch.context() as patch:
            patch.setattr(LocalTransport, "request", short)
            for _ in range(5):
                with pytest.raises(GatewayError, match=f"gateway has run out of {named}") as raised:
                    await runtime.complete(job, request)
                assert raised.value.retry_seconds
        await runtime.complete(job, request)
        assert not [event for event in seen if isinstance(event, Changed | FailedOver)]


async def test_a_timeout_does_not_count_the_time_that_the_loop_was_held(monkeypatch):
    monkeypatch.setattr(own_trouble, "_LATE_SECONDS", 0.02)
    async with fair_timeout(0.2):
        await asyncio.sleep(0)
        time.sleep(0.3)  # noqa: ASYNC251
        await asyncio.sleep(0.01)
    monkeypatch.undo()
    with pytest.raises(TimeoutError):
        async with fair_timeout(0.01):
            await asyncio.Event().wait()


async def test_waiting_for_the_gateways_own_work_is_not_the_engines_silence():
    stalls = StallDetector()
    watch = stalls.begin(1)
    waiting = asyncio.create_task(watch.wait(offload(time.sleep, 0.1)))
    await asyncio.sleep(0)
    watch.waiting_since -= 1000
    stalls.excuse(0)
    assert not stalls.has_stalled(120)
    await waiting
