import json

from engines.llamacpp.instance import StoppingParser
from engines.messages import Finish, Usage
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
