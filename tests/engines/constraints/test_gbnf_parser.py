import pytest

from engines.constraints.compiler import as_gbnf
from engines.constraints.gbnf_parser import characters_named
from engines.errors import Refused, Unenforceable
from engines.messages import GrammarConstraint
from tests.support.schemas import allows


def rewritten(grammar):
    return as_gbnf(GrammarConstraint(grammar)).text


def test_a_rewritten_grammar_allows_the_same():
    grammar = rewritten(r'''
        # A list.
        root ::= "[" ( item ("," item){0,2} )? "]" .?
        item ::= [^\]\x2c-] | "\"#\n" | root
    ''')  # fmt: skip
    texts = ["[]", '[a,"#\n,[é]]!', "[a,b,c,d]", "[-]", "[,]"]
    assert [allows(grammar, text) for text in texts] == [True, True, False, False, False]


@pytest.mark.parametrize(
    ("grammar", "why"),
    [
        ('start ::= "a"', "no rule `root`"),
        ("root ::= a", "`a` is used but not defined"),
        ('root ::= "a"\nb ::= "\\d"', "line 2"),
        ('"a"', "line 1"),
        ('root ::= ("a"', "not closed"),
        ('root ::= "a")', r"`\)`"),
        ('root ::= "a"{3,2}', "`.3,2.`"),
        ("root ::= [z-a]", r"`\[z-a\]`"),
    ],
)
def test_a_broken_grammar_is_refused_with_its_fault(grammar, why):
    with pytest.raises(Refused, match=why):
        rewritten(grammar)


@pytest.mark.parametrize(
    "grammar", ['root ::= a "x" | "y"\na ::= "z"? root', 'root ::= a*\na ::= "z"?']
)
def test_left_recursion_is_left_to_an_engine_that_can_follow_it(grammar):
    assert as_gbnf(GrammarConstraint(grammar), for_llamacpp=False)
    with pytest.raises(Unenforceable, match="left-recursive"):
        rewritten(grammar)


def test_the_characters_that_a_grammar_names_are_not_those_of_its_ranges():
    rules = r'root ::= <|"|> [^\x00-\x1F"] "a\"\u0004" [\x00] [^b] [é] [\]c]'
    assert characters_named(rules) == set('a"\x04\0é')
