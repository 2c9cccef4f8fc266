"""Large requests get the answers that small ones do, off the event loop, at their true size."""

import asyncio
import base64
import gc
import json
import struct
import threading
import tracemalloc

import pytest

from engines import offload, offload_child
from engines.constraints.checked import checked
from engines.errors import Refused
from engines.messages import Delta, Embeddings, Finish, Generation, Logprob, SchemaConstraint, Usage
from gateway.api import embeddings
from gateway.api.chat import request as chat_request
from gateway.api.validation import Arriving
from tests.support.scripted_app import HELLO, ROUTE, events, refused_field

LARGE = "word " * (offload.LARGE_BYTES // 4)
MANY = offload.MANY_VALUES + 1
SCHEMA = {"properties": {f"field_{at}": {"type": "string"} for at in range(100)}}


@pytest.fixture
def translated_in(monkeypatch):
    """The threads that chats have been translated in."""
    threads, read_sampling = [], chat_request.read_sampling

    def noting(*args):
        threads.append(threading.current_thread())
        return read_sampling(*args)

    monkeypatch.setattr(chat_request, "read_sampling", noting)
    return threads


def alone(request):
    """A server gives each request a task, and so a context, of its own."""
    return asyncio.create_task(request)


async def test_only_a_large_request_leaves_the_loop(api, translated_in):
    for text in (LARGE, "Hi"):
        reply = await alone(api.chat(messages=[{"role": "user", "content": text}]))
        assert reply.json()["choices"][0]["message"]["content"] == "Hi there"
        assert api.runtime.body["messages"][0]["content"] == text
    assert [thread is threading.main_thread() for thread in translated_in] == [False, True]
    assert Arriving.total_bytes == 0


async def test_so_does_a_small_one_that_refers_to_a_large_history(api, translated_in):
    first = (await alone(api.post("responses", input=LARGE))).json()
    await alone(api.post("responses", input="More", previous_response_id=first["id"]))
    assert [each["content"] for each in api.runtime.body["messages"]] == [LARGE, "Hi there", "More"]
    assert threading.main_thread() not in translated_in


async def test_a_great_many_values_are_read_by_a_child_with_the_same_results(api, caplog):
    biases = {str(token): 1.5 for token in range(MANY)}
    assert (await api.chat(logit_bias=biases)).is_success
    assert api.runtime.body["logit_bias"] == biases
    assert refused_field(await api.chat(extra=[1] * MANY, temperature=3)) == "temperature"
    unclosed = await api.http.post("/v1/completions", content=b'{"prompt": [' + b"1," * MANY)
    assert "not valid JSON" in unclosed.text
    assert offload_child.child._process and not caplog.records


async def test_without_the_child_the_request_is_served_all_the_same(api, monkeypatch, caplog):
    offload_child.child.stop()
    monkeypatch.setattr("sys.executable", "/nowhere/python")
    assert (await api.post("completions", prompt=[1] * MANY)).is_success
    assert "child process failed" in caplog.text


async def test_cancelled_work_ends_before_its_caller_goes_on():
    begun, release, ended = threading.Event(), threading.Event(), []
    task = asyncio.create_task(offload.offload(lambda: (begun.set(), ended.append(release.wait()))))
    await asyncio.to_thread(begun.wait)
    task.cancel()
    asyncio.get_running_loop().call_later(0.01, release.set)
    with pytest.raises(asyncio.CancelledError):
        await task
    assert ended


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("chat/completions", {"messages": HELLO, "logit_bias": dict.fromkeys(range(9000), 1.5)}),
        ("chat/completions", {"messages": [{"role": "user", "content": LARGE}]}),
        ("chat/completions", {"messages": HELLO, "chat_template_kwargs": {"a": [[]] * 9000}}),
        ("completions", {"prompt": [12345] * 20_000}),
        ("completions", {"prompt": LARGE + "😀"}),
        ("responses", {"input": [{"role": "user", "content": "Hi"}] * 2000}),
        ("messages", {"messages": HELLO, "max_tokens": 1, "system": LARGE + "😀"}),
        (
            "messages",
            {
                "messages": HELLO,
                "max_tokens": 1,
                "tools": [{"name": f"t{at}", "input_schema": SCHEMA} for at in range(50)],
            },
        ),
    ],
    ids=["logit_bias", "text", "variables", "ids", "emoji", "items", "system", "tools"],
)
async def test_a_request_is_charged_the_memory_that_it_holds(api, path, fields):
    body = json.dumps({"model": "m", **fields}).encode()
    await alone(api.http.post(f"/v1/{path}", content=body))  # fills the caches
    api.runtime.script = [gate := asyncio.Event(), *api.runtime.script]

    async def pieces():
        yield body

    gc.collect()
    tracemalloc.start()
    asked = alone(api.http.post(f"/v1/{path}", content=pieces()))
    while not (api.runtime.running or asked.done()):  # noqa: ASYNC110
        await asyncio.sleep(0.005)
    held_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    gate.set()
    assert (await asked).is_success
    # msgspec reserves up to half as much again as it writes, which is traced and never touched.
    assert 0.75 < api.runtime.job.size_bytes / held_bytes < 1.6


@pytest.mark.parametrize("encoding", ["float", "base64"])
async def test_a_large_batch_is_sent_as_it_is_encoded(api, monkeypatch, encoding):
    async def embed(job, inputs):
        return ROUTE, Embeddings([[float(text), 0.5] for text in inputs], Usage(7))

    monkeypatch.setattr(embeddings, "_RUN_VALUES", 6)
    api.runtime.embed, texts = embed, list("0123456789")
    reply = await api.post("embeddings", model="emb", input=texts, encoding_format=encoding)

    assert "content-length" not in reply.headers
    assert reply.json()["usage"]["prompt_tokens"] == 7
    for index, (text, item) in enumerate(zip(texts, reply.json()["data"], strict=True)):
        vector = item["embedding"]
        vector = vector if encoding == "float" else struct.unpack("<2f", base64.b64decode(vector))
        assert (item["index"], *vector) == (index, float(text), 0.5)


async def test_a_long_answer_keeps_every_logprob_in_order(api):
    tokens = [str(number) for number in range(1000)]
    deltas = [Delta(token, logprobs=(Logprob(token, -1.0),)) for token in tokens]
    api.runtime.script = [ROUTE, *deltas, Finish("stop", Usage(1, 1000))]
    [choice] = (await api.chat(logprobs=True)).json()["choices"]
    assert [each["token"] for each in choice["logprobs"]["content"]] == tokens


async def test_an_event_of_several_megabytes_arrives_whole_and_in_order(api):
    streamed = events(await api.post("responses", input="Hi", instructions=8 * LARGE, stream=True))
    assert [event["sequence_number"] for event in streamed] == list(range(len(streamed)))
    assert streamed[-1]["response"]["instructions"] == 8 * LARGE


async def test_a_large_schema_is_checked_by_the_child():
    async def generate(request):
        yield Delta('{"field_0": 1}')
        yield Finish("stop")

    schema = SCHEMA | {"description": LARGE}
    request = Generation("chat", {}, constraint=SchemaConstraint(schema))
    offload.large_bytes.set(len(LARGE))
    with pytest.raises(Refused, match="field_0"):
        _ = [event async for event in checked(generate, request, lambda: None)]


async def test_a_small_request_is_charged_for_the_history_that_it_refers_to(api):
    history = LARGE[: offload.LARGE_BYTES // 2]
    first = (await alone(api.post("responses", input=history))).json()
    await alone(api.post("responses", input="More", previous_response_id=first["id"]))
    assert api.runtime.job.size_bytes > 2 * len(history)
