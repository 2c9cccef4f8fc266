import json

import pytest

from engines.errors import Fault
from engines.http.answer import StreamParser
from engines.messages import Delta, Finish, Logprob, Usage
from tests.support.asking import Reply


def read(*chunks, alternatives=None):
    answer = StreamParser(alternatives)
    deltas = [answer.take(json.dumps(chunk).encode()) for chunk in chunks]
    return Reply([*filter(None, deltas), *answer.ending()])


def choice(finish=None, **fields):
    return {"choices": [{"index": 0, "finish_reason": finish, **fields}]}


def call(index=None, id=None, name=None, arguments=None):
    piece = {"index": index, "id": id, "function": {"name": name, "arguments": arguments}}
    return choice(delta={"tool_calls": [piece]})


@pytest.mark.parametrize("opening", [None, ""])
def test_an_empty_first_delta_is_dropped_and_a_last_token_beside_the_finish_is_kept(opening):
    reply = read(
        choice(delta={"role": "assistant", "content": opening}),
        choice("stop", delta={"content": "Hi"}, stop_reason="END"),
    )
    assert (reply.deltas, reply.finish) == ([Delta("Hi")], Finish("stop", None, "END"))


def test_a_stop_token_is_not_a_stop_string():
    assert read(choice("stop", stop_reason=2)).finish.stop is None


@pytest.mark.parametrize(
    "names", [["reasoning"], ["reasoning_content"], ["reasoning", "reasoning_content"]]
)
def test_reasoning_comes_once_under_any_name(names):
    assert read(choice("stop", delta=dict.fromkeys(names, "Hm"))).deltas == [Delta(reasoning="Hm")]


def test_the_last_usage_counts_with_its_cached_tokens():
    usage = {
        "prompt_tokens": 9,
        "completion_tokens": 2,
        "prompt_tokens_details": {"cached_tokens": 8},
    }
    reply = read(
        choice("stop") | {"usage": {"prompt_tokens": 0}}, {"choices": None, "usage": usage}
    )
    assert reply.usage == Usage(9, 2, 8)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [("eos", "stop"), ("repetition", "length"), ("tool_calls", "stop"), ("length", "length")],
)
def test_finish_reasons_are_openais(theirs, ours):
    assert read(choice(theirs)).finish.reason == ours


@pytest.mark.parametrize(
    "last",
    [
        choice("abort"),
        choice(delta={"content": "and no finish"}),
        {"error": {"message": "It broke"}, **choice("stop")},
        {"object": "error", "message": "It broke", "code": 500},
        {"choices": "nonsense"},
    ],
)
def test_an_answer_that_is_not_whole_is_a_fault(last):
    with pytest.raises(Fault):
        read(choice(delta={"content": "Hi"}), last)


TWO_CALLS = {
    "orderly": [call(0, "a", "f", '{"x"'), call(0, arguments=": 1}"), call(1, "b", "g", "{}")],
    "interleaved": [call(3, "a", "f"), call(7, "b", "g", "{}"), call(3, arguments='{"x": 1}')],
    "no indexes": [
        call(None, "a", "f", '{"x"'),
        call(arguments=": 1}"),
        call(None, "b", "g", "{}"),
    ],
    "one index": [call(0, "a", "f", '{"x": 1}'), call(0, "b", "g", "{}")],
    "no ids": [call(0, None, "f", '{"x": 1}'), call(1, None, "g", "{}")],
    "neither": [call(name="f", arguments='{"x": 1}'), call(name="g", arguments="{}")],
    "one id": [call(0, "a", "f", '{"x": 1}'), call(1, "a", "g", "{}")],
    "repeats": [call(0, "a", "f", '{"x"'), call(0, "a", "f", ": 1}"), call(1, "b", "g", "{}")],
    "an id a piece": [call(0, "a", "f", '{"x"'), call(0, "z", None, ": 1}"), call(1, "b", "g")],
    "late name": [call(0, "a", None, '{"x"'), call(0, None, "f", ": 1}"), call(1, "b", "g", "{}")],
    "objects": [call(0, "a", "f", {"x": 1}), call(1, "b", "g", {})],
    "no arguments": [call(0, "a", "f", '{"x": 1}'), call(1, "b", "g", "")],
}


@pytest.mark.parametrize("chunks", TWO_CALLS.values(), ids=TWO_CALLS)
def test_tool_calls_get_sequential_indexes_and_distinct_ids(chunks):
    reply = read(*chunks, choice("stop"))
    calls = [(call["name"], json.loads(call["arguments"])) for call in reply.calls]
    assert (calls, reply.finish.reason) == ([("f", {"x": 1}), ("g", {})], "tool_calls")


def test_a_call_cut_short_keeps_length():
    reply = read(call(0, "a", "f"), choice("length"))
    assert (reply.finish.reason, reply.calls[0]["arguments"]) == ("length", "")


def test_both_forms_of_logprobs_mean_the_same():
    others = [{"token": "c", "logprob": None}, {"token": "é", "logprob": -1}]
    chat = {"content": [{"id": 7, "token": "é", "logprob": -1, "top_logprobs": others}]}
    legacy = {"tokens": ["é"], "token_logprobs": [-1], "top_logprobs": [{"c": -1e30, "é": -1}]}
    top = [Logprob("é", -1, [195, 169]), Logprob("c", -9999, [99])]
    for form in (chat, legacy):
        last = choice("stop", text="é", logprobs=form)
        assert read(last, alternatives=2).logprobs == [Logprob("é", -1, [195, 169], top)]
        assert read(last, alternatives=0).logprobs[0].top_logprobs == []
        assert read(last).logprobs == []
