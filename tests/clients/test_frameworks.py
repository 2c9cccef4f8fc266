"""Each framework holds a conversation of two turns with a tool, the second of them streamed."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support import frameworks, real
from tests.support.gateway import one_model, running_gateway

pytestmark = pytest.mark.full

WEATHER = {"Paris": "sunny", "Oslo": "snowing"}
QUESTIONS = [f"What is the weather in {city}?" for city in WEATHER]
TASK = json.dumps([*QUESTIONS, WEATHER])
WAYS = [
    *(("langchain", way) for way in ("chat", "responses", "messages", "ollama")),
    *(("agents_sdk", way) for way in ("input_list", "previous_response_id", "output_type")),
    *(("ai_sdk", way) for way in ("responses", "unstored", "chat", "messages")),
]


def call(city):
    return {"name": "get_weather", "arguments": {"city": city}}


def with_examples(template):
    """SmolLM2 was never taught to call tools, but it copies what its template shows it."""
    turns = ""
    for city, weather in {"Rome": "raining", "Lima": "foggy", "Cairo": "hot"}.items():
        for role, text in [
            ("user", f"What is the weather in {city}?"),
            ("assistant", f"<tool_call>\n{json.dumps(call(city))}\n</tool_call>"),
            ("user", f"<tool_response>\n{weather}\n</tool_response>"),
            ("assistant", json.dumps({"weather": weather})),
        ]:
            turns += f"<|im_start|>{role}\n{text}<|im_end|>\n"
    history = "{%- for message in messages %}"
    assert template.count(history) == 1
    return template.replace(history, "{{- " + json.dumps(turns) + " }}" + history)


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateway")
    (template := folder / "chat.jinja").write_text(with_examples(real.tool_template().read_text()))
    chat = real.llamacpp_variant(chat_template=str(template), slots=1, preload=True)
    embedding = real.llamacpp_variant(weights=str(real.minilm_gguf()), context=None)
    models = {
        "m": {"variants": {"chat": chat}, "defaults": {"temperature": 0}},
        "emb": {"variants": {"embedding": embedding}},
    }
    with running_gateway(folder, {"models": models}) as gateway:
        gateway.wait_until_ready("chat")
        yield gateway


@pytest.mark.parametrize(("framework", "way"), WAYS)
def test_a_conversation_on_llamacpp(gateway, framework, way, tmp_path):
    result = frameworks.run(framework, gateway.url, tmp_path, TASK, way)

    assert result["calls"] == list(WEATHER)
    for answer, weather in zip(result["answers"], WEATHER.values(), strict=True):
        assert weather in answer


class ReasoningEngine(BaseHTTPRequestHandler):
    """A simulated model that reasons before each call, as SmolLM2 cannot."""

    def do_GET(self):
        self.reply({"data": [{"id": "m"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.messages = *_, last = body["messages"]
        if last["role"] == "tool":
            message = {"content": last["content"]}
        else:
            city = last["content"].removesuffix("?").split()[-1]
            message = {"reasoning": f"Look up {city}.", "tool_calls": [{"function": call(city)}]}
        self.reply({"choices": [{"message": message, "finish_reason": "stop"}]})

    def reply(self, body):
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


@pytest.fixture(scope="module")
def reasoning(tmp_path_factory):
    """A gateway, and its engine."""
    with ThreadingHTTPServer(("127.0.0.1", 0), ReasoningEngine) as engine:
        threading.Thread(target=engine.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{engine.server_port}/v1"
        config = one_model(simulated={"engine": "openai", "url": url})
        with running_gateway(tmp_path_factory.mktemp("gateway"), config) as gateway:
            yield gateway, engine
        engine.shutdown()


@pytest.mark.parametrize(
    ("framework", "way"), [each for each in WAYS if each[1] not in ("chat", "output_type")]
)
def test_the_engine_gets_the_whole_history_back_with_its_reasoning(
    reasoning, framework, way, tmp_path
):
    gateway, engine = reasoning
    result = frameworks.run(framework, gateway.url, tmp_path, TASK, way)

    assert result["answers"] == list(WEATHER.values())
    assert [(m["role"], m.get("reasoning") or m["content"]) for m in engine.messages] == [
        ("user", QUESTIONS[0]),
        ("assistant", "Look up Paris."),
        ("tool", "sunny"),
        ("assistant", "sunny"),
        ("user", QUESTIONS[1]),
        ("assistant", "Look up Oslo."),
        ("tool", "snowing"),
    ]


def test_langchains_token_ids_are_refused_and_its_texts_are_embedded(gateway, tmp_path):
    result = frameworks.run("langchain", gateway.url, tmp_path, TASK, "embeddings")

    assert "check_embedding_ctx_length=False" in result["default"]
    [expected] = gateway.openai.embeddings.create(model="emb", input=QUESTIONS[0]).data
    assert result["text"] == pytest.approx(expected.embedding, abs=1e-4)
