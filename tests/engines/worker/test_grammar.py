import codecs
import json
import random

import jsonschema_rs
import pytest
from jinja2 import TemplateError

from engines.errors import Refused
from engines.messages import ChoiceConstraint, GrammarConstraint, RegexConstraint, SchemaConstraint
from engines.templates.calls import Tools
from engines.templates.markup import ReasoningState
from engines.templates.parser import Parser
from engines.worker.driver import GrammarMatcher
from engines.worker.grammar import Grammar
from engines.worker.markers import Markers
from tests.support import published
from tests.support.published import calls_message, template_of
from tests.support.scripted import EOS, byte_vocabulary, gathered

HERMES, CODER, GPT_OSS = "Qwen-Qwen3-0.6B", "Qwen3-Coder", "openai-gpt-oss-120b"
FORMS = [HERMES, CODER, GPT_OSS, "meta-llama-Llama-3.1-8B-Instruct", "google-gemma-4-31B-it"]
OVER = ReasoningState.OVER
both_vocabularies = pytest.mark.parametrize("special", [False, True], ids=["plain", "special"])

UNIT = {
    "type": "object",
    "properties": {"unit": {"$ref": "#/$defs/unit"}},
    "required": ["unit"],
    "additionalProperties": False,
    "$defs": {"unit": {"enum": ["C", "F"]}},
}
SMALL = {"type": "integer", "minimum": 0, "maximum": 9}
FORECAST = UNIT | {
    "properties": {
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        **UNIT["properties"],
        "days": {"anyOf": [SMALL, {"type": "null"}]},
        "hours": {"type": "array", "items": SMALL, "maxItems": 2},
        "on": {"type": "array", "items": {"type": "string", "format": "date"}, "maxItems": 1},
    }
}


class Model:
    """A published template, with a vocabulary whose markers are special tokens or plain text."""

    def __init__(self, name, special=False):
        self.name, self.markup = name, template_of(name).markup
        markers = published.markers_of(self.markup) if special is True else special or ()
        self.vocabulary = byte_vocabulary(*markers)
        self.markers = Markers(self.vocabulary, self.markup)

    def lark(self, wanted, state=OVER):
        grammar = Grammar(self.markers, self.markup)
        if isinstance(wanted, Tools):
            return grammar.for_calls(wanted, state)
        constraint = SchemaConstraint(wanted) if isinstance(wanted, dict) else wanted
        return grammar.for_answer(constraint, state)

    def permits(self, lark, text):
        matcher = GrammarMatcher(self.vocabulary, lark)
        for token in [*self.vocabulary.encode(text), EOS]:
            if token not in allowed(matcher):
                return False
            matcher.accept(token)
        return True

    def sample(self, lark, tools, chance):
        matcher, deltas = GrammarMatcher(self.vocabulary, lark), []
        parser = Parser(self.markup, OVER, tools, constrained=True, control=self.markers.control)
        decoder = codecs.getincrementaldecoder("utf-8")()
        while (token := chance.choice(allowed(matcher))) not in self.markers.end:
            matcher.accept(token)
            deltas.append(parser.feed(decoder.decode(self.vocabulary.bytes_of(token))))
        assert not matcher.error
        return gathered([*deltas, parser.feed("", last=True)])


def allowed(matcher):
    mask = int.from_bytes(matcher.bitmask(), "little")
    return [token for token in range(mask.bit_length()) if mask >> token & 1]


def test_a_schema_permits_only_what_follows_it():
    model = Model(HERMES)
    lark = model.lark(UNIT)
    assert model.permits(lark, '{"unit": "C"}')
    for wrong in ('{"unit": "K"}', "{}", '{"unit": "C"', '{"unit": "C"} ', '{\n\n"unit": "C"}'):
        assert not model.permits(lark, wrong)


@both_vocabularies
def test_a_model_may_reason_freely_before_its_json(special):
    model = Model(HERMES, special)
    states = (ReasoningState.BEGUN, ReasoningState.POSSIBLE, OVER)
    begun, possible, over = (model.lark(UNIT, state=state) for state in states)
    thought, answer = "a < b\n{</think>\n\n", '{"unit": "C"}'
    assert model.permits(begun, thought + answer)
    assert not model.permits(begun, f"{thought}Sure! {answer}")
    assert model.permits(possible, f"<think>{thought}{answer}")
    assert model.permits(possible, answer)
    assert not model.permits(over, f"<think>{thought}{answer}")


@pytest.mark.parametrize(
    "constraint",
    [
        ChoiceConstraint(("a1", "b")),
        RegexConstraint(r"a\d"),
        GrammarConstraint('root ::= "a" [0-9]'),
    ],
)
def test_other_constraints_follow_reasoning_too(constraint):
    model = Model(HERMES)
    lark = model.lark(constraint, ReasoningState.BEGUN)
    assert model.permits(lark, "Hm.</think>\na1")
    assert not model.permits(lark, "Hm.</think>\nab")


@both_vocabularies
def test_gpt_oss_may_write_its_headers_in_the_order_that_it_has_learnt(special):
    model = Model(GPT_OSS, special)
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    for wanted, header in ((UNIT, "final"), (Tools({"f": UNIT}), "commentary to=functions.f json")):
        lark = model.lark(wanted, ReasoningState.POSSIBLE)
        assert model.permits(lark, f'{thought}<|channel|>{header}<|message|>{{"unit": "C"}}')


