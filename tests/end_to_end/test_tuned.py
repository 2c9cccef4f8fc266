"""The tuned build of llama.cpp: its kernels beside conda-forge's, and its speculation."""

import json
import math
import random
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from engines.llamacpp.convert import converter
from engines.progress import Progress
from tests.support import real
from tests.support.gateway import one_model

pytestmark = [pytest.mark.full, pytest.mark.timeout(3600)]

COUNTING = "one two three four five six seven eight nine ten, " * 4 + "one two"


@pytest.fixture(autouse=True)
def whole_logs(monkeypatch):
    """Only the engine's log says what it guessed."""
    monkeypatch.setenv("GEARSHIFT_REDACT", "off")


def tuned(**settings):
    return real.llamacpp_variant(executable=str(real.native_llama_server()), **settings)


def complete(gateway, variant, prompt=COUNTING, **fields):
    body = {"model": "m", "prompt": prompt, "max_tokens": 40, "temperature": 0, **fields}
    reply = gateway.http.post(
        "/v1/completions", json=body, headers={"x-gearshift-variant": variant}
    )
    return reply.raise_for_status().json()["choices"][0]


def guessed(tmp_path, variant):
    """How many tokens each answer had guessed for it, by the engine's own log."""
    log = (tmp_path / "state" / "logs" / f"m.{variant}.log").read_text()
    return [int(count) for count in re.findall(r"accepted / +(\d+) generated", log)]


@pytest.mark.parametrize("args", [["--threads", "1"], ["--threads", "2", "--kv-unified"]])
def test_it_is_as_near_to_conda_forges_build_as_that_is_to_itself(serve, tmp_path, args):
    """Logprobs move with the order of additions, as they do with flash attention off."""
    unfused = real.llamacpp_variant(args=["--threads", "1", "--flash-attn", "off"])
    variants = {"ours": tuned(args=args), "theirs": real.llamacpp_variant(), "unfused": unfused}
    gateway = serve(one_model(**variants))
    answers = [complete(gateway, name, logprobs=1) for name in variants]
    assert len({answer["text"] for answer in answers}) == 1
    ours, theirs, unfused = (answer["logprobs"]["token_logprobs"] for answer in answers)
    assert max(ours) < 0
    assert math.dist(ours, theirs) < 2 * math.dist(unfused, theirs)
    gateway.stop()
    assert guessed(tmp_path, "ours")[0] > 20


def test_guessing_leaves_a_coin_as_it_falls(serve, tmp_path):
    """A seed gives the same tosses unless one is a near tie. A sampler led by guesses would not."""
    gateway = serve(one_model(on=tuned(), off=tuned(speculation="off")))
    sides = random.Random(0).choices([" heads", " tails"], k=120)
    vocabulary = json.loads((real.smol_folder() / "tokenizer.json").read_bytes())["model"]["vocab"]
    fields = {"prompt": "".join(sides), "temperature": 2, "max_tokens": 12}
    fields["logit_bias"] = {str(vocabulary[side]): 100 for side in ("Ġheads", "Ġtails")}
    on, off = (
        [complete(gateway, name, seed=seed, **fields)["text"] for seed in range(12)]
        for name in ("on", "off")
    )
    assert len(set(off)) > 8
    assert sum(map(str.__eq__, on, off)) > 8
    gateway.stop()
    assert len(guessed(tmp_path, "on")) == 12


def test_nothing_is_guessed_in_a_crowd(serve, tmp_path):
    gateway = serve(one_model(v=tuned()))
    with gateway.stream("Tell a story.", max_tokens=1500, extra_body={"ignore_eos": True}) as other:
        next(other)
        assert complete(gateway, "v")["text"].startswith(" three four")
    gateway.stop()
    assert guessed(tmp_path, "v") == []


def test_a_models_own_head_is_used_and_changes_no_answer(serve, tmp_path):
    python, *_ = converter("convert_hf_to_gguf.py", Progress())
    script = Path(real.__file__).with_name("tiny_hybrid.py")
    subprocess.run([python, "-I", script, real.smol_folder(), tmp_path / "hybrid"], check=True)
    model = {"weights": str(tmp_path / "hybrid"), "context": 512}
    config = one_model(on=tuned(**model), off=tuned(speculation="off", **model))
    gateway = serve(config | {"devices": {"gpu0": {"memory": "24GiB"}}})

    def together(variant):
        """The head rests while both run. Random weights are all near ties, so a token is forced."""
        fields = {"logit_bias": {"1000": 100}, "logprobs": 1}
        with ThreadPoolExecutor() as users:
            users.submit(complete, gateway, variant, max_tokens=6)
            return complete(gateway, variant, **fields)["logprobs"]["token_logprobs"]

    complete(gateway, "on", "Hi", max_tokens=8)  # too short for an n-gram
    assert together("on") == pytest.approx(together("off"), rel=0.01)
    gateway.stop()
    assert guessed(tmp_path, "on")[0] > 8
