"""Ollama's official Python client, on real llama.cpp."""

import json
import math
from datetime import UTC, datetime

import ollama
import pytest

from tests.support.gateway import eventually
from tests.support.ollama import gateway_like_ollama

CONTEXT = 512
REPOSITORY = "acme/for-the-client-GGUF"
PULLABLE = f"{REPOSITORY}:Q4_K_M"
GREEDY = {"temperature": 0, "num_predict": 6}
HELLO = [{"role": "user", "content": "Say hello."}]


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with gateway_like_ollama(tmp_path_factory.mktemp("gateway"), CONTEXT, REPOSITORY) as gateway:
        yield gateway


@pytest.fixture(scope="module")
def client(gateway):
    with ollama.Client(gateway.url, trust_env=False) as client:
        yield client


def loaded(client):
    return {model.model: model for model in client.ps().models}


def test_a_chat_says_the_same_in_each_dialect_and_whether_streamed_or_not(gateway, client):
    expected = gateway.openai.chat.completions.create(
        model="smol:latest", messages=HELLO, temperature=0, max_tokens=6
    )

    whole = client.chat("smol", HELLO, options=GREEDY, logprobs=True, top_logprobs=2)
    pieces = list(client.chat("smol:latest", HELLO, options=GREEDY, stream=True))

    text = expected.choices[0].message.content
    assert whole.message.content == "".join(each.message.content for each in pieces) == text
    assert "".join(token.token for token in whole.logprobs) == text
    assert [each.done for each in pieces] == [False] * (len(pieces) - 1) + [True]
    for last in (whole, pieces[-1]):
        assert last.prompt_eval_count == expected.usage.prompt_tokens
        assert last.eval_count == expected.usage.completion_tokens
        parts = last.load_duration, last.prompt_eval_duration, last.eval_duration
        assert sum(parts) == pytest.approx(last.total_duration, rel=0.1)


def test_a_context_gives_the_prompt_of_the_same_chat(client):
    first = client.generate("smol", "Say hello.", system="Be brief.", options=GREEDY)
    second = client.generate("smol", "Again.", context=first.context, options=GREEDY)

    turns = {"system": "Be brief.", "user": "Say hello.", "assistant": first.response}
    messages = [{"role": r, "content": text} for r, text in [*turns.items(), ("user", "Again.")]]
    chat = client.chat("smol", messages, options=GREEDY)
    assert second.prompt_eval_count == chat.prompt_eval_count > first.prompt_eval_count


def test_every_option_of_the_client_is_taken(client):
    options = dict.fromkeys(ollama.Options.model_fields, 1) | {"stop": ["\n"], "repeat_last_n": -1}
    answer = client.generate("smol", "1, 2,", raw=True, options=ollama.Options(**options))
    assert (answer.eval_count, answer.context) == (1, None)


def test_a_format_is_enforced(client):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    schema["additionalProperties"] = False
    answer = client.chat("smol", HELLO, format=schema, options={"temperature": 0})
    assert json.loads(answer.message.content) in ({"ok": True}, {"ok": False})


def test_a_function_and_its_result_reach_the_prompt(client):
    def weather(city: str) -> str:
        """Tells the weather."""

    call = {"function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    result = {"role": "tool", "tool_name": "weather", "content": "snow"}
    history = [*HELLO, {"role": "assistant", "tool_calls": [call]}, result]

    counts = [
        client.chat("smol", messages, tools=tools, options={"num_predict": 1}).prompt_eval_count
        for messages, tools in ((HELLO, []), (HELLO, [weather]), (history, [weather]))
    ]

    assert counts == sorted(set(counts))


def test_a_long_prompt_is_refused_and_a_long_text_to_embed_is_cut(client):
    text = "one two " * CONTEXT
    with pytest.raises(ollama.ResponseError, match=r"context length.*truncate"):
        list(client.generate("smol", text, stream=True))
    with pytest.raises(ollama.ResponseError, match="truncate"):
        client.embed("mini", text, truncate=False)
    assert client.embed("mini", text).prompt_eval_count < len(text.split())


def test_both_routes_give_the_vector_of_openais(gateway, client):
    [expected] = gateway.openai.embeddings.create(model="mini", input="A cat").data
    first, other = client.embed("mini", ["A cat", "A dog"]).embeddings

    assert first == pytest.approx(expected.embedding, abs=1e-3)
    assert client.embeddings("mini", "A cat").embedding == pytest.approx(first, abs=1e-3)
    assert math.dist(first, other) > 0.1


def test_models_are_listed_and_shown(client):
    shown, listed = client.show("smol"), {model.model: model for model in client.list().models}

    smol = listed["smol:latest"]
    assert (smol.details.parameter_size, smol.details.quantization_level) == ("134.52M", "Q8_0")
    assert smol.size == pytest.approx(145e6, rel=0.05)
    assert shown.capabilities[:2] == ["completion", "tools"]
    assert shown.modelinfo["llama.context_length"] == CONTEXT
    assert client.show("mini").capabilities == ["embedding"]
    with pytest.raises(ollama.ResponseError, match="model 'smoll' not found; did you mean `smol`"):
        client.show("smoll")


def test_keep_alive_holds_until_the_model_is_unloaded(client):
    def minutes_left():
        return (loaded(client)["mini:latest"].expires_at - datetime.now(UTC)).total_seconds() / 60

    client.embed("mini", keep_alive="2h")
    client.embed("mini", "A cat")
    assert 115 < minutes_left() <= 120
    client.embed("mini", "A cat", keep_alive=-1)
    assert minutes_left() > 100 * 365 * 24 * 60

    client.embed("mini", "A cat", keep_alive=0)
    eventually(lambda: "mini:latest" not in loaded(client))

    assert client.generate("mini").done_reason == "load"
    assert 10 < minutes_left() <= 15
    assert client.generate("mini", keep_alive=0).done_reason == "unload"
    assert "mini:latest" not in loaded(client)


def test_a_model_is_pulled_from_the_hub_and_deleted(client):
    steps = list(client.pull(f"hf.co/{PULLABLE}", stream=True))

    assert (steps[0].status, steps[-1].status) == ("pulling manifest", "success")
    assert any(step.total and step.completed == step.total for step in steps)
    assert PULLABLE in [model.model for model in client.list().models]
    assert client.show(f"hf.co/{PULLABLE}").details.quantization_level == "Q4_K_M"
    assert client.pull(PULLABLE).status == "success"

    with pytest.raises(ollama.ResponseError, match="not found"):
        client.delete(f"other/{PULLABLE}")
    assert client.delete(f"hf.co/{PULLABLE.lower()}").status == "success"
    assert PULLABLE not in [model.model for model in client.list().models]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("llama3.2:1b", "--models-dir"),
        *((path, "`gearshift pull` on the server") for path in ("/models/a.gguf", "./a/b")),
        ("hf.co/acme/absent", "acme/absent"),
    ],
)
def test_only_what_the_hub_has_is_pulled(client, name, cause):
    with pytest.raises(ollama.ResponseError, match=cause):
        list(client.pull(name, stream=True))


def test_a_configured_model_is_not_deleted(client):
    with pytest.raises(ollama.ResponseError, match="configuration"):
        client.delete("smol:latest")
