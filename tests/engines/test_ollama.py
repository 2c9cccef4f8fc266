"""The paths that the conformance suite's real Ollama, with its short context, does not take."""

import pytest

from engines.errors import ContextOverflow
from tests.conformance import cases_servers
from tests.support import real
from tests.support.asking import ask, chat
from tests.support.launching import launch_of, started


@pytest.fixture
def ollama(wire):
    wire.answers()
    wire.routes |= {
        "/": "Ollama is running",
        "/v1/models": {"data": [{"id": "m:latest", "owned_by": "library"}]},
        "/api/ps": {"models": [{"name": "m:latest", "context_length": 4096}]},
        "/api/chat": {"prompt_eval_count": 4000},
    }
    return wire


async def test_a_request_that_surely_fits_is_not_tried_first(ollama):
    async with ollama.client() as instance:
        await ask(instance, chat("Hi"))
    assert ollama.bodies("/api/chat") == []


async def test_an_answer_is_not_let_outgrow_the_context(ollama):
    async with ollama.client() as instance:
        await ask(instance, chat("x" * 5000, max_tokens=500))
    assert ollama.bodies("/api/chat")[0]["truncate"] is False
    assert ollama.bodies()[0]["max_tokens"] == 96


async def test_a_release_that_truncates_regardless_is_caught(ollama):
    ollama.routes["/api/chat"] = {"prompt_eval_count": 4096}
    async with ollama.client() as instance:
        with pytest.raises(ContextOverflow, match="OLLAMA_CONTEXT_LENGTH"):
            await ask(instance, chat("x" * 5000))
    assert ollama.bodies() == []


@pytest.mark.full
async def test_a_real_ollama_does_not_truncate_embeddings_either(tmp_path):
    with cases_servers.ollama(tmp_path, real.minilm_gguf()) as variant:
        async with started(launch_of(variant, tmp_path)) as instance:
            made = await instance.embed(["cat", "dog"])
            with pytest.raises(ContextOverflow):
                await instance.embed(["cat " * 600])
    assert [len(vector) for vector in made.vectors] == [384, 384]
    assert made.usage.prompt_tokens > 0


@pytest.mark.full
async def test_a_real_ollama_tells_its_control_tokens(tmp_path):
    with cases_servers.ollama(tmp_path) as variant:
        async with started(launch_of(variant, tmp_path)) as instance:
            assert {"<|im_end|>", "<|endoftext|>"} <= set(await instance.control_tokens())
