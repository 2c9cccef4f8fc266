import json
import random
from itertools import pairwise

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engines.worker.markup import CallForm, Reasoning, ReasoningState
from engines.worker.parser import Parser, Tools
from tests.support.scripted import gathered

HERMES, LLAMA3, MISTRAL_LIST, MISTRAL_NAMED = CallForm
NAMES = ("f", "get.time-2")
F = '{"name": "f", "arguments": {"a": 1}}'
CALL = ["f", '{"a": 1}']


def parse(pieces, form=None, thinking=ReasoningState.POSSIBLE, *, parallel=True, continuing=False):
    tools = Tools(form, NAMES, parallel) if form else None
    parser = Parser(Reasoning(thinking), tools, continuing=continuing)
    deltas = [*map(parser.feed, pieces), parser.feed("", last=True)]
    assert parser.done
    msgspec.json.encode(deltas)
    whole = gathered(deltas)
    return whole.reasoning, whole.text, whole.calls


def cut(text, places):
    return [text[a:b] for a, b in pairwise([0, *sorted(places), len(text)])]


@pytest.mark.parametrize(
    ("form", "written", "text", "calls"),
    [
        (HERMES, f"<tool_call>\n{F}\n</tool_call>", "", [CALL]),
        (HERMES, f"\n<tool_call>{F}</tool_call>\n<tool_call>{F}</tool_call>\n", "", [CALL, CALL]),
        (HERMES, f"One moment.<tool_call>{F}</tool_call>\nDone", "One moment.Done", [CALL]),
        (HERMES, f"<tool_call>{F}", "", [CALL]),
        (HERMES, f"<tool_call>{F}}}</tool_call>", "", [CALL]),
        (HERMES, '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>', "", [CALL]),
        (HERMES, r'<tool_call>{"name": "f", "arguments": "{\"a\": 1}"}</tool_call>', "", [CALL]),
        (HERMES, '<tool_call>{"name": "f"}</tool_call>', "", [["f", "{}"]]),
        (HERMES, '<tool_call>{"name": "g", "arguments": null}</tool_call>', "", [["g", "{}"]]),
        (
            HERMES,
            '<tool_call>{"name": "f", "arguments": {"a": [1</tool_call>Sorry',
            "Sorry",
            [["f", '{"a": [1']],
        ),
        (LLAMA3, '{"name": "f", "parameters": {"a": 1}}', "", [CALL]),
        (LLAMA3, '{"type": "function", "name": "f", "parameters": {"a": 1}}', "", [CALL]),
        (LLAMA3, f"Wait.<|python_tag|>{F}; {F}", "Wait.", [CALL, CALL]),
        (MISTRAL_LIST, f"[TOOL_CALLS] [{F}, {F}]", "", [CALL, CALL]),
        (MISTRAL_NAMED, '[TOOL_CALLS]f[ARGS]{"a": 1}[TOOL_CALLS]f{"a": 1}', "", [CALL, CALL]),
        (MISTRAL_NAMED, '[TOOL_CALLS]f[CALL_ID]abcdef123[ARGS]{"a": 1}', "", [CALL]),
    ],
)
def test_calls_are_read_as_models_write_them(form, written, text, calls):
    assert parse([written], form) == parse(written, form) == ("", text, calls)


@pytest.mark.parametrize(
    ("form", "written"),
    [
        (None, f"<tool_call>{F}</tool_call>"),
        (HERMES, "  Use the <tool_call> tag, or <tool_"),
        (HERMES, '<tool_call>{"name": 3}</tool_call>'),
        (HERMES, r'<tool_call>{"name": "\ud800"}</tool_call>'),
        (HERMES, '<tool_call>{"na'),
        (HERMES, F),
        (LLAMA3, '{"name": "Ada", "born": 1815}'),
        (LLAMA3, '{"city": "Paris", "name": "f"}'),
        (LLAMA3, f"For example: {F}"),
        (MISTRAL_LIST, "[TOOL_CALLS] none"),
    ],
)
def test_what_is_not_a_call_stays_text(form, written):
    assert parse([written], form) == parse(written, form) == ("", written, [])


def test_arguments_stream_before_the_call_is_whole():
    parser = Parser(tools=Tools(HERMES, NAMES))
    (first,) = parser.feed('<tool_call>{"name": "f", "arguments": {"file": "ab').tool_calls
    (second,) = parser.feed("cd").tool_calls
    assert (first.name, first.arguments) == ("f", '{"file": "ab')
    assert (second.index, second.name, second.arguments) == (0, None, "cd")


def test_a_json_answer_is_not_held_back_as_a_possible_call():
    assert Parser(tools=Tools(LLAMA3, NAMES)).feed('{"city": "Pa').text == '{"city": "Pa'


