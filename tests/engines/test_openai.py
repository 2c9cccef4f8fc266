import asyncio

import pytest

from engines.errors import Fault, Refused, StartFailed, Unenforceable
from engines.http import remote
from engines.messages import EngineMetrics, GrammarConstraint, SchemaConstraint
from gateway.config.errors import ConfigError
from tests.support.asking import ask, chat
from tests.support.launching import spec_of
from tests.support.wire_server import chunk


@pytest.mark.parametrize("path", ["", "/", "/v1", "/v1/"])
async def test_the_url_may_be_written_with_or_without_v1(wire, path):
    wire.answers()
    async with wire.client(url=wire.url + path) as instance:
        assert (await ask(instance, chat("Hi"))).text == "Hi"


@pytest.mark.parametrize("url", ["localhost:11434", "ftp://x/v1", "http://", "http://a:b@x/v1"])
def test_a_bad_url_is_an_error_in_the_configuration(url):
    with pytest.raises(ConfigError, match="url"):
        spec_of({"engine": "openai", "url": url})


async def test_its_key_is_sent_and_never_quoted(wire):
    wire.routes["/v1/chat/completions"] = (401, {"error": "Wrong key sesame"})
    async with wire.client(api_key="sesame\n") as instance:
        with pytest.raises(Fault, match=r"Wrong key \*\*\*"):
            await ask(instance, chat("Hi"))
    assert {request.headers["Authorization"] for request in wire.requests} == {"Bearer sesame"}


@pytest.mark.parametrize(("status", "advice"), [(401, "api_key"), (404, "ends in /v1")])
async def test_a_failed_connection_names_the_setting_to_check(wire, status, advice):
    wire.routes["/v1/models"] = (status, "No")
    with pytest.raises(StartFailed, match=advice):
        async with wire.client():
            pass


async def test_it_outlasts_a_hiccup_and_notices_an_outage(wire, monkeypatch):
    monkeypatch.setattr(remote, "CHECK_SECONDS", 0.01)
    async with wire.client() as instance:
        replies, recovered = iter([(500, "No"), {"data": []}] * 2), asyncio.Event()
        wire.routes["/v1/models"] = lambda _: next(replies, None) or recovered.set() or {"data": []}
        waiting = asyncio.create_task(instance.wait())
        await recovered.wait()
        assert not waiting.done()
        await wire.runner.sites.pop().stop()
        await wire.runner.server.shutdown(0.01)
        assert "Cannot connect" in await waiting
    with pytest.raises(StartFailed, match="Cannot connect"):
        async with wire.client():
            pass


async def test_a_field_of_ours_that_a_strict_server_does_not_know_is_dropped(wire):
    def strict(body):
        unknown = [name for name in ("top_k", "chat_template_kwargs", "mirostat") if name in body]
        refusal = {"error": {"message": f"Unrecognized request argument supplied: {unknown[:1]}"}}
        return (400, refusal) if unknown else [chunk("Hi", "stop")]

    wire.routes["/v1/chat/completions"] = strict
    async with wire.client() as instance:
        for _ in range(2):
            await ask(instance, chat("Hi", top_k=20, chat_template_kwargs={}))
        assert len(wire.bodies()) == 4
        with pytest.raises(Refused, match="mirostat"):
            await ask(instance, chat("Hi", mirostat=2))


async def test_a_remote_vllm_gives_its_context_and_the_names_of_its_models(wire):
    wire.routes["/v1/models"] = {"data": [{"id": "big", "owned_by": "vllm", "max_model_len": 99}]}
    async with wire.client(remote_model="big", context=200) as instance:
        assert instance.loaded.context == 99
    with pytest.raises(StartFailed, match=r"no model `m`.*remote_model.*big"):
        async with wire.client():
            pass


async def test_polling_does_not_wake_a_sleeping_llama_server(wire):
    wire.routes["/v1/models"] = {"data": [{"id": "x.gguf", "owned_by": "llamacpp"}]}
    wire.routes["/metrics"] = "llamacpp:requests_processing 1"
    wire.routes["/props"] = {"is_sleeping": True}
    async with wire.client() as instance:
        assert await instance.metrics() == EngineMetrics(0, 0)
        assert wire.bodies("/metrics") == []
        wire.routes["/props"] = {"is_sleeping": False}
        assert await instance.metrics() == EngineMetrics(1, 0)


async def test_an_unknown_server_gets_a_schema_as_the_client_sent_it(wire):
    wire.answers()
    schema = {"not": {"type": "null"}}
    async with wire.client() as instance:
        await ask(instance, chat("Hi", constraint=SchemaConstraint(schema, envelope={"name": "x"})))
        await ask(instance, chat("Hi", constraint=SchemaConstraint({"type": "object"})))
    assert [body["response_format"] for body in wire.bodies()] == [
        {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}},
        {"type": "json_object"},
    ]


async def test_it_gets_a_grammar_only_once_it_has_kept_to_one(wire):
    request = chat("Hi", constraint=GrammarConstraint('root ::= "a"'))
    wire.answers()
    async with wire.client() as instance:
        with pytest.raises(Unenforceable, match="`grammar`"):
            await ask(instance, request)
    wire.routes["/v1/chat/completions"] = lambda body: [chunk(body["grammar"][10:-1], "stop")]
    async with wire.client() as instance:
        await ask(instance, request)
    assert "[a]" in wire.bodies()[-1]["grammar"]


@pytest.mark.parametrize(
    ("version", "field"), [("0.10.2", "guided_grammar"), ("0.11.0", "structured_outputs")]
)
async def test_vllm_gets_a_grammar_in_its_releases_field(wire, version, field):
    wire.routes["/v1/models"] = {"data": [{"id": "m", "owned_by": "vllm"}]}
    wire.routes["/version"] = {"version": version}
    wire.answers()
    async with wire.client() as instance:
        await ask(instance, chat("Hi", constraint=SchemaConstraint({"type": "null"})))
    assert "root ::=" in str(wire.bodies()[-1][field])
