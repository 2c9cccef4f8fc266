import pytest

from engines.messages import Delta, Finish, Generation, SchemaConstraint, ToolCallDelta, Usage
from engines.transcript import Transcript


def sent(*deltas, prefix="", constraint=None, **body):
    transcript = Transcript(
        Generation("chat", body, prefix, constraint=constraint), estimated_prompt_tokens=99
    )
    for delta in deltas:
        transcript.add(Delta(delta) if isinstance(delta, str) else delta)
    return transcript


def test_without_a_tokenizer_each_piece_is_one_token():
    transcript = sent("a", "b c", max_tokens=10)
    rest = transcript.remainder(None)

    assert (rest.prefix, rest.body["max_tokens"]) == ("ab c", 8)
    assert transcript.settle(Finish("length", Usage(22, 8))).usage == Usage(20, 10)


def test_an_engines_count_replaces_the_count_of_pieces():
    transcript = sent(Delta(reasoning="hm"), "a", "b c", prefix="So: ", max_tokens=10)
    transcript.drop_reasoning()
    rest = transcript.remainder(3)

    assert (rest.prefix, rest.body["max_tokens"]) == ("So: ab c", 6)
    assert transcript.settle(Finish("stop", Usage(23, 2, 23))).usage == Usage(20, 6, 20, 1)


@pytest.mark.parametrize(
    ("usage", "reasoning_tokens"), [(Usage(9, 6, 0, 4), 4), (Usage(9, 6), 2), (None, 2)]
)
def test_reasoning_is_counted_by_its_deltas_unless_the_engine_counts_it(usage, reasoning_tokens):
    transcript = sent(Delta(reasoning="h"), Delta(reasoning="m"), "a")

    assert transcript.settle(Finish("stop", usage)).usage.reasoning_tokens == reasoning_tokens


def test_nothing_remains_of_a_spent_budget():
    transcript = sent("a", "b", max_tokens=2)

    assert transcript.remainder(None) is None
    assert transcript.settle(Finish("length")).usage == Usage(99, 2)


@pytest.mark.parametrize(
    ("transcript", "obstacle"),
    [
        (sent("a", Delta(tool_calls=(ToolCallDelta(0, "id", "f"),))), "it was inside a tool call"),
        (sent(Delta(reasoning="hm")), None),
        (sent("{", constraint=SchemaConstraint({})), "its output is constrained"),
        (sent("a", tool_choice="required"), "its output is constrained"),
        (sent("a", tool_choice="auto"), None),
    ],
)
def test_what_cannot_be_continued(transcript, obstacle):
    assert transcript.obstacle == obstacle
