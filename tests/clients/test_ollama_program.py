"""A real Ollama: its server as the reference for replies, and its command as a client."""

import json
import subprocess

import httpx
import pytest

from tests.support import real
from tests.support.ollama import environment, gateway_like_ollama, program, running_ollama

pytestmark = pytest.mark.full

CONTEXT = 512
REPOSITORY = "acme/for-the-command-GGUF"
PULLABLE = f"{REPOSITORY}:Q4_K_M"
SMOL = {"model": "smol", "options": {"temperature": 0, "num_predict": 3}}
HELLO = [{"role": "user", "content": "Say hello."}]
CHAT, PROMPT = SMOL | {"messages": HELLO}, SMOL | {"prompt": "Say hello."}
WHOLE = {"stream": False}
LONG = "one two " * CONTEXT
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"type": "function", "function": {"name": "weather", "parameters": CITY}}

REQUESTS = {
    "version": ("GET version", None),
    "tags": ("GET tags", None),
    "load by chat": ("POST chat", {"model": "smol"}),
    "load by generate": ("POST generate", {"model": "smol:latest", "keep_alive": "10m"}),
    "chat": ("POST chat", CHAT),
    "whole chat": ("POST chat", CHAT | WHOLE),
    "logprobs": ("POST chat", CHAT | {"logprobs": True}),
    "top logprobs": ("POST chat", CHAT | WHOLE | {"logprobs": True, "top_logprobs": 2}),
    "tools offered": ("POST chat", CHAT | WHOLE | {"tools": [TOOL], "think": False}),
    "json": ("POST chat", CHAT | WHOLE | {"format": "json"}),
    "generate": ("POST generate", PROMPT),
    "whole generate": ("POST generate", PROMPT | WHOLE | {"system": "Be brief."}),
    "raw": ("POST generate", PROMPT | {"prompt": "1, 2,", "raw": True, "logprobs": True}),
    "template": ("POST generate", PROMPT | WHOLE | {"template": "Q: {{ .Prompt }} A:"}),
    "embed": ("POST embed", {"model": "mini", "input": ["A cat", ""], "dimensions": 8}),
    "embed and cut": ("POST embed", {"model": "mini", "input": LONG}),
    "embed nothing": ("POST embed", {"model": "mini", "input": []}),
    "embeddings": ("POST embeddings", {"model": "mini", "prompt": "A cat"}),
    "embeddings of nothing": ("POST embeddings", {"model": "mini"}),
    "ps": ("GET ps", None),
    "unload by chat": ("POST chat", {"model": "smol", "keep_alive": 0}),
    "unload by generate": ("POST generate", {"model": "mini", "keep_alive": "0s"}),
    "unknown model": ("POST chat", CHAT | {"model": "absent"}),
    "show unknown": ("POST show", {"model": "absent"}),
    "show nothing": ("POST show", {}),
    "delete unknown": ("DELETE delete", {"model": "absent"}),
    "wrong task": ("POST chat", CHAT | {"model": "mini"}),
    "wrong type": ("POST chat", CHAT | {"messages": "Hi"}),
    "bad keep_alive": ("POST chat", CHAT | {"keep_alive": "soon"}),
    "bad think": ("POST chat", CHAT | {"think": "hard"}),
    "raw with system": ("POST generate", PROMPT | {"raw": True, "system": "Be brief."}),
    "too long to embed": ("POST embed", {"model": "mini", "input": LONG, "truncate": False}),
}


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with gateway_like_ollama(tmp_path_factory.mktemp("gateway"), CONTEXT, REPOSITORY) as gateway:
        yield gateway


@pytest.fixture(scope="module")
def both(gateway, tmp_path_factory):
    """Sends a request to the gateway and to Ollama, with no content type, as `curl -d` may."""
    models = {"smol": real.smol_gguf(), "mini": real.minilm_gguf()}
    with (
        running_ollama(tmp_path_factory.mktemp("ollama"), CONTEXT, **models) as url,
        httpx.Client(base_url=url, timeout=280, trust_env=False) as reference,
    ):

        def both(route, body):
            method, name = route.split()
            content = None if body is None else json.dumps(body)
            servers = (gateway.http, reference)
            return [each.request(method, f"/api/{name}", content=content) for each in servers]

        yield both


def shape(value, name=""):
    """Its fields and their types. A list is the shapes in it, and a few fields keep their value."""
    if name in ("role", "done", "done_reason", "version"):
        return value
    if isinstance(value, dict):
        return {key: shape(each, key) for key, each in sorted(value.items())}
    if isinstance(value, list):
        return sorted({str(shape(each)) for each in value})
    return type(value).__name__


