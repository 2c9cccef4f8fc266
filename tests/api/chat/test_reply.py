import asyncio
import math

from engines.messages import Delta, Finish, Logprob, ToolCallDelta, Usage
from tests.support.scripted_app import HELLO, ROUTE, STOP, events

CALLS = [
    ROUTE,
    Delta(reasoning="Let me "),
    Delta(reasoning="look."),
    Delta(tool_calls=(ToolCallDelta(0, "a", "f", '{"x":'), ToolCallDelta(1, "b", "g"))),
    Delta(tool_calls=(ToolCallDelta(1, arguments="{}"), ToolCallDelta(0, arguments="1}"))),
    Finish("tool_calls", Usage(10, 5)),
]


async def both_ways(api, **fields):
    fields |= {"model": "org/m", "messages": HELLO}
    whole = await api.openai.chat.completions.create(**fields)
    counted = {"include_usage": True}
    async with api.openai.chat.completions.stream(**fields, stream_options=counted) as stream:
        return whole, await stream.get_final_completion()


async def test_reasoning_and_interleaved_calls_come_out_whole(api):
    api.runtime.script = CALLS
    for completion in await both_ways(api):
        [choice] = completion.choices
        calls = [(c.id, c.function.name, c.function.arguments) for c in choice.message.tool_calls]
        assert calls == [("a", "f", '{"x":1}'), ("b", "g", "{}")]
        assert choice.message.reasoning == choice.message.reasoning_content == "Let me look."
        assert not choice.message.content
        assert (choice.finish_reason, completion.model) == ("tool_calls", "org/m")


async def test_n_answers_share_one_prompt_in_the_usage(api):
    api.runtime.script = lambda job: [ROUTE, Delta(job.id[-1]), STOP]
    for completion in await both_ways(api, n=3):
        assert [choice.message.content for choice in completion.choices] == ["0", "1", "2"]
        usage = completion.usage
        assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (10, 6, 16)
        assert usage.prompt_tokens_details.cached_tokens == 4


async def test_answers_may_start_in_any_order(api):
    def last_first(job):
        if job.id.endswith(".0"):
            yield second_began
        yield from (ROUTE, Delta(job.id[-1]))
        second_began.set()
        yield STOP

    second_began, api.runtime.script = asyncio.Event(), last_first
    async with api.openai.chat.completions.stream(model="m", messages=HELLO, n=2) as stream:
        completion = await stream.get_final_completion()
    assert [choice.message.content for choice in completion.choices] == ["0", "1"]


async def test_an_impossible_token_has_a_finite_logprob(api):
    token = Logprob("é", -0.5, None, [Logprob("x", -math.inf)])
    api.runtime.script = [ROUTE, Delta("é", logprobs=(token,)), STOP]
    for completion in await both_ways(api, logprobs=True, top_logprobs=1):
        [scored] = completion.choices[0].logprobs.content
        assert (scored.bytes, scored.top_logprobs[0].logprob) == ([195, 169], -9999)


async def test_usage_is_sent_only_when_asked_last_and_with_no_choices(api):
    assert "usage" not in (await api.chat(stream=True)).text
    *chunks, last, done = events(
        await api.chat(stream=True, stream_options={"include_usage": True})
    )
    assert not any("usage" in chunk for chunk in chunks)
    assert (last["choices"], last["usage"]["total_tokens"], done) == ([], 12, "[DONE]")


async def test_a_client_that_sent_functions_gets_a_function_call(api):
    api.runtime.script = CALLS
    for completion in await both_ways(api, functions=[{"name": "f"}]):
        [choice] = completion.choices
        call = choice.message.function_call
        assert (call.name, call.arguments, choice.message.tool_calls) == ("f", '{"x":1}', None)
        assert choice.finish_reason == "function_call"
