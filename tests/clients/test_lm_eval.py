"""What a real vLLM answers through Gearshift, against what it answers alone."""

import os
from contextlib import contextmanager

import httpx
import pytest

from tests.support import frameworks, real
from tests.support.coder import coder_folder
from tests.support.gateway import eventually, running_gateway
from tests.support.tools import free_port, serving

# The first test installs lm-eval, and starts vLLM twice.
pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]

TEXT, BEFORE, AFTER = "A naïve 🦙 <|im_end|>\n  twice", "def add(a, b):\n", "\nprint(add(1, 2))"
SCORED = {"prompt": "The cat sat on the mat", "echo": True, "logprobs": 2, "temperature": 0}
GREEDY = {"max_tokens": 6, "temperature": 0}
REQUESTS = {
    "scored": ("/v1/completions", SCORED | {"max_tokens": 2}),
    "only scored": ("/v1/completions", SCORED | {"max_tokens": 0}),
    "marked": (
        "/v1/completions",
        GREEDY | {"prompt": f"<|fim_prefix|>{BEFORE}<|fim_suffix|>{AFTER}<|fim_middle|>"},
    ),
    "text": ("/tokenize", {"prompt": TEXT}),
    "chat": ("/tokenize", {"messages": [{"role": "user", "content": "Hi"}]}),
    "tokens": ("/detokenize", {"tokens": [1, 504, 2644, 2]}),
}


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return coder_folder(tmp_path_factory.mktemp("weights") / "coder")


@contextmanager
def vllm_alone(variant, folder):
    port = free_port()
    command = [variant["executable"], "serve", variant["weights"], *variant["args"]]
    command += ["--host", "127.0.0.1", "--port", str(port), "--served-model-name", "m"]
    command += ["--max-model-len", str(variant["context"])]
    env = os.environ | variant["env"] | {"HF_HUB_OFFLINE": "1"}
    with serving(command, port, folder / "vllm.log", env=env, seconds=600) as server:
        try:
            url = f"http://127.0.0.1:{port}"
            eventually(lambda: httpx.get(f"{url}/health", timeout=600, trust_env=False).is_success)
            yield url
        finally:
            server.terminate()  # Killed outright, it would leave its workers behind.
            server.wait()


def post(url, path, body):
    reply = httpx.post(url + path, json={"model": "m", **body}, timeout=600, trust_env=False)
    assert reply.status_code == 200, reply.text
    return reply.json()


def everything_from(url, weights, folder):
    replies = {name: post(url, *request) for name, request in REQUESTS.items()}
    return replies | frameworks.run("lm_eval", url, folder, str(weights))


@pytest.fixture(scope="module")
def theirs(weights, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    with vllm_alone(real.vllm_variant(weights=str(weights)), folder) as url:
        return everything_from(url, weights, folder)


@pytest.fixture(scope="module")
def gateway(theirs, weights, tmp_path_factory):
    variants = {"batch": real.vllm_variant(weights=str(weights))}
    config = {"limits": {"max_wait": "10m"}, "models": {"m": {"variants": variants}}}
    with running_gateway(tmp_path_factory.mktemp("gateway"), config) as gateway:
        yield gateway


@pytest.fixture(scope="module")
def ours(gateway, weights, tmp_path_factory):
    return everything_from(gateway.url, weights, tmp_path_factory.mktemp("ours"))


def test_lm_eval_gets_the_same_scores(ours, theirs):
    assert ours["scores"]["choose"]["acc,none"] >= 0.75
    for task, metric in {
        "choose": "acc",
        "perplexity": "word_perplexity",
        "write": "exact_match",
    }.items():
        one, other = (each["scores"][task][f"{metric},none"] for each in (ours, theirs))
        assert one == pytest.approx(other, rel=1e-3)


def test_lm_eval_gets_the_same_response_to_each_request(ours, theirs):
    def flat(value):
        return (
            [leaf for each in value for leaf in flat(each)] if isinstance(value, list) else [value]
        )

    assert ours["responses"].keys() == {"choose", "perplexity", "write"}
    for task, responses in theirs["responses"].items():
        assert flat(ours["responses"][task]) == pytest.approx(flat(responses), abs=1e-3)


@pytest.mark.parametrize("name", ["scored", "only scored"])
def test_a_prompts_logprobs_are_vllms(ours, theirs, name):
    [one], [other] = ours[name]["choices"], theirs[name]["choices"]
    assert (one["text"], ours[name]["system_fingerprint"]) == (other["text"], "batch")
    one, other = one["logprobs"], other["logprobs"]
    assert (one["tokens"], one["text_offset"]) == (other["tokens"], other["text_offset"])
    assert one["token_logprobs"] == pytest.approx(other["token_logprobs"], abs=1e-3)
    assert one["top_logprobs"] == [
        top and pytest.approx(top, abs=1e-3) for top in other["top_logprobs"]
    ]


@pytest.mark.parametrize("name", ["text", "chat", "tokens"])
def test_tokens_are_vllms(ours, theirs, name):
    assert theirs[name].items() <= ours[name].items()


def test_llama_cpps_form_works_on_vllm_too(ours, gateway):
    tokens = post(gateway.url, "/tokenize", {"content": TEXT, "with_pieces": True})["tokens"]
    pieces = (token["piece"] for token in tokens)
    assert b"".join(p.encode() if isinstance(p, str) else bytes(p) for p in pieces) == TEXT.encode()
    literal = post(gateway.url, "/tokenize", {"content": TEXT, "parse_special": False})["tokens"]
    assert 2 in ours["text"]["tokens"] and 2 not in literal
    assert post(gateway.url, "/detokenize", {"tokens": literal})["content"] == TEXT


def test_vllm_fills_in_the_middle(gateway, theirs):
    text = theirs["marked"]["choices"][0]["text"]
    reply = post(gateway.url, "/v1/completions", GREEDY | {"prompt": BEFORE, "suffix": AFTER})
    assert (reply["choices"][0]["text"], reply["system_fingerprint"]) == (text, "batch")
    gap = {"input_prefix": BEFORE, "input_suffix": AFTER, "samplers": ["infill"], "id_slot": 0}
    assert post(gateway.url, "/infill", GREEDY | gap)["content"] == text != ""
