import random
import re
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engines.errors import EngineError, Fault
from engines.http.answer import StreamParser
from engines.http.sse import MAX_EVENT_BYTES, EventFramer
from tests.support.wire_server import chunk, event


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
        answer = StreamParser(alternatives=1)
        try:
            for data in framed(bytes(stream), [chance.randrange(len(stream))]):
                answer.take(data)
            outcomes.add(answer.ending()[-1].reason)
        except EngineError as error:
            outcomes.add(type(error).__name__)
    assert {"tool_calls", "Fault", "ContextOverflow"} <= outcomes
