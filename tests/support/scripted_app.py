"""The HTTP app over a runtime that plays a script, and notes what it is asked."""

import asyncio
import json

import anthropic
import httpx2
import msgspec
import openai

from engines.messages import Delta, Embeddings, Finish, Ranking, Tokens, Usage
from engines.model_info import Format, ModelInfo
from engines.spec import Feature, Task
from gateway.api.app import create_app
from gateway.config.schema import Config
from gateway.errors import Code, GatewayError
from gateway.runtime.events import EventBus
from gateway.runtime.keys import Keyring
from gateway.runtime.request import Model, Route
from gateway.runtime.response_store import ResponseStore
from gateway.runtime.status import ModelStatus, Status
from gateway.scheduling.types import Reason, Why

ROUTE = Route("solo", Reason(Why.ONLY, "the only variant"))
STOP = Finish("stop", Usage(10, 2, 4))
HELLO = [{"role": "user", "content": "Hello"}]
TASKS = {"m": Task.CHAT, "org/m": Task.CHAT, "emb": Task.EMBEDDING, "rank": Task.RERANK}
INFO = ModelInfo(
    identity="0",
    format=Format.GGUF,
    precision="Q4_K_M",
    architecture="llama",
    task=Task.CHAT,
    trained_context=131072,
    weights_bytes=4_900_000_000,
    parameters=8_030_000_000,
    chat_template="{% for message in messages %}{{ message.content }}{% endfor %}",
)


class ScriptedRuntime:
    """A script holds events, errors to raise, and `asyncio.Event`s to wait for."""

    def __init__(self):
        self.script = [ROUTE, Delta("Hi"), Delta(" there"), STOP]
        self.defaults = {}
        self.features = frozenset(Feature)
        self.info = INFO
        self.token_count = 42
        self.ready = True
        self.asked = []
        self.kept_alive = []
        self.unloaded = []
        self.running = 0
        self.entries = []
        self.events = EventBus()
        self.events.subscribe(self.entries.append)
        self.keys = Keyring(self.events)
        self.responses = ResponseStore(lambda: self.config.limits)
        self.configure()

    def configure(self, **server):
        variants = {"solo": {"engine": "openai", "url": "http://127.0.0.1:9"}}
        models = {name: {"variants": variants} for name in TASKS}
        models["m"]["aliases"] = ["gpt-4o"]
        self.config = Config(server=server, models=models)

    @property
    def job(self):
        return self.asked[-1][0]

    @property
    def generation(self):
        return self.asked[-1][1]

    @property
    def body(self):
        """The last generation's body, as an engine would read it."""
        return json.loads(msgspec.json.encode(self.generation.body))

    async def refresh_models(self):
        pass

    async def model(self, name):
        name = self.config.names.get(name, name)
        if name not in TASKS:
            raise GatewayError(Code.MODEL_NOT_FOUND, "There is no such model.", param="model")
        return Model(
            name=name,
            adapter=None,
            task=TASKS[name],
            defaults=self.defaults,
            features=self.features,
        )

    def model_info(self, name):
        return self.info

    def keep_alive(self, name, seconds):
        self.kept_alive.append((name, seconds))

    async def unload(self, name, variant):
        self.unloaded.append(name)

    async def status_in_slices(self):
        return self.status()

    def status(self):
        models = [
            ModelStatus(
                name=name,
                aliases=["gpt-4o"] if name == "m" else [],
                adapters=[],
                task=task,
                context=4096,
                features=sorted(self.features),
                queued=0,
                variants=[],
            )
            for name, task in TASKS.items()
        ]
        return Status(
            version="1", uptime_seconds=1, ready=self.ready, problems=[], devices=[], models=models
        )

    async def stream(self, job, generation, emit):
        self.asked.append((job, generation))
        self.running += 1
        try:
            for step in self.script(job) if callable(self.script) else self.script:
                match step:
                    case Exception():
                        raise step
                    case asyncio.Event():
                        await step.wait()
                    case Finish():
                        return step
                    case _:
                        await emit(step)
        finally:
            self.running -= 1

    async def complete(self, job, generation):
        events = []

        async def collect(event):
            if isinstance(event, Route):
                events.clear()
            events.append(event)

        finish = await self.stream(job, generation, collect)
        return events[0], events[1:], finish

    async def embed(self, job, inputs):
        self.asked.append((job, inputs))
        return ROUTE, Embeddings([[3.0, 4.0, float(len(each))] for each in inputs], Usage(7))

    async def rerank(self, job, query, documents):
        self.asked.append((job, documents))
        return ROUTE, Ranking([1 / (1 + len(document)) for document in documents], Usage(9))

    async def tokenize(self, job, asked, literal):
        self.asked.append((job, asked.request))
        return ROUTE, Tokens([7, 8], {7: b"a", 8: b"\xc3"}, 4096)

    async def detokenize(self, job, ids):
        self.asked.append((job, ids))
        return ROUTE, "ab"

    async def count_tokens(self, job, generation):
        self.asked.append((job, generation))
        return ROUTE, self.token_count


class Scripted:
    """The SDK clients check every reply against their own types."""

    def __init__(self):
        self.runtime = ScriptedRuntime()
        self.app = create_app(self.runtime)
        transport = httpx2.ASGITransport(self.app)
        self.http = httpx2.AsyncClient(transport=transport, base_url="http://127.0.0.1")
        strict = {"api_key": "-", "http_client": self.http, "max_retries": 0}
        strict["_strict_response_validation"] = True
        self.openai = openai.AsyncOpenAI(base_url="http://127.0.0.1/v1", **strict)
        self.anthropic = anthropic.AsyncAnthropic(base_url="http://127.0.0.1", **strict)

    async def post(self, path, headers=None, **fields):
        return await self.http.post(f"/v1/{path}", json={"model": "m", **fields}, headers=headers)

    async def chat(self, **fields):
        return await self.post("chat/completions", **{"messages": HELLO, **fields})


def events(response):
    """The JSON of each server-sent event, and "[DONE]" as itself."""
    lines = [line[6:] for line in response.text.split("\n") if line.startswith("data: ")]
    return [line if line == "[DONE]" else json.loads(line) for line in lines]


def refused_field(response):
    assert response.status_code == 400, response.text
    error = response.json()["error"]
    assert error["code"] == "invalid_request"
    assert error["param"] in error["message"]
    return error["param"]


def ollama_refusal(response):
    assert response.status_code == 400, response.text
    return response.json()["error"]


def ignored(response):
    assert response.is_success, response.text
    return response.headers.get_list("x-gearshift-ignored", split_commas=True)
