import asyncio
from contextlib import aclosing

import pytest
from msgspec import Raw

from engines.errors import ContextOverflow, Fault, Refused
from engines.messages import Delta, EngineMetrics, Usage
from tests.support.asking import ask, chat, completion
from tests.support.wire_server import CUT, DONE, chunk, event

CHAT = "/v1/chat/completions"


@pytest.fixture(params=["127.0.0.1", "localhost"])
def wire(wire, request):
    """The address is reached by `LocalTransport`, and the name by `NetworkTransport`."""
    wire.url = wire.url.replace("127.0.0.1", request.param)
    return wire


async def test_unknown_fields_pass_but_cannot_undo_the_gateways_choices(wire):
    wire.answers()
    meddling = {"model": "x", "stream": False, "stream_options": {}, "lora": [], "n_predict": 1}
    async with wire.client(remote_model="theirs") as instance:
        request = chat("Hi", mirostat=Raw(b"2"), **meddling)
        before = dict(request.body)
        await ask(instance, request)
    assert request.body == before
    assert wire.bodies() == [
        chat("Hi").body
        | {"mirostat": 2, "model": "theirs", "stream": True}
        | {"stream_options": {"include_usage": True}}
    ]


async def test_a_prefix_extends_the_prompt(wire):
    wire.answers()
    wire.routes["/v1/completions"] = [event({"choices": [{"text": "c", "finish_reason": "stop"}]})]
    async with wire.client() as instance:
        await ask(instance, chat(Raw(b'[{"role": "user", "content": "a"}]'), prefix="b"))
        assert (await ask(instance, completion(Raw(b'"a"'), prefix="b"))).text == "c"
        with pytest.raises(Refused, match="token ids"):
            await ask(instance, completion([1], prefix="b"))
    [body] = wire.bodies()
    assert body["messages"][1:] == [{"role": "assistant", "content": "b"}]
    assert (body["continue_final_message"], body["add_generation_prompt"]) == (True, False)
    assert wire.bodies("/v1/completions")[0]["prompt"] == "ab"


async def test_each_token_is_passed_on_at_once_and_closing_hangs_up(wire):
    wire.answers(chunk("Hi"), asyncio.Event())
    async with wire.client() as instance:
        async with aclosing(instance.generate(chat("Hi"))) as events:
            assert await anext(events) == Delta("Hi")
        await wire.hung_up.wait()


async def test_tokens_that_came_with_an_error_are_yielded_before_it(wire):
    wire.answers(chunk("a") + chunk("b") + chunk(finish="abort"))
    async with wire.client() as instance:
        events = instance.generate(chat("Hi"))
        assert [await anext(events), await anext(events)] == [Delta("a"), Delta("b")]
        with pytest.raises(Fault, match="abort"):
            await anext(events)


@pytest.mark.parametrize("ending", [[], [DONE], [CUT], [b'data: {"choi'], [chunk(finish="abort")]])
async def test_a_stream_that_ends_early_is_a_fault(wire, ending):
    wire.answers(chunk("Hi"), *ending)
    async with wire.client() as instance:
        with pytest.raises(Fault):
            await ask(instance, chat("Hi"))


@pytest.mark.parametrize("ending", ["no [DONE]", "no last newline", "never hangs up"])
async def test_a_whole_answer_counts_however_its_stream_ends(wire, ending):
    whole = chunk("Hi", "stop")
    pieces = {"no [DONE]": [whole], "no last newline": [whole.rstrip()]}
    wire.answers(*pieces.get(ending, [whole, DONE, asyncio.Event()]))
    async with wire.client() as instance:
        assert (await ask(instance, chat("Hi"))).text == "Hi"


async def test_a_server_that_cannot_stream_still_answers(wire):
    wire.routes[CHAT] = {
        "choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": 2, "completion_tokens": 1},
    }
    async with wire.client() as instance:
        reply = await ask(instance, chat("Hi"))
    assert (reply.text, reply.usage) == ("Hi", Usage(2, 1))


