import anthropic
import pytest

from engines.messages import Delta, Finish, ToolCallDelta, Usage
from gateway.errors import Code, GatewayError
from tests.support.scripted_app import HELLO, ROUTE, events

ASK = {"model": "m", "messages": HELLO, "max_tokens": 9}


def call(*piece):
    return Delta(tool_calls=(ToolCallDelta(*piece),))


async def both_ways(api):
    whole = await api.anthropic.messages.create(**ASK)
    async with api.anthropic.messages.stream(**ASK) as stream:
        return whole, await stream.get_final_message()


async def test_thinking_text_and_calls_are_blocks(api):
    deltas = [Delta(reasoning="hm"), Delta("On "), Delta("it."), call(0, "a", "f", '{"x":')]
    deltas += [call(0, None, None, "1}"), call(1, "b", "g", "{}")]
    api.runtime.script = [ROUTE, *deltas, Finish("tool_calls", Usage(10, 5, 4, 1))]
    for message in await both_ways(api):
        assert [block.to_dict(exclude_none=True) for block in message.content] == [
            {"type": "thinking", "thinking": "hm", "signature": ""},
            {"type": "text", "text": "On it."},
            {"type": "tool_use", "id": "a", "name": "f", "input": {"x": 1}},
            {"type": "tool_use", "id": "b", "name": "g", "input": {}},
        ]
        assert message.stop_reason == "tool_use"
        usage = message.usage
        assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (6, 4, 5)
        assert usage.output_tokens_details.thinking_tokens == 1


@pytest.mark.parametrize(
    "script",
    [[Delta("a", usage=Usage(10, 1, 4)), Finish("stop")], [Finish("stop", Usage(10, 1, 4))]],
)
async def test_a_stream_starts_with_the_engines_count_of_the_prompt(api, script):
    api.runtime.script = [ROUTE, *script]
    usage = events(await api.post("messages", **ASK, stream=True))[0]["message"]["usage"]
    assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (6, 4)
    assert api.runtime.generation.early_usage


async def test_a_stream_starts_with_an_estimate_if_the_engine_counts_only_at_the_end(api):
    start, *_, ending, _ = events(await api.post("messages", **ASK, stream=True))
    assert start["message"]["usage"]["input_tokens"] == api.runtime.job.prompt_tokens > 0
    assert ending["usage"]["input_tokens"] == 6


async def test_a_call_is_not_closed_while_an_engine_interleaves_other_things(api):
    deltas = [call(0, "a", "f", '{"x":'), call(1, "b", "g", "{"), Delta("So.")]
    deltas += [call(1, None, None, "}"), call(0, None, None, "1}")]
    api.runtime.script = [ROUTE, *deltas, Finish("tool_calls", Usage(1))]
    sent = events(await api.post("messages", **ASK, stream=True))
    indexes = [event["index"] for event in sent if "index" in event]
    assert indexes == sorted(indexes)
    _, message = await both_ways(api)
    assert [getattr(block, "input", None) for block in message.content] == [{"x": 1}, {}, None]


@pytest.mark.parametrize(
    ("finish", "ending"),
    [
        (Finish("stop"), ("end_turn", None)),
        (Finish("stop", stop="END"), ("stop_sequence", "END")),
        (Finish("length"), ("max_tokens", None)),
    ],
)
async def test_the_ending_is_translated(api, finish, ending):
    api.runtime.script = [ROUTE, Delta("a"), finish]
    for message in await both_ways(api):
        assert (message.stop_reason, message.stop_sequence) == ending


async def test_a_cut_stream_raises_in_the_sdk(api):
    api.runtime.script = [ROUTE, Delta("a"), GatewayError(Code.ENGINE_UNAVAILABLE, "It died.")]
    with pytest.raises(anthropic.APIStatusError, match="It died"):
        async with api.anthropic.messages.stream(**ASK) as stream:
            await stream.until_done()
