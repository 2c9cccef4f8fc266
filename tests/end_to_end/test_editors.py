"""Editors' and evaluations' routes, beside a real llama-server that is asked the same directly."""

import json

import httpx
import pytest

from tests.support import real
from tests.support.coder import coder_gguf
from tests.support.gateway import eventually, running_gateway
from tests.support.tools import free_port, serving

# llama-server tokenises the first two apart, so they part here where tokens do.
CODE = {
    "input_prefix": "def count(items):\n    total = 0\n    for",
    "prompt": " item",
    "input_suffix": "\n    return total\n",
    "input_extra": [{"filename": "a.py", "text": "import os\n", "time": [1, 2]}],
}
# With the other fields that llama.vim and llama.vscode send.
EDITOR = {
    **CODE,
    "id_slot": 0,
    "n_predict": 12,
    "stop": [],
    "top_k": 1,
    "top_p": 0.9,
    "stream": False,
    "samplers": ["top_k", "top_p", "infill"],
    "cache_prompt": True,
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 600_000,
}
QUOTING = "A naïve 🦙 <|im_end|>\n  twice"


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    port, log = free_port(), tmp_path_factory.mktemp("alone") / "log"
    command = [
        real.llama_server(),
        "-m",
        coder_gguf(),
        "--port",
        str(port),
        "-t",
        "1",
        "-c",
        "4096",
    ]
    with (
        serving(command, port, log),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client,
    ):
        eventually(lambda: client.get("/health").is_success)
        yield client


@pytest.fixture(scope="module")
def http(alone, tmp_path_factory):
    models = {
        "coder": real.llamacpp_variant(weights=str(coder_gguf()), context=256),
        "chat": real.llamacpp_variant(),
        "vectors": real.llamacpp_variant(weights=str(real.minilm_gguf()), context=None),
    }
    models["theirs"] = {"url": str(alone.base_url), "supports": {"infill": False}}
    with running_gateway(tmp_path_factory.mktemp("editors"), {"models": models}) as gateway:
        yield gateway.http