async def test_connections_are_reused(wire):
    wire.answers()
    async with wire.client() as instance:
        for _ in range(20):
            await ask(instance, chat("Hi"))
    assert len({request.connection for request in wire.requests}) <= 2


async def test_a_connection_closed_as_it_was_taken_is_tried_once_more(wire):
    replies = iter([[CUT], [chunk("Hi", "stop")], [CUT], [CUT]])
    wire.routes[CHAT] = lambda _: next(replies)
    async with wire.client() as instance:
        assert (await ask(instance, chat("Hi"))).text == "Hi"
        with pytest.raises(Fault, match="broke"):
            await ask(instance, chat("Hi"))
    assert len(wire.bodies()) == 4


async def test_proxy_variables_do_not_apply_to_a_local_server(wire, monkeypatch):
    """Were the server its own proxy, it would be sent the key for a proxy too."""
    monkeypatch.setenv("http_proxy", wire.url.replace("//", "//name:word@"))
    monkeypatch.setenv("no_proxy", "")
    async with wire.client():
        assert "Proxy-Authorization" not in wire.requests[0].headers


async def test_max_tokens_is_cut_to_the_room_that_a_strict_server_names(wire):
    def strict(body):
        prompt_tokens = len(body["messages"][0]["content"])
        if prompt_tokens + body["max_tokens"] <= 100:
            return [chunk("Hi", "stop")]
        message = f"maximum context length is 100 tokens ({prompt_tokens} in the messages"
        return 400, {"object": "error", "message": message}

    wire.routes[CHAT] = strict
    async with wire.client() as instance:
        await ask(instance, chat("x" * 70, max_tokens=90))
        with pytest.raises(ContextOverflow) as overflow:
            await ask(instance, chat("x" * 100, max_tokens=90))
    assert [body["max_tokens"] for body in wire.bodies()] == [90, 30, 90]
    assert (overflow.value.prompt_tokens, overflow.value.context) == (100, 100)


async def test_max_tokens_never_exceeds_a_known_context(wire):
    wire.answers()
    async with wire.client(context=100) as instance:
        await ask(instance, chat("Hi", max_tokens=32_000))
    assert wire.bodies()[0]["max_tokens"] == 99


async def test_embeddings_come_in_the_order_of_the_inputs_or_not_at_all(wire):
    data = [{"index": 1, "embedding": [1]}, {"index": 0, "embedding": [0]}]
    wire.routes["/v1/embeddings"] = {"data": data, "usage": {"total_tokens": 2}}
    async with wire.client() as instance:
        made = await instance.embed(["a", "b"])
        assert (made.vectors, made.usage) == ([[0], [1]], Usage(2))
        with pytest.raises(Fault, match="2 of 3"):
            await instance.embed(["a", "b", "c"])


@pytest.mark.parametrize(("unrelated", "expected"), [(-9.0, [0.5, 0.731]), (0.001, [0, 1])])
async def test_logits_are_told_from_probabilities_even_when_they_look_alike(
    wire, unrelated, expected
):
    def score(body):
        scores = [0, 1] if body["query"] == "q" else [unrelated]
        return {"results": [{"index": i, "relevance_score": s} for i, s in enumerate(scores)][::-1]}

    wire.routes["/v1/rerank"] = score
    async with wire.client() as instance:
        for _ in range(2):
            assert (await instance.rerank("q", "ab")).scores == pytest.approx(expected, abs=1e-3)
    assert len(wire.bodies("/v1/rerank")) == 3


async def test_only_a_server_without_metrics_is_not_asked_again(wire):
    pages = iter([(503, "Busy"), "vllm:num_requests_running 2", (404, "No")])
    wire.routes["/metrics"] = lambda _: next(pages)
    async with wire.client() as instance:
        assert [await instance.metrics() for _ in range(4)] == [
            None,
            EngineMetrics(2, 0),
            None,
            None,
        ]
    assert len(wire.bodies("/metrics")) == 3
