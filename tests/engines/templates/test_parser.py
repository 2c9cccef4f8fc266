import json
import random
from itertools import pairwise

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engines.templates.calls import Tools
from engines.templates.markup import ReasoningState
from engines.templates.parser import Parser
from tests.support.published import template_of
from tests.support.scripted import gathered

HERMES, LLAMA3 = "Qwen-Qwen3-0.6B", "meta-llama-Llama-3.1-8B-Instruct"
MISTRAL_LIST = "mistralai-Mistral-Nemo-Instruct-2407"
MISTRAL_NAMED = "Mistral-Small-3.2-24B-Instruct-2506"
GPT_OSS, KIMI, CODER = "openai-gpt-oss-120b", "moonshotai-Kimi-K2", "Qwen3-Coder"
JSON_FORMS = [HERMES, LLAMA3, MISTRAL_LIST, MISTRAL_NAMED]
NAMES = ("f", "get.time-2")
F = '{"name": "f", "arguments": {"a": 1}}'
KIMI_ARGUMENTS = '<|tool_call_argument_begin|> {"a": 1} <|tool_call_end|>'
CALL = ["f", '{"a": 1}']


def parser_of(form, thinking=ReasoningState.POSSIBLE, *, parallel=True, **options):
    tools = Tools({name: {} for name in NAMES}, parallel) if form else None
    return Parser(template_of(form or HERMES).markup, thinking, tools, **options)


def parse(pieces, form=None, *state, **options):
    parser = parser_of(form, *state, **options)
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
        (LLAMA3, f"{F}; {F}", "", [CALL, CALL]),
        (KIMI, f"<|tool_call_begin|> functions.f:12 {KIMI_ARGUMENTS}", "", [CALL]),
        ("meetkai-functionary-medium-v3.2", 'all\nOn it.>>>f\n{"a": 1}', "On it.", [CALL]),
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
        (CODER, "#include <functional>, or <function=unknown>"),
        ("GLM-4.7-Flash", "The <tool_call> tag begins one."),
        (GPT_OSS, "An answer with no header."),
    ],
)
def test_what_is_not_a_call_stays_text(form, written):
    assert parse([written], form) == parse(written, form) == ("", written, [])


def test_arguments_stream_before_the_call_is_whole():
    parser = parser_of(HERMES)
    (first,) = parser.feed('<tool_call>{"name": "f", "arguments": {"file": "ab').tool_calls
    (second,) = parser.feed("cd").tool_calls
    assert (first.name, first.arguments) == ("f", '{"file": "ab')
    assert (second.index, second.name, second.arguments) == (0, None, "cd")


def test_a_json_answer_is_not_held_back_as_a_possible_call():
    assert parser_of(LLAMA3).feed('{"city": "Pa').text == '{"city": "Pa'


def test_only_one_call_is_read_when_parallel_calls_are_off():
    assert parse(f"[TOOL_CALLS][{F}, {F}]", MISTRAL_LIST, parallel=False) == ("", "", [CALL])


@pytest.mark.parametrize(
    ("thinking", "written", "reasoning", "text"),
    [
        (ReasoningState.POSSIBLE, "\n<think>\nHm.\n</think>\n\nYes.", "Hm.", "Yes."),
        (ReasoningState.BEGUN, "Hm.</think>Yes.", "Hm.", "Yes."),
        (ReasoningState.BEGUN, "<think>Hm. </thi", "Hm. </thi", ""),
        (ReasoningState.BEGUN, "A <tool_call> tag?</think>No.", "A <tool_call> tag?", "No."),
        (ReasoningState.POSSIBLE, "</think>\nYes.", "", "Yes."),
        (ReasoningState.POSSIBLE, " A <think> tag</think>", "", " A <think> tag</think>"),
    ],
)
def test_reasoning_is_split_from_content(thinking, written, reasoning, text):
    assert parse(written, HERMES, thinking) == (reasoning, text, [])


def test_a_call_ends_reasoning_that_was_left_open_unless_a_grammar_did_not_see_it():
    written = f"Hm.<tool_call>{F}</tool_call>"
    assert parse(written, HERMES, ReasoningState.BEGUN) == ("Hm.", "", [CALL])
    assert parse(written, HERMES, ReasoningState.BEGUN, constrained=True) == (written, "", [])


NEXT = "<|end|><|start|>assistant"
ANALYSIS = f"<|channel|>analysis<|message|>Hm.{NEXT}"


