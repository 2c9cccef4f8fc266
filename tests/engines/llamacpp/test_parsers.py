import json

import pytest

from engines.errors import Fault
from engines.llamacpp.parsers import LlamaCppParser, StoppingParser
from engines.llamacpp.preamble import Preamble
from engines.messages import Delta, Finish, ToolCallDelta, Usage
from tests.support.asking import Reply

TIMINGS = {"cache_n": 7, "prompt_n": 2, "predicted_n": 3}


def read(*deltas, finish=None):
    answer = StoppingParser(None, ["END"])
    choices = [{"delta": delta} for delta in deltas] + [{"finish_reason": finish}]
    chunks = [json.dumps({"choices": [choice], "timings": TIMINGS}) for choice in choices]
    events = [answer.take(chunk.encode()) for chunk in chunks if not answer.cut_short]
    return Reply([*filter(None, events), *answer.ending()])


def test_a_stop_string_ends_the_text_but_not_the_reasoning():
    reply = read(
        {"reasoning_content": "END"}, {"content": "The E"}, {"content": "ND."}, {"content": "x"}
    )
    assert (reply.reasoning, reply.text) == ("END", "The ")
    assert reply.finish == Finish("stop", Usage(9, 3, 7), "END")


def test_what_only_began_like_one_is_not_lost():
    reply = read({"content": "The EN"}, finish="length")
    assert (reply.text, reply.finish) == ("The EN", Finish("length"))


def choked(parser, deltas, message):
    for delta in deltas:
        parser.take(json.dumps({"choices": [{"delta": delta}]}).encode())
    assert parser.take(json.dumps({"error": {"code": 500, "message": message}}).encode()) is None
    return parser


THINKS = Preamble("<think>", "</think>\n\n")
CALL = {"tool_calls": [{"index": 0, "function": {"name": "f", "arguments": '{"a": "x'}}]}


@pytest.mark.parametrize(
    ("deltas", "quoted", "preamble", "rest"),
    [
        ([{"content": "It is"}], "It is ?low", Preamble(), Delta(" ?low")),
        ([{"content": "So: "}], "<tool_call>{oops", THINKS, Delta("<tool_call>{oops")),
        ([{"reasoning": "Hm"}], "<think>\nHm?.</think>\n\nLow", THINKS, Delta("Low", "?.")),
        ([], "Hm? Still", Preamble("", "</think>"), Delta("", "Hm? Still")),
        (
            [CALL],
            '{"a": "x?"}}</tool_call>',
            THINKS,
            Delta(tool_calls=(ToolCallDelta(0, arguments='?"}'),)),
        ),
        ([CALL], '{"a": "x?', THINKS, Delta()),
    ],
)
def test_unparsed_text_goes_on_from_what_was_sent(deltas, quoted, preamble, rest):
    parser = choked(LlamaCppParser(None), deltas, f"Failed to parse input at pos 9: {quoted}")
    assert parser.cut_short and parser.rest(preamble) == rest


def test_unparsed_text_ends_at_a_stop_string():
    parser = choked(StoppingParser(None, ["END"]), [], "Failed to parse input at pos 9: a?END b")
    assert (parser.rest(Preamble()), parser.ending()) == (
        Delta("a?"),
        (Finish("stop", None, "END"),),
    )


def test_any_other_error_is_still_the_engines():
    with pytest.raises(Fault):
        choked(LlamaCppParser(None), [], "Compute error.")
