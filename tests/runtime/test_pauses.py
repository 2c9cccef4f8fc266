"""Pauses, in a runtime whose engine has one slot, which an urgent request wants."""

import asyncio
from contextlib import AsyncExitStack

import httpx
import pytest
from msgspec.structs import replace

from engines.messages import Delta, SchemaConstraint, Usage
from gateway.api.app import create_app
from gateway.config.load import parse_config
from gateway.errors import GatewayError
from gateway.runtime import pauses
from gateway.runtime import runtime as runtime_module
from gateway.runtime.events import Paused, Resumed
from gateway.runtime.request import Job
from gateway.runtime.runtime import Runtime
from gateway.scheduling import preemption
from gateway.scheduling.types import Priority
from tests.support.asking import chat
from tests.support.gateway import one_model
from tests.support.scripted_app import HELLO
from tests.support.wire_server import CUT, DONE, chunk, event

URGENT = "It is urgent."
CALL = [{"index": 0, "id": "c", "function": {"name": "f", "arguments": "{}"}}]


def silence():
    return asyncio.Event()


def ending(prompt_tokens=9, completion_tokens=1, reason="stop"):
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
    return [chunk("", reason), event({"choices": [], "usage": usage}), DONE]


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


class Scene:
    """The engine gives the low-priority request each of `replies` in turn."""

    def __init__(self, wire, runtime):
        self.runtime = runtime
        self.replies, self.asked, self.events, self.deltas = [], [], [], []
        self.flowing = asyncio.Event()
        self.flowing.set()
        wire.routes["/v1/chat/completions"] = self._reply
        runtime.events.subscribe(self.events.append)

    def _reply(self, body):
        if body["messages"][0]["content"] == URGENT:
            return [chunk("Done"), *ending()]
        self.asked.append(body)
        return self.replies.pop(0)

    async def job(self, priority=Priority.LOW, **fields):
        model = await self.runtime.model("m")
        return Job(id="1", model=model, size_bytes=2, prompt_tokens=1, priority=priority, **fields)

    async def stream(self, request, *replies, **fields):
        async def emit(event):
            if isinstance(event, Delta):
                self.deltas.append(event)
                await self.flowing.wait()

        return await self.begin(
            self.runtime.stream(await self.job(**fields), request, emit), replies
        )

    async def begin(self, answering, replies):
        self.replies += replies
        task = asyncio.create_task(answering)
        await until(lambda: self.asked)
        await asyncio.sleep(0.03)
        return task

    async def urgent(self):
        return await self.runtime.complete(await self.job(Priority.HIGH), chat(URGENT))

    def seen(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    @property
    def text(self):
        return "".join(delta.text for delta in self.deltas)


@pytest.fixture
async def scene(wire, monkeypatch):
    monkeypatch.setattr(runtime_module, "TICK_SECONDS", 0.005)
    monkeypatch.setattr(pauses, "WORD_SECONDS", 0.01)
    monkeypatch.setattr(preemption, "MAX_URGENT_SECONDS", 0)
    monkeypatch.setattr(preemption, "PREEMPT_AGAIN_SECONDS", 0)
    async with AsyncExitStack() as stack:

        async def start(server=None, continuation=True, variants=None):
            variant = {"engine": "openai", "url": f"{wire.url}/v1", "slots": 1}
            variant["supports"] = {"continuation": continuation}
            variants = {name: variant | own for name, own in (variants or {"only": {}}).items()}
            config = parse_config(one_model(server=server, **variants), "test")
            return Scene(wire, await stack.enter_async_context(Runtime(config)))

        yield start


async def test_an_answer_goes_on_from_its_reasoning_and_its_text(scene):
    scene = await scene()
    answer = await scene.stream(
        chat("Hi", max_tokens=10),
        [chunk(reasoning="So"), chunk(reasoning=" then"), silence()],
        [chunk(reasoning=" yes"), chunk("One"), silence()],
        [chunk(" two"), *ending(prompt_tokens=13)],
    )
    await scene.urgent()
    await until(lambda: scene.text)
    await scene.urgent()

    assert (await answer).usage == Usage(9, 5, 0, 3)
    assert ("".join(d.reasoning for d in scene.deltas), scene.text) == ("So then yes", "One two")
    assert [(body["messages"][-1], body["max_tokens"]) for body in scene.asked[1:]] == [
        ({"role": "assistant", "content": "", "reasoning_content": "So then"}, 8),
        ({"role": "assistant", "content": "One", "reasoning_content": "So then yes"}, 6),
    ]
    assert [each.output_tokens for each in scene.seen(Paused)] == [2, 4]
    assert len(scene.seen(Resumed)) == 2


async def test_reasoning_goes_on_after_a_fault_too(scene):
    scene = await scene()
    first, second = [chunk(reasoning="So"), CUT], [chunk("Yes"), *ending()]
    await (await scene.stream(chat("Hi"), first, second))
    assert scene.asked[1]["messages"][-1]["reasoning_content"] == "So" and scene.text == "Yes"


async def test_a_pause_waits_for_the_end_of_a_word(scene, monkeypatch):
    scene, more = await scene(), asyncio.Event()
    monkeypatch.setattr(pauses, "WORD_SECONDS", 60)
    first = [chunk("Ray"), more, chunk("leigh"), chunk(" was"), silence()]
    answer = await scene.stream(chat("Hi"), first, [chunk(" is"), *ending()])
    urgent = asyncio.create_task(scene.urgent())
    await asyncio.sleep(0.1)
    more.set()
    await asyncio.gather(urgent, answer)
    assert scene.text == "Rayleigh is"


async def test_a_pause_does_not_come_after_white_space_which_a_template_may_trim(
    scene, monkeypatch
):
    scene, more = await scene(), asyncio.Event()
    monkeypatch.setattr(pauses, "WORD_SECONDS", 60)
    first = [chunk("if x:\n"), more, chunk("   "), chunk(" return"), chunk(" 1"), silence()]
    answer = await scene.stream(chat("Hi"), first, [chunk(" 2"), *ending()])
    urgent = asyncio.create_task(scene.urgent())
    await asyncio.sleep(0.1)
    more.set()
    await asyncio.gather(urgent, answer)
    assert scene.asked[1]["messages"][-1]["content"] == "if x:\n    return"


async def test_a_pause_does_not_split_a_character_from_its_logprobs(scene):
    def token(text, byte):
        logprobs = {"content": [{"token": "", "logprob": -1, "bytes": [byte]}]}
        return event({"choices": [{"delta": {"content": text}, "logprobs": logprobs}]})

    scene, more = await scene(), asyncio.Event()
    first = [token("a", 97), token("", 0xC3), more, token("é", 0xA9), token("b", 98), silence()]
    answer = await scene.stream(chat("Hi", logprobs=True), first, [token("b", 98), *ending()])
    urgent = asyncio.create_task(scene.urgent())
    await asyncio.sleep(0.1)
    more.set()
    await asyncio.gather(urgent, answer)
    spelt = bytes(byte for d in scene.deltas for each in d.logprobs for byte in each.bytes)
    assert spelt.decode() == scene.text == "aéb"


async def test_a_request_that_is_still_being_read_is_sent_again_whole(scene):
    scene = await scene()
    answer = await scene.stream(chat("Hi"), [silence()], [chunk("Hello"), *ending()])
    await scene.urgent()
    await answer
    assert scene.asked[0] == scene.asked[1] and scene.text == "Hello"


async def test_a_client_that_is_not_reading_keeps_no_slot(scene, wire):
    scene = await scene()
    scene.flowing.clear()
    first = [chunk("One"), chunk(" lost"), silence()]
    answer = await scene.stream(chat("Hi"), first, [chunk(" two"), *ending()])
    await scene.urgent()
    await wire.hung_up.wait()
    [model] = scene.runtime.status().models
    assert (model.queued, model.variants[0].running) == (0, 0)
    scene.flowing.set()
    await answer
    assert scene.text == "One two" and len(scene.seen(Paused)) == 1


@pytest.mark.parametrize(
    ("constraint", "seeded", "expected"),
    [(None, False, "12"), (SchemaConstraint({}), False, "2"), (None, True, "2")],
)
async def test_a_plain_answer_goes_on_if_it_can_and_otherwise_begins_again(
    scene, constraint, seeded, expected
):
    scene = await scene()
    request = replace(chat("Hi"), constraint=constraint)
    answering = scene.runtime.complete(await scene.job(seeded=seeded), request)
    answer = await scene.begin(answering, [[chunk("1"), silence()], [chunk("2"), *ending()]])
    await scene.urgent()
    _, deltas, _ = await answer
    assert "".join(delta.text for delta in deltas) == expected


async def test_a_seeded_answer_is_written_again_and_only_the_rest_is_sent(scene):
    scene = await scene()
    again = [chunk("On"), chunk("e two th"), chunk("ree"), *ending(completion_tokens=3)]
    first = [chunk("One"), chunk(" two"), silence()]
    answer = await scene.stream(chat("Hi", seed=7), first, again, seeded=True)
    await scene.urgent()
    assert (await answer).usage == Usage(9, 3)
    assert scene.asked[0] == scene.asked[1] and scene.text == "One two three"


async def test_a_seeded_answer_that_its_engine_does_not_repeat_is_continued(scene):
    scene = await scene()
    replies = [chunk("One"), silence()], [chunk("Uno"), silence()], [chunk(" two"), *ending()]
    answer = await scene.stream(chat("Hi", seed=7), *replies, seeded=True)
    await scene.urgent()
    await answer
    assert scene.asked[2]["messages"][-1]["content"] == "One" and scene.text == "One two"


@pytest.mark.parametrize(
    ("settings", "request_", "begun"),
    [
        ({}, chat("Hi"), chunk(tool_calls=CALL)),
        ({}, replace(chat("Hi"), constraint=SchemaConstraint({})), chunk("1")),
        ({}, chat("Hi", stop=["x"], logprobs=True), chunk("1")),
        ({"continuation": False}, chat("Hi"), chunk("1")),
        ({"server": {"continue_streams": False}}, chat("Hi"), chunk("1")),
    ],
    ids=["call", "constraint", "held-logprobs", "no-continuation", "turned-off"],
)
async def test_what_cannot_be_continued_is_left_to_finish(scene, settings, request_, begun):
    scene, more = await scene(**settings), asyncio.Event()
    answer = await scene.stream(request_, [begun, more, *ending()])
    urgent = asyncio.create_task(scene.urgent())
    await asyncio.sleep(0.1)
    assert not urgent.done()
    more.set()
    await asyncio.gather(urgent, answer)
    assert len(scene.asked) == 1 and not scene.seen(Paused)


@pytest.fixture
def drops_reasoning(wire):
    """A llama-server whose template leaves reasoning out of the prompt."""

    def prompt(body):
        return {"prompt": "".join(str(message["content"]) for message in body["messages"])}

    wire.routes["/v1/models"] = {"data": [{"id": "m", "owned_by": "llamacpp"}]}
    wire.routes["/apply-template"] = prompt


@pytest.mark.usefixtures("drops_reasoning")
async def test_no_answer_is_paused_if_its_engine_would_lose_its_reasoning(scene):
    scene, more = await scene(), asyncio.Event()
    answer = await scene.stream(chat("Hi"), [chunk(reasoning="So"), chunk("Yes"), more, *ending()])
    urgent = asyncio.create_task(scene.urgent())
    await asyncio.sleep(0.3)
    more.set()
    await asyncio.gather(urgent, answer)
    assert not scene.seen(Paused)


@pytest.mark.usefixtures("drops_reasoning")
async def test_after_a_fault_such_an_engine_continues_text_but_not_reasoning(scene):
    scene = await scene()
    thought = chunk(reasoning="So")
    await (await scene.stream(chat("Hi"), [thought, chunk("A"), CUT], [chunk(" b"), *ending()]))
    assert scene.asked[1]["messages"][-1] == {"role": "assistant", "content": "A"}
    with pytest.raises(GatewayError, match="still reasoning"):
        await (await scene.stream(chat("Hi"), [thought, CUT]))


async def test_a_moved_answer_that_fills_a_shorter_context_moves_back(scene):
    variants = {
        "long": {"context": 4096, "speed": {1: 100}},
        "short": {"context": 512, "speed": {1: 99}},
    }
    scene = await scene(variants=variants)
    await scene.runtime.load("m", "long")
    replies = [chunk("A"), silence()], [chunk(" b"), *ending(reason="length")]
    answer = await scene.stream(chat("Hi"), *replies, [chunk(" c"), *ending()])
    await scene.runtime.load("m", "short")
    await scene.runtime.unload("m", "long")
    assert (await answer).reason == "stop" and scene.text == "A b c"
    assert [(each.source, each.variant) for each in scene.seen(Resumed)] == [("long", "short")]


async def test_a_moved_answer_that_its_new_variant_refuses_moves_back(scene):
    scene = await scene(variants={"old": {"speed": {1: 100}}, "new": {"speed": {1: 99}}})
    await scene.runtime.load("m", "old")
    refusal = (400, {"error": {"message": "`min_p` is not supported."}})
    replies = [chunk("A"), silence()], refusal, [chunk(" b"), *ending()]
    answer = await scene.stream(chat("Hi"), *replies)
    await scene.runtime.load("m", "new")
    await scene.runtime.unload("m", "old")
    assert (await answer).reason == "stop" and scene.text == "A b"


@pytest.mark.parametrize("end", ["hangs up", "shutdown"])
async def test_a_paused_answer_can_end_while_it_waits(scene, end):
    scene = await scene()
    answer = await scene.stream(chat("Hi"), [chunk("One"), silence()], [silence()])
    other = asyncio.create_task(scene.runtime.complete(await scene.job(Priority.HIGH), chat("Hi")))
    await until(lambda: len(scene.asked) == 2)
    assert scene.runtime.status().models[0].paused == 1
    answer.cancel() if end == "hangs up" else scene.runtime.abort()
    with pytest.raises(asyncio.CancelledError if end == "hangs up" else GatewayError):
        await answer
    assert scene.runtime.status().models[0].queued == 0
    other.cancel()
    await asyncio.gather(other, return_exceptions=True)


async def test_an_answer_that_fills_the_context_as_it_goes_on_ends_for_its_length(scene):
    scene = await scene()
    error = {"type": "exceed_context_size_error", "message": "Long", "n_prompt_tokens": 9}
    full = (400, {"error": error | {"n_ctx": 9}})
    answer = await scene.stream(chat("Hi"), [chunk("One"), silence()], full)
    await scene.urgent()
    assert (await answer).reason == "length"


@pytest.mark.parametrize(
    ("path", "body", "opening"),
    [
        ("/v1/chat/completions", {"messages": HELLO}, '"role":"assistant"'),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 9}, "event: content_block_start"),
        ("/v1/responses", {"input": "Hi"}, "event: response.output_item.added"),
        ("/api/chat", {"messages": HELLO}, '"done":true'),
    ],
)
async def test_each_dialect_sees_one_stream(scene, path, body, opening):
    scene = await scene()
    transport = httpx.ASGITransport(create_app(scene.runtime))
    async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
        body, low = {"model": "m", "stream": True, **body}, {"x-gearshift-priority": "low"}
        replies = [chunk("Alpha"), silence()], [chunk(" omega"), *ending()]
        answer = await scene.begin(client.post(path, json=body, headers=low), replies)
        await scene.urgent()
        text = (await answer).raise_for_status().text
    assert scene.seen(Paused) and text.count(opening) == 1
    assert text.count('"Alpha"') == text.count('" omega"') == 1