def test_only_one_call_is_read_when_parallel_calls_are_off():
    assert parse(f"[TOOL_CALLS][{F}, {F}]", MISTRAL_LIST, parallel=False) == ("", "", [CALL])


@pytest.mark.parametrize(
    ("thinking", "written", "reasoning", "text"),
    [
        (ReasoningState.POSSIBLE, "\n<think>\nHm.\n</think>\n\nYes.", "Hm.\n", "Yes."),
        (ReasoningState.BEGUN, "Hm.</think>Yes.", "Hm.", "Yes."),
        (ReasoningState.BEGUN, "<think>Hm. </thi", "Hm. </thi", ""),
        (ReasoningState.BEGUN, f"<tool_call>{F}</think>No.", f"<tool_call>{F}", "No."),
        (ReasoningState.POSSIBLE, " A <think> tag</think>", "", " A <think> tag</think>"),
    ],
)
def test_reasoning_is_split_from_content(thinking, written, reasoning, text):
    assert parse(written, HERMES, thinking) == (reasoning, text, [])


def test_a_continued_answer_keeps_its_first_space_and_begins_nothing_anew():
    assert parse(f" <think>{F}", LLAMA3, continuing=True) == ("", f" <think>{F}", [])
    assert parse(f" <tool_call>{F}", HERMES, continuing=True) == ("", " ", [CALL])


FRAGMENTS = [
    *("<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"),
    *("<think>", "</think>", "<tool", "</", '"name"', '"arguments"', '"parameters"', '"f"', "f"),
    *('{"name": "f", ', '"arguments": ', F, "null", r"\ud800", "é😀", *'{}[]",:;\\< \n'),
]
TEXT = st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join)
JSON = st.recursive(
    st.none() | st.integers() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=6,
)
CALLS = st.lists(
    st.tuples(st.sampled_from(NAMES), st.dictionaries(TEXT, JSON, max_size=3)),
    min_size=1,
    max_size=3,
)
PLACES = st.lists(st.integers(0, 200), max_size=20)


def write(form, calls):
    key = "parameters" if form is LLAMA3 else "arguments"
    objects = [json.dumps({"name": name, key: arguments}) for name, arguments in calls]
    return {
        HERMES: "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in objects),
        LLAMA3: "; ".join(objects),
        MISTRAL_LIST: f"[TOOL_CALLS][{', '.join(objects)}]",
        MISTRAL_NAMED: "".join(f"[TOOL_CALLS]{name}[ARGS]{json.dumps(a)}" for name, a in calls),
    }[form]


@given(st.sampled_from(CallForm), CALLS, PLACES)
def test_any_calls_come_back_whole_whatever_their_arguments_hold(form, calls, places):
    reasoning, text, found = parse(cut(f"<think>Hm.</think>{write(form, calls)}", places), form)
    assert (reasoning, text) == ("Hm.", "")
    assert [(name, json.loads(arguments)) for name, arguments in found] == calls


@given(TEXT, st.sampled_from([None, *CallForm]), st.sampled_from(ReasoningState), PLACES)
def test_any_split_gives_the_same_result(written, form, thinking, places):
    assert parse(cut(written, places), form, thinking) == parse([written], form, thinking)


@pytest.mark.parametrize("rounds", [2_000, pytest.param(100_000, marks=pytest.mark.full)])
def test_fuzzed_calls_never_raise_lose_text_or_depend_on_the_split(rounds):
    chance, with_calls = random.Random(7), 0
    for _ in range(rounds):
        form = chance.choice(list(CallForm))
        written = write(form, [("f", {"a": [1, 'x"}']}), (NAMES[1], {})])
        for _ in range(chance.randint(1, 5)):
            at = chance.randrange(len(written) + 1)
            written = written[:at] + chance.choice(FRAGMENTS) + written[at + chance.randint(0, 9) :]
        whole = _, text, calls = parse([written], form)
        places = [chance.randrange(len(written)) for _ in range(chance.randint(1, 40))]
        assert parse(cut(written, places), form) == whole, written
        assert calls or text == written or written.lstrip().startswith("<think>"), written
        with_calls += bool(calls)
    assert rounds / 4 < with_calls < rounds


def test_deep_and_long_text_needs_no_recursion_and_no_rereading():
    deep = '{"a": ' + "[" * 50_000
    assert parse([f'<tool_call>{{"name": "f", "arguments": {deep}'], HERMES)[2] == [["f", deep]]
    assert parse(["<tool_call>{" * 5_000], HERMES)[1] == "<tool_call>{" * 5_000
