import asyncio

import pytest
from msgspec.structs import replace

from engines.errors import Fault
from engines.http import ServerInstance
from engines.messages import Delta
from tests.support.asking import Sink, ask, chat
from tests.support.wire_server import DONE, chunk

BROKEN = chunk("a") + chunk("b") + chunk(finish="abort")


async def test_a_token_reaches_the_sink_without_waking_a_task(wire):
    class Watching(Sink):
        def take(self, delta):
            tasks.append(asyncio.current_task())
            more.set()
            return super().take(delta)

    tasks, more = [], asyncio.Event()
    wire.answers(chunk("a"), more, chunk("b", "stop"), DONE)
    async with wire.client() as instance:
        await instance.deliver(chat("Hi"), sink := Watching())
    assert sink.deltas == [Delta("a"), Delta("b")]
    assert tasks[1] is None


async def test_nothing_is_given_during_a_pause_and_nothing_is_lost(wire):
    wire.answers(chunk("a"), more := asyncio.Event(), chunk("b"), chunk("c", "stop"), DONE)
    (sink := Sink()).flowing.clear()
    async with wire.client() as instance:
        delivering = asyncio.create_task(instance.deliver(chat("Hi"), sink))
        await sink.paused.wait()
        more.set()
        await asyncio.sleep(0.05)
        assert sink.deltas == [Delta("a")]
        sink.flowing.set()
        assert (await delivering).reason == "stop"
    assert sink.deltas == [Delta("a"), Delta("b"), Delta("c")]


async def test_tokens_that_came_with_an_error_are_drained_before_it(wire):
    wire.answers(BROKEN)
    (sink := Sink()).flowing.clear()
    async with wire.client() as instance:
        delivering = asyncio.create_task(instance.deliver(chat("Hi"), sink))
        await sink.paused.wait()
        assert sink.deltas == [Delta("a"), Delta("b")]
        sink.flowing.set()
        with pytest.raises(Fault, match="abort"):
            await delivering


async def test_tokens_that_came_with_an_error_are_yielded_before_it(wire):
    wire.answers(BROKEN)
    async with wire.client() as instance:
        events = instance.generate(chat("Hi"))
        assert [await anext(events), await anext(events)] == [Delta("a"), Delta("b")]
        with pytest.raises(Fault, match="abort"):
            await anext(events)


async def test_a_bug_in_the_sink_reaches_the_caller_and_hangs_up(wire):
    class Buggy(Sink):
        def take(self, delta):
            more.set()
            return {"a": True}[delta.text]

    wire.answers(chunk("a"), more := asyncio.Event(), chunk("b"), asyncio.Event())
    async with wire.client() as instance:
        with pytest.raises(KeyError):
            await instance.deliver(chat("Hi"), Buggy())
        await wire.hung_up.wait()


async def test_cancelling_hangs_up(wire):
    wire.answers(chunk("a"), asyncio.Event())
    (sink := Sink()).flowing.clear()
    async with wire.client() as instance:
        delivering = asyncio.create_task(instance.deliver(chat("Hi"), sink))
        await sink.paused.wait()
        delivering.cancel()
        await wire.hung_up.wait()
    assert delivering.cancelled()


async def test_an_adapters_own_generate_is_not_bypassed(wire):
    class Shouting(ServerInstance):
        async def generate(self, request):
            async for event in super().generate(request):
                yield replace(event, text=event.text.upper()) if isinstance(event, Delta) else event

    wire.answers(chunk("hi", "stop"), DONE)
    async with wire.client() as instance:
        assert (await ask(Shouting(instance.server, "m"), chat("Hi"))).text == "HI"