@pytest.mark.parametrize(
    ("written", "text"),
    [
        ("<|channel|>commentary to=functions.f <|constrain|>json<|message|>", ""),
        ("<|channel|>commentary to=functions.f<|message|>", ""),
        ("<|channel|>analysis to=functions.f code<|message|>", ""),
        (" to=functions.f<|channel|>commentary <|constrain|>json<|message|>", ""),
        (
            f"<|channel|>commentary<|message|>Looking.{NEXT}"
            "<|channel|>commentary to=functions.f json<|message|>",
            "Looking.",
        ),
    ],
)
def test_gpt_oss_addresses_a_call_anywhere_in_a_header(written, text):
    written = f'{ANALYSIS}{written}{{"a": 1}}'
    assert parse([written], GPT_OSS) == parse(written, GPT_OSS) == ("Hm.", text, [CALL])


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>final <|constrain|>json<|message|>",
        "<|channel|>commentary to=assistant<|channel|>final<|message|>",
    ],
)
def test_gpt_oss_says_more_in_an_answers_header_than_its_template_does(header):
    assert parse(f"{ANALYSIS}{header}Yes.", GPT_OSS) == ("Hm.", "Yes.", [])


def test_an_answer_streams_from_the_end_of_its_header():
    assert parser_of(GPT_OSS).feed("<|channel|>final<|message|>Y").text == "Y"


def test_a_control_token_out_of_place_is_left_out():
    control = frozenset({"<|channel|>", "<|end|>", "<tool_call>"})
    written = "<|channel|>final<|message|>a<|channel|>b<|end|>"
    assert parse(written, GPT_OSS, control=control) == ("", "ab", [])
    assert parse('<tool_call>{"name": 3}', HERMES, control=control) == ("", '{"name": 3}', [])


def test_reasoning_that_a_control_token_opens_may_follow_content():
    written, control = "So.<|channel>thought\nHm.<channel|>", frozenset({"<|channel>"})
    assert parse(written, "google-gemma-4-31B-it", control=control) == ("Hm.", "So.", [])


def test_a_continued_answer_keeps_its_first_space_and_begins_nothing_anew():
    assert parse(f" <think>{F}", LLAMA3, continuing=True) == ("", f" <think>{F}", [])
    assert parse(f" <tool_call>{F}", HERMES, continuing=True) == ("", "", [CALL])


OTHER_FORMS = [GPT_OSS, KIMI, CODER, "google-gemma-4-31B-it", "LFM2.5-8B-A1B"]
FRAGMENTS = [
    *("<|channel|>", "<|message|>", " to=functions.", "<function=f>", "<parameter=a>", "'"),
    *("</parameter>", "</function>", "<|tool_call>call:f{", '<|"|>', "<|tool_call_start|>[f(a="),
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


@given(st.sampled_from(JSON_FORMS), CALLS, PLACES)
def test_any_calls_come_back_whole_whatever_their_arguments_hold(form, calls, places):
    reasoning, text, found = parse(cut(f"<think>Hm.</think>{write(form, calls)}", places), form)
    assert (reasoning, text) == ("Hm.", "")
    assert [(name, json.loads(arguments)) for name, arguments in found] == calls


@given(
    TEXT,
    st.sampled_from([None, *JSON_FORMS, *OTHER_FORMS]),
    st.sampled_from(ReasoningState),
    PLACES,
)
def test_any_split_gives_the_same_result(written, form, thinking, places):
    assert parse(cut(written, places), form, thinking) == parse([written], form, thinking)


@pytest.mark.parametrize("rounds", [2_000, pytest.param(100_000, marks=pytest.mark.full)])
def test_fuzzed_calls_never_raise_lose_text_or_depend_on_the_split(rounds):
    chance, with_calls = random.Random(7), 0
    for _ in range(rounds):
        form = chance.choice(JSON_FORMS)
        written = write(form, [("f", {"a": [1, 'x"}']}), (NAMES[1], {})])
        for _ in range(chance.randint(1, 5)):
            at = chance.randrange(len(written) + 1)
            written = written[:at] + chance.choice(FRAGMENTS) + written[at + chance.randint(0, 9) :]
        whole = _, text, calls = parse([written], form)
        places = [chance.randrange(len(written)) for _ in range(chance.randint(1, 40))]
        assert parse(cut(written, places), form) == whole, written
        assert calls or text == written or written.lstrip().startswith(("<think>", "</think>")), (
            written
        )
        with_calls += bool(calls)
    assert rounds / 4 < with_calls < rounds


def test_deep_and_long_text_needs_no_recursion_and_no_rereading():
    deep = '{"a": ' + "[" * 50_000
    assert parse([f'<tool_call>{{"name": "f", "arguments": {deep}'], HERMES)[2] == [["f", deep]]
    assert parse(["<tool_call>{" * 5_000], HERMES)[1] == "<tool_call>{" * 5_000
