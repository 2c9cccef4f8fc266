import json
from random import Random

import pytest
from llguidance import LLMatcher, LLTokenizer

from engines.constraints.compiler import as_gbnf, as_lark, as_plain_schema
from engines.errors import Unenforceable
from engines.messages import ChoiceConstraint, GrammarConstraint, RegexConstraint, SchemaConstraint
from tests.support.schemas import broken_keywords, generated_schema, sentence

BYTES = LLTokenizer("byte")


def llguidance_allows(constraint, text):
    matcher = LLMatcher(BYTES, f"start: answer\nanswer: {as_lark(constraint)}", log_level=0)
    assert not matcher.get_error()
    return matcher.consume_tokens(BYTES.tokenize_str(text)) and matcher.is_accepting()


@pytest.mark.parametrize("seed", range(30))
def test_other_engines_are_given_a_schema_that_admits_the_same_answers(seed):
    constraint = SchemaConstraint(generated_schema(random := Random(seed))[0], strict=False)
    text = sentence(as_gbnf(constraint).text, random)
    # Ollama's converter is kept from the characters that need an escape.
    assert "\\" in text or not broken_keywords(as_plain_schema(constraint), text)
    assert not LLMatcher.validate_grammar(f"start: {as_lark(constraint)}", BYTES)


@pytest.mark.parametrize(
    "constraint",
    [
        ChoiceConstraint(('é/"1', "")),
        RegexConstraint(r'^[^a]/"\d$'),
        RegexConstraint(r'(?!a)./"\d'),
        GrammarConstraint('root ::= [^a] "/\\"" [0-9]{1,2}'),
        GrammarConstraint('start: /[^a]/ "/\\"" N\nN: /[0-9]/', "lark"),
    ],
)
def test_llguidance_enforces_each_kind_of_text(constraint):
    assert llguidance_allows(constraint, 'é/"1') and not llguidance_allows(constraint, 'a/"1')


def test_a_schema_that_refers_to_itself_does_so_through_its_definitions():
    plain = as_plain_schema(SchemaConstraint({"properties": {"next": {"$ref": "#"}}}))
    assert '"#"' not in json.dumps(plain)
    assert broken_keywords(plain, '{"next": {"next": {"next": 1}}}') == {"type"}


def test_a_constraint_too_large_for_an_engine_is_refused():
    schema = {"properties": {str(n): {"maxItems": n} for n in range(1000)}}
    with pytest.raises(Unenforceable, match="too large"):
        as_gbnf(SchemaConstraint(schema))