def check_samples(model, parallel, rounds):
    """Whatever is sampled parses as what was asked for. Returns the most calls in one answer."""
    tools = Tools(dict.fromkeys(("get", "get_more"), FORECAST), parallel)
    lark, chance, most = model.lark(tools), random.Random(1), 0
    assert json.loads(model.sample(model.lark(UNIT), None, chance).text)["unit"] in ("C", "F")
    for _ in range(rounds):
        whole = model.sample(lark, tools, chance)
        assert whole.calls and not whole.text
        for name, written in whole.calls:
            assert name in tools.parameters
            jsonschema_rs.validate(FORECAST, json.loads(written), validate_formats=True)
        most = max(most, len(whole.calls))
    return most


def check_own_turn(model):
    """The grammar permits what the template itself prints, with reasoning if it prints that."""
    arguments = {"code": 'a < "b"\nc' if not quotes_strings(model) else "a", "days": 3}
    arguments["dry_run"] = False
    calls = [("run_code", arguments), ("run_code", arguments)][
        : 2 if model.markup.calls.separator else 1
    ]
    try:
        turn = published.turn_of(model.name, calls_message(*calls, reasoning="Hm."))
    except TemplateError:
        turn = published.turn_of(model.name, calls_message(*calls))
    opened = "Hm." in turn and model.markup.reasoning.opener.strip() not in turn
    if empty_content := model.markup.content.opener:  # Inkling's template prints it.
        turn = turn.replace(empty_content + model.markup.reasoning.closer, "")
    # JSON is held to one layout, and Inkling's template prints another.
    turn = turn.replace('"code":"', '"code": "').replace(',"days":', ', "days": ')
    turn = turn.replace(',"dry_run":', ', "dry_run": ')
    for ending in model.markup.endings:
        turn = turn.partition(ending)[0]
    turn = turn if model.markup.reasoning.opener[0] == "\n" else turn.lstrip("\n")
    state = ReasoningState.BEGUN if opened else ReasoningState.POSSIBLE
    lark = model.lark(Tools(published.PARAMETERS), state)
    assert model.permits(lark, turn.rstrip()), turn


def quotes_strings(model):
    return model.markup.calls.tagged and model.markup.calls.tagged.quoted


@both_vocabularies
@pytest.mark.parametrize("name", FORMS)
def test_a_forced_call_is_in_the_templates_markup_and_fits_its_schema(name, special):
    model = Model(name, special)
    check_own_turn(model)
    assert check_samples(model, parallel=False, rounds=10) == 1


@pytest.mark.parametrize(
    ("name", "token"),
    [("deepseek-ai-DeepSeek-V4", "\uff5cDSML\uff5c"), ("MiniMax-M3", "]<]minimax[>[")],
)
def test_a_special_token_may_be_only_part_of_a_tag(name, token):
    model = Model(name, [token])
    check_own_turn(model)
    assert check_samples(model, parallel=False, rounds=10) == 1


def test_a_string_in_tags_may_have_a_great_length_limit():
    model = Model(CODER)
    parameters = {"properties": {"a": {"type": "string", "minLength": 2, "maxLength": 50_000}}}
    lark = model.lark(Tools({"f": parameters}))
    call = "<tool_call>\n<function=f>\n<parameter=a>\n{}\n</parameter>\n</function>\n</tool_call>"
    assert model.permits(lark, call.format("a <b>\n" * 9))


def test_arguments_in_tags_follow_every_part_of_their_schema():
    model, parts = Model(CODER), [UNIT, {"properties": {"unit": {"const": "F"}}}]
    tools = Tools({"f": {"allOf": parts, "$defs": UNIT["$defs"]}}, parallel=False)
    assert model.sample(model.lark(tools), tools, random.Random(1)).calls == [
        ["f", '{"unit": "F"}']
    ]


def test_parallel_calls_may_be_forced():
    assert check_samples(Model(CODER), parallel=True, rounds=20) > 1


@pytest.mark.full
@both_vocabularies
def test_every_published_template_with_tools_has_a_grammar_for_them(subtests, special):
    for name in published.all_names():
        if template_of(name).markup.calls:
            with subtests.test(name):
                model = Model(name, special)
                check_own_turn(model)
                check_samples(model, parallel=True, rounds=15)


@pytest.mark.parametrize("name", [HERMES, CODER])
def test_what_a_tools_schema_cannot_enforce_is_ignored(name):
    model = Model(name)
    properties = {"a": {"type": "array", "uniqueItems": True}, "b": {"$ref": "#/nowhere"}}
    turn = published.turn_of(name, calls_message(("f", {"a": [1, 1], "b": "y"})))
    turn = turn[turn.index("<tool_call>") : turn.index("<|im_end|>")]
    assert model.permits(model.lark(Tools({"f": {"properties": properties}})), turn)


def test_a_continued_answer_goes_on_inside_the_schema():
    model = Model(HERMES)
    lark = model.lark(UNIT)
    assert allowed(GrammarMatcher(model.vocabulary, lark, '{"unit": "')) == [ord("C"), ord("F")]
    with pytest.raises(Refused, match="does not follow the constraint"):
        GrammarMatcher(model.vocabulary, lark, "Sure!")


def test_a_broken_constraint_allows_only_the_end():
    model = Model(HERMES)
    matcher = GrammarMatcher(model.vocabulary, model.lark(UNIT))
    matcher.accept(ord("x"))
    assert matcher.error
    assert allowed(matcher) == [EOS]
