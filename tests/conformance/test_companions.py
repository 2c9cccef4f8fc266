"""LoRA adapters and draft models, on the real engines that take them."""

import re

import pytest

from tests.conformance.case import CONTEXT
from tests.support import real
from tests.support.asking import ask, chat
from tests.support.launching import launch_of, started
from tests.support.lora import noisy_adapter

pytestmark = [
    pytest.mark.full,
    pytest.mark.timeout(3600),
    pytest.mark.parametrize(
        "variant", [real.llamacpp_variant, real.vllm_variant], ids=["llamacpp", "vllm"]
    ),
]
QUESTION = "What is the capital of France?"
ANSWER = "The capital of France is Paris."


async def test_only_the_adapter_that_is_named_is_applied(variant, tmp_path):
    lora = {name: str(noisy_adapter(tmp_path / name, seed)) for seed, name in enumerate("ab")}
    async with started(launch_of(variant(context=CONTEXT, lora=lora), tmp_path)) as instance:
        meddling = {"lora": [{"id": 0, "scale": 1}], "model": "a"}
        first, second, base, again = [
            (await ask(instance, chat(QUESTION, adapter=name, max_tokens=7, **meddling))).text
            for name in ("a", "b", None, "a")
        ]
    assert base == ANSWER
    assert len({first, second, base}) == 3 and again == first


async def test_a_draft_model_is_used_and_changes_no_answer(variant, tmp_path, monkeypatch):
    """The model is its own draft, so its guesses are right."""
    monkeypatch.setenv("GEARSHIFT_REDACT", "off")  # llama.cpp counts them only in its log.
    settings = variant(context=CONTEXT, slots=1)
    async with started(launch_of(settings | {"draft": settings["weights"]}, tmp_path)) as instance:
        assert (await ask(instance, chat(QUESTION, max_tokens=7))).text == ANSWER
        await ask(instance, chat("Count: 1, 2, 3, 4, 5, 6, 7, 8", max_tokens=16))
        _, metrics = await instance.client.get("/metrics")
    evidence = metrics.decode() + (tmp_path / "engine.log").read_text()
    assert re.search(r"num_accepted_tokens_total\S* [1-9]|\( *[1-9]\d* accepted /", evidence)
