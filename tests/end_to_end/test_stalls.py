"""A real llama-server that is slow is left alone, and one that is frozen is not."""

import base64
import io
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest
from PIL import Image

from tests.support.gateway import eventually, one_model, running_gateway
from tests.support.real import llamacpp_variant, minilm_gguf

TIMEOUT_SECONDS = 1


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    embedder = llamacpp_variant(weights=str(minilm_gguf()), context=None, slots=1, preload=True)
    models = {
        "m": {"variants": {"chat": llamacpp_variant(context=16384, slots=1, preload=True)}},
        "embedder": {"variants": {"encoder": embedder}},
    }
    config = {"limits": {"stall_timeout": TIMEOUT_SECONDS}, "models": models}
    with running_gateway(tmp_path_factory.mktemp("gateway"), config) as gateway:
        gateway.wait_until_ready("chat", "encoder")
        yield gateway


def test_a_long_prompt_and_the_largest_batch_are_not_stalls(gateway):
    def embed(texts):
        reply = gateway.http.post("/v1/embeddings", json={"model": "embedder", "input": texts})
        return [each["embedding"] for each in reply.raise_for_status().json()["data"]]

    with ThreadPoolExecutor() as pool:
        chat = pool.submit(gateway.chat, "word " * 500, max_tokens=1)
        batch = pool.submit(embed, [str(number) for number in range(2048)])
        eventually(lambda: gateway.variant("encoder")["running"])
        [last] = embed(["2047"])
        assert not batch.done()
        assert batch.result()[-1] == pytest.approx(last, abs=0.01)
        assert chat.result().json()["usage"]["prompt_tokens"] > 500
    assert gateway.metric("gearshift_engine_failures_total") == 0
    assert gateway.metric("gearshift_failovers_total") == 0
    assert gateway.variant("chat")["signals"]["steps"]


def test_a_frozen_engine_is_noticed_beside_a_huge_prompt(gateway):
    os.kill(pid := gateway.variant("chat")["pid"], signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        began = time.monotonic()
        asked = pool.submit(gateway.chat, "a b c d e " * 5000)  # too long, as its successor says
        eventually(lambda: "no sign of life" in gateway.log(), 30)
        assert time.monotonic() - began > TIMEOUT_SECONDS
        os.kill(pid, signal.SIGKILL)
        assert asked.result().json()["error"]["code"] == "context_length_exceeded"


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_an_image_on_a_cpu_is_not_a_stall(serve):
    only = {"engine": "llamacpp", "weights": "HuggingFaceTB/SmolVLM-256M-Instruct", "preload": True}
    gateway = serve(one_model({"stall_timeout": TIMEOUT_SECONDS}, only=only))
    gateway.wait_until_ready("only", seconds=1500)
    gateway.http.timeout = 10 * TIMEOUT_SECONDS  # It cuts any image into 17 tiles: minutes of work.
    Image.new("RGB", (64, 64), "blue").save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    with suppress(httpx.ReadTimeout):
        gateway.chat([{"type": "image_url", "image_url": {"url": url}}]).raise_for_status()
    assert gateway.metric("gearshift_engine_failures_total") == 0
    assert gateway.metric("gearshift_failovers_total") == 0
