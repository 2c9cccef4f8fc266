import re
from random import Random

import pytest

from engines.constraints.automata import PatternRecogniser, StepLimit, TooComplex
from engines.constraints.expressions import Characters, without_assertions
from engines.constraints.patterns import PatternError, parse_pattern, write_pattern


def finds(pattern, text):
    return PatternRecogniser(parse_pattern(pattern), StepLimit(100_000)).matches(text)


def generated(random, depth=3):
    if not depth:
        return random.choice(["a", "b", ".", r"\d", "[^a]", "[a-b1]", r"\W", "^", "$", ""])
    left, right = generated(random, depth - 1), generated(random, depth - 1)
    count = random.choice(["*", "+", "?", "*?", "{2}", "{,2}", "{1,}"])
    look = f"(?{random.choice('=!')}{left}){right}"
    return random.choice([left + right, f"{left}|{right}", f"(?:{left}){count}{right}", left, look])


def test_generated_patterns_match_what_pythons_do():
    random = Random(0)
    for pattern in (generated(random) for _ in range(250)):
        expression, exact = without_assertions(parse_pattern(pattern))
        for text in ("".join(random.choices("ab1-", k=length)) for length in (0, 1, 2, 3, 3, 5)):
            expected = bool(re.search(pattern, text))
            assert finds(pattern, text) == expected, (pattern, text)
            rewritten = bool(re.fullmatch(write_pattern(expression, Characters.of("ab1-")), text))
            assert rewritten == expected or (rewritten and not exact), (pattern, text)


@pytest.mark.parametrize(
    ("pattern", "found", "not_found"),
    [
        (r"^[\w-.]+\/\_$", "a-b./_", "a b/_"),
        (r"^(?<year>\d)(?P<x>[^])$", "1\n", "١a"),  # noqa: RUF001
        (r"\A[]a]{}\z", "]{}", "b{}"),
        (r"(?i)^\p{Nd}[^a]b$", "1cB", "1Ab"),
        (r"^\p{Han}\p{Extended_Pictographic}$", "潮😀", "a😀"),
        (r"^\u{1F600}\x41\u00e9$", "😀Aé", "A"),
    ],
)
def test_other_languages_patterns_are_read(pattern, found, not_found):
    assert finds(pattern, found) and not finds(pattern, not_found)


@pytest.mark.parametrize(
    "pattern",
    [
        "(a",
        "a)",
        "[a",
        "*",
        "a{2,1}",
        "[b-a]",
        r"(a)\1",
        r"\bx",
        r"\p{Unheard}",
        "[[:alpha:]]",
        "(" * 99,
    ],
)
def test_what_cannot_be_read_is_not_guessed_at(pattern):
    with pytest.raises(PatternError):
        parse_pattern(pattern)


def test_matching_never_backtracks_and_its_work_is_bounded():
    assert not finds("^(a+)+$", "a" * 5000 + "b")
    with pytest.raises(TooComplex):
        finds("a.{500}b", "a" * 5000)
