import json
import random

import pytest

from engines.errors import Refused
from engines.worker.driver import Constraint
from engines.worker.grammar import Grammar
from engines.worker.markup import CallForm, Reasoning, ReasoningState
from engines.worker.parser import Parser, Tools
from tests.support.scripted import EOS, byte_vocabulary, gathered

PLAIN = byte_vocabulary()
TAGGED = byte_vocabulary("<think>", "</think>", "<tool_call>", "</tool_call>")
both_vocabularies = pytest.mark.parametrize("vocabulary", [PLAIN, TAGGED], ids=["plain", "tagged"])

UNIT = {
    "type": "object",
    "properties": {"unit": {"$ref": "#/$defs/unit"}},
    "required": ["unit"],
    "additionalProperties": False,
    "$defs": {"unit": {"enum": ["C", "F"]}},
}


def allowed(constraint):
    mask = int.from_bytes(constraint.bitmask(), "little")
    return [token for token in range(mask.bit_length()) if mask >> token & 1]


def permits(vocabulary, lark, text):
    constraint = Constraint(vocabulary, lark)
    for token in [*vocabulary.encode(text), EOS]:
        if token not in allowed(constraint):
            return False
        constraint.accept(token)
    return True


def json_grammar(vocabulary, schema, thinking=None):
    grammar = Grammar(vocabulary)
    grammar.allow_json(schema)
    return grammar.lark(Reasoning(thinking) if thinking else None)


def test_a_schema_permits_only_what_follows_it():
    lark = json_grammar(PLAIN, UNIT)
    assert permits(PLAIN, lark, '{"unit": "C"}')
    for wrong in ('{"unit": "K"}', "{}", '{"unit": "C"', '{"unit": "C"} ', '{\n\n"unit": "C"}'):
        assert not permits(PLAIN, lark, wrong)


@both_vocabularies
def test_a_model_may_reason_freely_before_its_json(vocabulary):
    begun, possible, over = (
        json_grammar(vocabulary, UNIT, thinking)
        for thinking in (ReasoningState.BEGUN, ReasoningState.POSSIBLE, ReasoningState.OVER)
    )
    thought, answer = "a < b\n{</think>\n\n", '{"unit": "C"}'
    assert permits(vocabulary, begun, thought + answer)
    assert not permits(vocabulary, begun, f"{thought}Sure! {answer}")
    assert permits(vocabulary, possible, f"<think>{thought}{answer}")
    assert permits(vocabulary, possible, answer)
    assert not permits(vocabulary, over, f"<think>{thought}{answer}")


@both_vocabularies
@pytest.mark.parametrize("form", CallForm)
@pytest.mark.parametrize("parallel", [True, False])
def test_whatever_a_forced_call_samples_is_parsed_as_valid_calls(vocabulary, form, parallel):
    tools = Tools(form, ("get", "get_more"), parallel)
    grammar = Grammar(vocabulary)
    grammar.allow_calls(tools, dict.fromkeys(tools.names, UNIT))
    chance, counts, names = random.Random(1), set(), set()
    for _ in range(20):
        constraint, parser, deltas = (
            Constraint(vocabulary, grammar.lark(None)),
            Parser(None, tools),
            [],
        )
        while (token := chance.choice(allowed(constraint))) != EOS:
            constraint.accept(token)
            deltas.append(parser.feed(vocabulary.text_of(token)))
        whole = gathered([*deltas, parser.feed("", last=True)])
        assert (constraint.error, whole.text) == ("", "")
        assert all(json.loads(arguments)["unit"] in "CF" for _, arguments in whole.calls)
        counts.add(len(whole.calls))
        names.update(name for name, _ in whole.calls)
    assert (min(counts), max(counts) > 1, names) == (1, parallel, set(tools.names))


def test_a_keyword_that_cannot_be_enforced_is_refused_in_a_format_and_ignored_in_a_tool():
    schema = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
    with pytest.raises(Refused, match="uniqueItems"):
        Constraint(PLAIN, json_grammar(PLAIN, schema))
    grammar = Grammar(PLAIN)
    grammar.allow_calls(Tools(CallForm.MISTRAL_NAMED, ["f"]), {"f": schema})
    assert permits(PLAIN, grammar.lark(None), '[TOOL_CALLS]f[ARGS]{"a": [1, 1]}')


def test_a_continued_answer_goes_on_inside_the_schema():
    lark = json_grammar(PLAIN, UNIT)
    assert allowed(Constraint(PLAIN, lark, '{"unit": "')) == [ord("C"), ord("F")]
    with pytest.raises(Refused, match="does not follow the schema"):
        Constraint(PLAIN, lark, "Sure!")


def test_a_broken_constraint_allows_only_the_end():
    constraint = Constraint(PLAIN, json_grammar(PLAIN, UNIT))
    constraint.accept(ord("x"))
    assert constraint.error
    assert allowed(constraint) == [EOS]
