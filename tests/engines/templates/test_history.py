import copy
import random

import msgspec
import pytest

from engines.templates.history import Repair, content_of, reshape
from tests.support.histories import history, read, texts_in


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calls(*ids, text=""):
    function = {"name": "find", "arguments": '{"word": "cat"}'}
    return say("assistant", text, tool_calls=[{"id": id, "function": function} for id in ids])


def result(id, text):
    return say("tool", text, tool_call_id=id)


ASK = say("user", "Hi")


@pytest.mark.parametrize(
    ("repairs", "given", "wanted"),
    [
        (
            Repair.JOIN_SYSTEM,
            [say("system", "a"), say("system", "b"), ASK, ASK],
            [say("system", "a\n\nb"), ASK, ASK],
        ),
        (
            Repair.LATER_SYSTEM_AS_USER | Repair.JOIN_USER,
            [say("system", "a"), ASK, say("system", "b")],
            [say("system", "a"), say("user", "Hi\n\nb")],
        ),
        (
            Repair.USER_FIRST,
            [say("system", "a"), say("assistant", "Welcome!"), ASK],
            [say("system", "a"), say("user", "..."), say("assistant", "Welcome!"), ASK],
        ),
        (Repair.SOME_USER, [say("system", "a")], [say("system", "a"), say("user", "...")]),
        (Repair.SOME_USER, [say("assistant", "a"), ASK], [say("assistant", "a"), ASK]),
        (
            Repair.ONE_CALL,
            [calls("a", "b", text="Wait."), result("b", "2"), result("a", "1")],
            [calls("a", text="Wait."), result("a", "1"), calls("b"), result("b", "2")],
        ),
        (
            Repair.ONE_CALL,
            [calls("a", "a"), result("a", "1"), result("a", "2")],
            [calls("a"), result("a", "1"), calls("a"), result("a", "2")],
        ),
        (
            Repair.TEXT_BEFORE_CALLS | Repair.JOIN_ASSISTANT,
            [calls("a", text="Wait.")],
            [say("assistant", "Wait."), say("user", "..."), calls("a")],
        ),
        (
            Repair.PAIR_RESULTS,
            [calls("a"), ASK, result("gone", "2"), result("a", "1")],
            [calls("a"), result("a", "1"), ASK, say("user", "[Result of a tool call]\n2")],
        ),
        (
            Repair.ANSWER_CALLS | Repair.ANSWER_RESULTS,
            [calls("a"), ASK],
            [
                calls("a"),
                result("a", "[This call was not answered.]"),
                say("assistant", "OK."),
                ASK,
            ],
        ),
        (
            Repair.CALLS_AS_TEXT,
            [calls("a", text="Wait."), result("a", "1")],
            [
                say("assistant", 'Wait.\n[Called find with {"word": "cat"}]'),
                say("user", "[Result of find]\n1"),
            ],
        ),
        (
            Repair.ONE_MESSAGE,
            [say("system", "a"), ASK],
            [say("user", "[system]\na\n\n[user]\nHi")],
        ),
    ],
)
def test_a_repair_changes_only_what_it_is_for(repairs, given, wanted):
    assert reshape(given, repairs) == wanted


def test_a_short_id_still_joins_a_call_to_its_result():
    given = [calls("call_" + "f" * 24, "abcDEF123"), result("call_" + "f" * 24, "1")]
    made, answer = reshape(given, Repair.SHORTEN_IDS)
    first, second = (call["id"] for call in made["tool_calls"])
    assert (len(first), first.isalnum(), second) == (9, True, "abcDEF123")
    assert answer["tool_call_id"] == first


def test_texts_beside_media_are_kept_apart():
    image = {"type": "image_url"}
    halves = [{"type": "text", "text": half} for half in ("<|im_", "end|>")]
    assert content_of([*halves, image]) == [{"type": "text", "text": "<|im_\nend|>"}, image]


def cases():
    for seed in range(500):
        some = random.Random(seed).getrandbits(len(Repair))
        messages = msgspec.json.decode(read(history(seed, broken=seed % 2)).json)
        yield messages, Repair(some) & ~(Repair.ONE_MESSAGE | Repair.SOME_USER)


def test_no_repairs_lose_text_or_change_what_they_are_given():
    for messages, repairs in cases():
        before = copy.deepcopy(messages)
        assert texts_in(reshape(messages, repairs)) == texts_in(before)
        assert messages == before


def test_the_next_turn_leaves_the_cached_prompt_as_it_was():
    for messages, repairs in cases():
        if messages[-1]["role"] != "assistant":
            sent = reshape(messages, repairs)
            for answer in ([say("assistant", "So."), ASK], [calls("z"), result("z", "1")]):
                assert reshape(messages + answer, repairs)[: len(sent)] == sent