def post(client, path, **body):
    reply = client.post(path, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def refusal(client, path, **body):
    reply = client.post(path, json=body)
    assert reply.status_code == 400, reply.text
    return reply.json()["error"]["message"]


def streamed(client, path, **body):
    lines = client.post(path, json=body | {"stream": True}).raise_for_status().text.split("\n")
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


@pytest.mark.parametrize("indent", [0, 12])
def test_infill_gives_what_llama_server_does_and_finds_its_model_unnamed(http, alone, indent):
    asked = EDITOR | {"n_indent": indent, "n_predict": 24, "ignore_eos": True}
    ours, theirs = (post(each, "/infill", **asked) for each in (http, alone))
    for name in ("content", "stop", "stop_type", "tokens_evaluated", "truncated"):
        assert ours[name] == theirs[name]
    assert ours["model"] == "coder" and ours["content"]
    assert (ours["tokens_predicted"] < 24) is bool(indent)
    assert ours.keys() <= theirs.keys() and ours["timings"].keys() <= theirs["timings"].keys()


def test_llama_vim_gets_only_the_fields_that_it_asks_for(http, alone):
    fields = ["content", "timings/prompt_n", "timings/predicted_ms", "truncated", "tokens_cached"]
    ours, theirs = (
        post(each, "/infill", **EDITOR, response_fields=fields) for each in (http, alone)
    )
    assert list(ours) == list(theirs) == fields


def test_llama_vscode_gets_a_list_of_suggestions(http):
    replies = post(http, "/infill", **EDITOR | {"n_predict": 2}, n_cmpl=3)
    assert [(each["index"], each["tokens_predicted"]) for each in replies] == [
        (0, 2),
        (1, 2),
        (2, 2),
    ]


def test_a_request_for_no_tokens_puts_the_other_files_in_the_cache(http):
    files = {"input_extra": [{"filename": "b.py", "text": "x = 1\n" * 20}]}
    empty = dict.fromkeys(("input_prefix", "input_suffix", "prompt"), "")
    ahead = post(http, "/infill", **EDITOR | files | empty | {"n_predict": 0, "samplers": []})
    assert ahead["content"] == ""
    assert post(http, "/infill", **EDITOR | files | {"n_predict": 1})["timings"]["cache_n"] > 100


def test_only_infill_is_cut_to_fit(http):
    code = "x = 1\n" * 100
    assert post(http, "/infill", **EDITOR | {"input_prefix": code, "n_predict": 1})["truncated"]
    long = {"model": "coder", "prompt": code, "suffix": "y", "max_tokens": 1}
    assert "maximum context length is 256" in refusal(http, "/v1/completions", **long)


def test_every_form_of_a_gap_gets_the_same_answer(http):
    before, after = CODE["input_prefix"], CODE["input_suffix"]
    asked = {"model": "coder", "max_tokens": 4, "temperature": 0}
    marked = f"<|fim_prefix|>{before}<|fim_suffix|>{after}<|fim_middle|>"
    text = post(http, "/v1/completions", **asked, prompt=marked)["choices"][0]["text"]
    gap = {**asked, "prompt": before, "suffix": after}
    assert post(http, "/v1/completions", **gap)["choices"][0]["text"] == text != ""
    chunks = streamed(http, "/v1/fim/completions", **gap)
    assert "".join(each["choices"][0]["delta"].get("content", "") for each in chunks) == text
    for chunks in (
        streamed(http, "/infill", **asked, input_prefix=before, input_suffix=after),
        streamed(http, "/completion", **asked, prompt=marked),
    ):
        assert "".join(each["content"] for each in chunks) == text
        assert [each["stop"] for each in chunks[-2:]] == [False, True]


def test_a_model_without_the_tokens_is_refused(http):
    assert "needs infill" in refusal(http, "/v1/completions", model="chat", prompt="a", suffix="b")


@pytest.mark.parametrize(
    "fields",
    [{}, {"add_special": True}, {"parse_special": False}, {"with_pieces": True}, {"content": ""}],
    ids=lambda fields: next(iter(fields), "plain"),
)
def test_tokenize_gives_what_llama_server_does(http, alone, fields):
    body = {"model": "coder", "content": QUOTING} | fields
    assert post(http, "/tokenize", **body)["tokens"] == post(alone, "/tokenize", **body)["tokens"]


@pytest.mark.parametrize("model", ["coder", "theirs"])
def test_vllms_form_works_on_llama_cpp_too(http, model):
    reply = post(http, "/tokenize", model=model, prompt=QUOTING, return_token_strs=True)
    assert reply["count"] == len(reply["tokens"]) == len(reply["token_strs"])
    assert reply["max_model_len"] >= 256
    text = post(http, "/v1/detokenize", model=model, tokens=reply["tokens"])
    assert text == {"content": QUOTING, "prompt": QUOTING}
    assert "token id" in refusal(http, "/detokenize", model=model, tokens=[49152])


def test_a_chats_tokens_are_those_that_it_is_billed_for(http):
    chat = {"model": "coder", "messages": [{"role": "user", "content": QUOTING}]}
    billed = post(http, "/v1/chat/completions", **chat, max_tokens=1)["usage"]["prompt_tokens"]
    assert post(http, "/tokenize", **chat)["count"] == billed


def test_an_embedding_models_tokens_are_those_that_it_embeds(http):
    tokens = post(http, "/tokenize", model="vectors", prompt="Hello world")["tokens"]
    assert tokens == [101, 7592, 2088, 102]
    assert post(http, "/tokenize", model="vectors", content="Hello world")["tokens"] == tokens[1:-1]


@pytest.mark.parametrize(
    ("model", "told"),
    [("coder", "needs prompt_logprobs"), ("theirs", "a prompt's log probabilities")],
)
def test_an_engine_without_a_prompts_logprobs_never_passes_off_others(http, model, told):
    scored = {"prompt": "A cat", "echo": True, "logprobs": 1, "max_tokens": 1}
    assert told in refusal(http, "/v1/completions", model=model, **scored)
