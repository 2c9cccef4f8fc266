"""One name, served by a real llama.cpp and a real vLLM at once."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.gateway import alive, eventually, one_model, read_stream, running_gateway
from tests.support.real import llamacpp_variant, vllm_variant

pytestmark = pytest.mark.full

STORY = "Write a long story about a lighthouse keeper."
BUDGET = 60


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    """Stopping it checks that no process is left."""
    config = one_model(
        lean=llamacpp_variant(slots=2, preload=True), batch=vllm_variant(slots=16, preload=True)
    )
    with running_gateway(tmp_path_factory.mktemp("two-engines"), config) as gateway:
        gateway.wait_until_ready("lean", "batch", seconds=900)
        yield gateway
        print(gateway.log())


def kill_in_mid_answer(gateway, victim, heir):
    pid = gateway.variant(victim)["pid"]

    def kill(count):
        if count == 12:
            os.kill(pid, signal.SIGKILL)

    text, chunks = read_stream(gateway.stream(STORY, temperature=0, max_tokens=BUDGET), kill)

    assert list(dict.fromkeys(chunk.system_fingerprint for chunk in chunks)) == [victim, heir]
    assert len({chunk.id for chunk in chunks}) == 1
    assert text.count(text[:40]) == 1, "the heir began again"
    # The heir's own tokenizer is the judge of the usage.
    judged = gateway.chat(STORY, pin=heir, max_tokens=1).json()["usage"]
    assert chunks[-1].usage.prompt_tokens == judged["prompt_tokens"]
    assert chunks[-1].usage.completion_tokens == BUDGET
    print(f"{victim} -> {heir}: {text!r}")


# These share one gateway, since vLLM takes over a minute to start, and the last one kills it.


def test_a_lone_user_is_answered_by_llamacpp(gateway):
    alone = gateway.chat("What is the capital of France?", temperature=0, max_tokens=24)

    assert alone.headers["x-gearshift-variant"] == "lean"
    assert alone.headers["x-gearshift-reason"]
    assert "Paris" in alone.json()["choices"][0]["message"]["content"]


def test_vllm_finishes_a_stream_that_llamacpp_began(gateway):
    kill_in_mid_answer(gateway, "lean", "batch")
    eventually(lambda: gateway.variant("lean")["state"] == "ready")


def test_a_burst_reaches_vllm_and_the_metrics_show_both(gateway):
    with ThreadPoolExecutor(16) as pool:
        burst = list(pool.map(lambda n: gateway.chat(f"Tell story {n}.", max_tokens=32), range(16)))

    assert all(reply.is_success for reply in burst)
    assert sum(reply.headers["x-gearshift-variant"] == "batch" for reply in burst) > 8
    for engine in ("llamacpp", "vllm"):
        assert gateway.metric("gearshift_requests_total", engine=engine, outcome="ok") > 0


def test_llamacpp_finishes_a_stream_that_vllm_began(gateway):
    gateway.http.post("/admin/unload", json={"model": "m", "variant": "lean"}).raise_for_status()
    family = psutil.Process(gateway.variant("batch")["pid"]).children(recursive=True)

    kill_in_mid_answer(gateway, "batch", "lean")
    assert family
    eventually(lambda: not any(map(alive, family)))