def outline(response):
    lines = [json.loads(line) for line in response.text.splitlines()]
    return response.status_code, response.headers["content-type"].split(";")[0], shape(lines)


@pytest.mark.parametrize("case", REQUESTS)
def test_a_reply_has_the_shape_of_ollamas(both, case):
    if case == "ps":
        both(*REQUESTS["load by chat"])
    ours, theirs = both(*REQUESTS[case])
    assert outline(ours) == outline(theirs)


@pytest.mark.parametrize("stream", [True, False])
def test_a_call_has_the_shape_of_ollamas(both, stream):
    """SmolLM2 was never taught to call tools, but it copies the calls in its history."""
    messages = []
    for city in ("Rome", "Lima", "Cairo", "Oslo"):
        call = {"function": {"name": "weather", "arguments": {"city": city}}}
        messages += [
            {"role": "user", "content": f"Weather in {city}?"},
            {"role": "assistant", "tool_calls": [call]},
        ]
    options = {"temperature": 0, "repeat_penalty": 1, "num_predict": 40}
    asked = {"messages": messages[:-1], "tools": [TOOL], "options": options, "stream": stream}

    ours, theirs = both("POST chat", SMOL | asked)

    assert '"arguments":{"city":"Oslo"}' in ours.text
    assert outline(ours) == outline(theirs)


@pytest.mark.parametrize("model", ["smol", "mini"])
def test_a_model_is_shown_as_ollama_shows_it(both, model):
    ours, theirs = (each.json() for each in both("POST show", {"model": model}))

    assert ours.keys() == theirs.keys() - {"tensors"}
    assert ours["details"] == theirs["details"] | {"parent_model": ""}
    assert ours["capabilities"][0] == theirs["capabilities"][0]
    for key, value in ours["model_info"].items():
        if not key.endswith(("context_length", "basename", "vocab_size")):
            assert value == theirs["model_info"][key], key


def test_a_raw_prompt_and_a_text_to_embed_give_ollamas_results(both):
    counting = SMOL | WHOLE | {"prompt": "1, 2, 3, 4,", "raw": True}
    counting["options"] = SMOL["options"] | {"repeat_penalty": 1}  # Its default is 1.1.
    ours, theirs = (each.json() for each in both("POST generate", counting))
    for field in ("response", "prompt_eval_count", "eval_count"):
        assert ours[field] == theirs[field]

    ours, theirs = (each.json() for each in both("POST embed", {"model": "mini", "input": "A cat"}))
    assert ours["embeddings"][0] == pytest.approx(theirs["embeddings"][0], abs=0.01)


@pytest.fixture
def ollama(gateway, tmp_path):
    """Runs the command against the gateway. Gives what it printed, and if it fails, its error."""

    def ollama(*args, given="", fails=False):
        env = environment(tmp_path, gateway.url)
        done = subprocess.run(
            [program(), *args], cwd=tmp_path, env=env, input=given, capture_output=True, text=True
        )
        assert bool(done.returncode) is fails, done.stderr
        return done.stderr if fails or "--verbose" in args else done.stdout

    return ollama


def test_the_command_lists_shows_runs_and_stops(ollama):
    assert "smol:latest" in ollama("list")
    shown = [line.split() for line in ollama("show", "smol").splitlines()]
    assert ["context", "length", str(CONTEXT)] in shown
    assert ["tools"] in shown

    ollama("stop", "mini")
    question = "What is the capital of France?"
    assert "Paris" in ollama("run", "smol", "--keepalive", "3h", "In one word.", given=question)
    _, row = ollama("ps").splitlines()
    assert row.startswith("smol:latest")
    assert row.split()[4:] == ["100%", "CPU", str(CONTEXT), "3", "hours", "from", "now"]

    ollama("stop", "smol")
    assert "smol" not in ollama("ps")
    assert len(json.loads(ollama("run", "mini", "A cat"))) == 384


def test_the_command_pulls_and_removes(ollama):
    ollama("pull", f"hf.co/{PULLABLE}")
    assert PULLABLE in ollama("list")
    ollama("rm", f"hf.co/{PULLABLE}")
    assert PULLABLE not in ollama("list")


def test_the_command_prints_what_to_do_instead(ollama, tmp_path):
    (tmp_path / "Modelfile").write_text("FROM smol\nSYSTEM Be brief.\n")
    assert "--models-dir" in ollama("run", "llama3.2", "Hi", fails=True)
    assert "preset" in ollama("create", "brief", fails=True)
    assert "alias" in ollama("cp", "smol", "other", fails=True)
