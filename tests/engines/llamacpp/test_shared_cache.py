import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engines.errors import Fault
from engines.llamacpp.shared_cache import SharedCache
from engines.messages import Delta, Finish, Generation, ToolCallDelta, Usage
from tests.support import real
from tests.support.asking import ask, chat
from tests.support.launching import launch_of, started


class Engine:
    """Like llama-server, it fails every request when their tokens outgrow its cache.

    A request says how long its prompt is, and how many tokens it thinks, says and calls.
    """

    def __init__(self, tokens):
        self.tokens, self.held, self.overflows, self.most_at_once = tokens, {}, 0, 0

    async def count(self, request):
        return request.body["length"] + len(request.prefix) + len(request.reasoning)

    async def stream(self, request):
        thinks, says, calls = request.body["script"]
        script = [Delta(reasoning="r")] * thinks + [Delta("t")] * says
        script += [Delta(tool_calls=(ToolCallDelta(0, arguments="c"),))] * calls
        script = script[len(request.prefix) + len(request.reasoning) :]
        script = script[: request.body.get("max_tokens")]
        self.held[key := object()] = prompt_tokens = await self.count(request)
        self.most_at_once = max(self.most_at_once, len(self.held))
        try:
            for delta in script:
                await asyncio.sleep(0)
                if sum(self.held.values()) >= self.tokens:
                    self.overflows += 1
                    self.held.clear()
                if key not in self.held:
                    raise Fault("The engine answered 500: Context size has been exceeded.")
                self.held[key] += 1
                yield delta
            reasoning_tokens = sum(bool(delta.reasoning) for delta in script)
            yield Finish("stop", Usage(prompt_tokens, len(script), 0, reasoning_tokens))
        finally:
            self.held.pop(key, None)


def shared(engine, reasoning=True):
    return SharedCache(
        engine.tokens,
        engine.stream,
        engine.count,
        continues_text=True,
        continues_reasoning=reasoning,
    )


async def answer(cache, length, script, **body):
    request = Generation("chat", {"length": length, "script": script, **body})
    *deltas, finish = [event async for event in cache.generate(request)]
    pieces = (d.reasoning + d.text + "".join(c.arguments for c in d.tool_calls) for d in deltas)
    return "".join(pieces), finish.usage


async def test_short_requests_without_a_limit_run_together():
    cache = shared(engine := Engine(8000))
    await asyncio.gather(*(answer(cache, 100, (0, 50, 0)) for _ in range(4)))
    assert (engine.most_at_once, engine.overflows) == (4, 0)


async def test_prompts_that_cannot_fit_together_take_turns_and_show_life():
    cache = shared(engine := Engine(8000))
    await asyncio.gather(*(answer(cache, 5000, (0, 50, 0)) for _ in range(3)))
    assert (engine.most_at_once, engine.overflows) == (1, 0)
    assert cache.withheld_tokens > 0


async def test_a_request_that_gives_up_waiting_holds_nobody_up():
    cache = shared(Engine(8000))
    first, second, third = (
        asyncio.create_task(answer(cache, length, (0, 50, 0))) for length in (5000, 5000, 10)
    )
    for _ in range(10):
        await asyncio.sleep(0)
    second.cancel()
    assert (await third)[0] == (await first)[0] == "t" * 50


tokens = st.sampled_from([0, 3, 700, 1500])
requests = st.tuples(
    st.sampled_from([10, 1000, 3000]),
    st.tuples(tokens, tokens, tokens),
    st.sampled_from([{}, {"max_tokens": 4500}, {"grammar": "any"}]),
    st.sampled_from([0, 400]),
)


@given(st.lists(requests, min_size=2, max_size=4), st.booleans())
def test_every_answer_is_whole_however_the_cache_fills(crowd, continues_reasoning):
    async def one(cache, length, script, body, delay):
        for _ in range(delay):
            await asyncio.sleep(0)
        text, usage = await answer(cache, length, script, **body)
        assert text == "r" * script[0] + "t" * script[1] + "c" * script[2]
        assert usage == Usage(length, sum(script), 0, script[0])

    async def everyone():
        cache = shared(Engine(8000), continues_reasoning)
        await asyncio.gather(*(one(cache, *request) for request in crowd))

    asyncio.run(everyone())


@pytest.mark.parametrize(
    "program", [real.llama_server, pytest.param(real.native_llama_server, marks=pytest.mark.full)]
)
async def test_a_real_cache_that_fills_loses_no_answer(tmp_path, monkeypatch, program):
    monkeypatch.setattr("engines.llamacpp.shared_cache._LIKELY_ANSWER_TOKENS", 1)
    args = ["--threads", "1", "--kv-unified"]
    variant = real.llamacpp_variant(executable=str(program()), context=256, slots=3, args=args)
    launch = launch_of(variant, tmp_path)
    async with started(launch) as instance:
        request = chat("Tell a long story.", max_tokens=60, ignore_eos=True)
        replies = await asyncio.gather(*(ask(instance, request) for _ in range(3)))
    assert "Context size has been exceeded" in launch.log_file.read_text()
    assert [reply.finish.usage.completion_tokens for reply in replies] == [60] * 3
