import json
import random
import re
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engines.errors import EngineError, Fault
from engines.http.stream import MAX_EVENT_BYTES, EventFramer, StreamParser
from engines.messages import Delta, Finish, Logprob, Usage
from tests.support.asking import Reply
from tests.support.wire_server import chunk, event


def read(*chunks, alternatives=None):
    parser = StreamParser(alternatives)
    deltas = [parser.take(json.dumps(chunk).encode()) for chunk in chunks]
    return Reply([*filter(None, deltas), *parser.ending()])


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


@pytest.mark.parametrize(
    "early",
    [
        {"prompt_progress": {"total": 9, "cache": 8, "processed": 8}},
        {"usage": {"prompt_tokens": 9, "prompt_tokens_details": {"cached_tokens": 8}}},
    ],
)
def test_an_early_count_of_the_prompt_comes_with_the_first_delta(early):
    reply = read(
        choice(delta={"role": "assistant"}) | early, choice("stop", delta={"content": "a"})
    )
    assert reply.deltas == [Delta("a", usage=Usage(9, cached_tokens=8))]


def test_a_servers_own_count_of_reasoning_is_read():
    usage = {"completion_tokens": 5, "completion_tokens_details": {"reasoning_tokens": 3}}
    assert read(choice("stop") | {"usage": usage}).finish.usage.reasoning_tokens == 3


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


def framed(stream, cuts=()):
    framer, edges = EventFramer(), [0, *sorted(cuts), len(stream)]
    return [data for a, b in pairwise(edges) for data in framer.feed(stream[a:b])]


def by_the_standard(stream):
    """The HTML standard's algorithm, a line at a time, less events that are empty."""
    events, data = [], []
    for line in re.split(rb"\r\n|\r|\n", stream)[:-1]:
        if not line:
            events.append(b"\n".join(data))
            data = []
        elif line == b"data" or line.startswith(b"data:"):
            data.append(line[5:].removeprefix(b" "))
    return list(filter(None, events))


PIECES = [b"data: ", b"data:", b"data", b"\n", b"\n\n", b"\r", b"\r\n", b":", b" ", b"id: 1", b"x"]
PIECES += ["é\u2028".encode()]


@given(st.lists(st.sampled_from(PIECES), max_size=40).map(b"".join), st.lists(st.integers(0, 150)))
def test_any_stream_split_anywhere_is_framed_as_the_standard_says(stream, cuts):
    assert framed(stream, cuts) == by_the_standard(stream)


@given(st.lists(st.text(min_size=1), max_size=5), st.sampled_from([b"\n", b"\r\n", b"\r"]))
def test_text_survives_arriving_a_byte_at_a_time(texts, newline):
    stream = b": hello\n\n".join(map(chunk, texts)).replace(b"\n", newline)
    assert [StreamParser().take(data).text for data in framed(stream, range(len(stream)))] == texts


def test_a_byte_order_mark_is_skipped():
    assert framed(b"\xef\xbb\xbfdata: 1\n\n", [1]) == [b"1"]


def test_an_old_llama_servers_error_field_is_an_error():
    [data] = framed(b'error: {"code": 500, "message": "No slot"}\n\n')
    with pytest.raises(Fault, match="No slot"):
        StreamParser().take(data)


def test_an_endless_event_is_refused_in_bounded_memory():
    framer, piece = EventFramer(), b"data: x\n" * 512
    with pytest.raises(Fault, match="event of over"):
        for _ in range(MAX_EVENT_BYTES // len(piece) + 1):
            framer.feed(piece)


CALL = {"index": 0, "id": "a", "function": {"name": "f", "arguments": "{"}}
LOGPROBS = {"content": [{"token": "a", "logprob": -1, "top_logprobs": [{"token": "b"}]}]}
PARALLEL = {"tokens": ["a"], "token_logprobs": [None], "top_logprobs": [{"a": -1}]}
SEEDS = [
    chunk("Hi", reasoning="Hm") + chunk(tool_calls=[CALL]) + chunk(finish="stop"),
    event({"choices": [{"delta": {}, "logprobs": LOGPROBS}, {"text": "a", "logprobs": PARALLEL}]}),
    event({"choices": [{"text": "a", "logprobs": PARALLEL}], "usage": {"total_tokens": 3}}),
    event({"error": {"code": 400, "message": "request (9 tokens) exceeds the context size (8"}}),
]
INSERTS = [b"null", b"[]", b"{}", b'"', b"\\ud800", b"\xff", b"1e999", b"-1", b"[" * 2000, b"\n\n"]


@pytest.mark.parametrize("rounds", [5_000, pytest.param(500_000, marks=pytest.mark.full)])
def test_a_damaged_stream_gives_events_or_an_engine_error(rounds):
    chance, outcomes = random.Random(1), set()
    for _ in range(rounds):
        stream = bytearray(b"".join(chance.choices(SEEDS, k=2)))
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(stream))
            stream[at : at + chance.randrange(6)] = chance.choice([*INSERTS, chance.randbytes(1)])
        parser = StreamParser(alternatives=1)
        try:
            for data in framed(bytes(stream), [chance.randrange(len(stream))]):
                parser.take(data)
            outcomes.add(parser.ending()[-1].reason)
        except EngineError as error:
            outcomes.add(type(error).__name__)
    assert {"tool_calls", "Fault", "ContextOverflow"} <= outcomes
