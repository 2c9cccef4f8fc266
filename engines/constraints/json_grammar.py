"""Writes the grammar of a shape's JSON."""

import json
from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction
from functools import cache
from itertools import combinations

from engines.constraints.automata import (
    MAX_STATES,
    Automaton,
    LengthRecogniser,
    PatternRecogniser,
    StepLimit,
    TooComplex,
    intersection,
)
from engines.constraints.expressions import (
    ANY_CHARACTER,
    Alternation,
    Characters,
    Expression,
    absent,
    literal,
    whole,
    without_assertions,
    without_counts_over,
)
from engines.constraints.gbnf import EMPTY, GbnfWriter, Spelling, as_itself, quoted
from engines.constraints.gbnf_parser import has_empty_loop
from engines.constraints.numbers import number_recognisers
from engines.constraints.patterns import character_class
from engines.constraints.reader import cannot_enforce
from engines.constraints.shapes import (
    ANY_OBJECT,
    ANY_STRING,
    ANY_VALUE,
    ArrayShape,
    Bound,
    EnumShape,
    NumberShape,
    ObjectShape,
    RefShape,
    Shape,
    StringShape,
    UnionShape,
)
from engines.errors import Unenforceable

UNESCAPED = ANY_CHARACTER - Characters(((0, 0x1F), (0x22, 0x22), (0x5C, 0x5C)))
"""The characters that stand for themselves in a JSON string."""

_SHORT_ESCAPES = {'"': '"', "\\": "\\", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
_QUOTE, _BACKSLASH = quoted('"'), quoted("\\")
_HEX = "[0-9a-fA-F]"
# Half of a surrogate pair is no character, and most parsers refuse it.
_UNICODE_ESCAPE = (
    f'"u" (([0-9a-cefA-CEF] {_HEX} | [dD] [0-7]) {_HEX} {_HEX}'
    f' | [dD] [89abAB] {_HEX} {_HEX} "\\\\u" [dD] [c-fC-F] {_HEX} {_HEX})'
)
# Given free rein, a model can write spaces or digits until its tokens run out.
_SPACE = '"" | " " | "\\n" [ \\t]{0,24}'
_INTEGER = '"-"? ("0" | [1-9] [0-9]{0,19})'
_NUMBER = f'{_INTEGER} ("." [0-9]{{1,17}})? ([eE] [+-]? [0-9] [0-9]?)?'
_BEYOND_REACH = 1_000_000  # No answer is so long that a greater bound on a count could matter.
_MAX_COUNTED = 512  # Characters. vLLM takes 12 ms or more to compile the rule for each.
_SMALL_COUNT = 16  # In a pattern, a greater one is a limit on length more than a part of its form.
_MAX_UNIQUE_VALUES = 8  # It takes a rule for each subset.
_ANY_OF_THE_TYPES = UnionShape(
    (
        *(ANY_OBJECT, ArrayShape((), ANY_VALUE), ANY_STRING),
        *(NumberShape(integer=False), EnumShape((True, False, None))),
    )
)


class JsonGrammar:
    """If not `strict`, a string or a number whose keywords cannot be enforced is left free."""

    def __init__(self, writer: GbnfWriter, limit: StepLimit, *, strict: bool) -> None:
        self._writer, self._limit, self._strict = writer, limit, strict
        self._names: dict[Shape, str] = {}
        self._space = writer.rule(_SPACE)
        self._comma = f'"," {self._space}'
        self._spell = cache(self._spelling)
        self._string, self._number = cache(self._string_rule), cache(self._number_rule)

    def rule(self, shape: Shape) -> str:
        if shape not in self._names:
            self._names[shape] = self._writer.reserve()
            self._writer.define(self._names[shape], *self._alternatives(shape))
        return self._names[shape]

    def _alternatives(self, shape: Shape) -> Sequence[str]:
        match shape:
            case EnumShape(values):
                return list(dict.fromkeys(map(_constant, values)))
            case UnionShape(options):
                return [self.rule(option) for option in options]
            case RefShape(target):
                return [self.rule(target)]
            case ArrayShape():
                return self._enclosed("[]", self._items(shape), empty=shape.least == 0)
            case ObjectShape():
                empty = not (shape.required or shape.least)
                return self._enclosed("{}", self._members(shape), empty=empty)
            case StringShape(patterns, least, most, path):
                if rule := self._string(patterns, least, _reachable(most)):
                    return [rule]
                if self._strict:
                    why = "no string of the right length and `format` fits it, or it is too complex"
                    raise Unenforceable(cannot_enforce("pattern", path, why))
                return [self.rule(ANY_STRING)]
            case NumberShape(integer, low, high, multiple, path):
                if rule := self._number(integer, low, high, multiple):
                    return [rule]
                if self._strict:
                    keyword = "multipleOf" if multiple else "minimum" if low else "maximum"
                    raise Unenforceable(
                        cannot_enforce(keyword, path, "its numbers need too many digits")
                    )
                return [_INTEGER if integer else _NUMBER]
        return self._alternatives(_ANY_OF_THE_TYPES)

    def _enclosed(self, brackets: str, inner: str | None, *, empty: bool) -> list[str]:
        opener, closer = f"{quoted(brackets[0])} {self._space}", quoted(brackets[1])
        filled = [f"{inner} {self._space} {closer}"] if inner else []
        return [f"{opener} {self._writer.rule(*filled, *([closer] if empty else []))}"]

    def _items(self, shape: ArrayShape) -> str | None:
        """One item or more."""
        writer, most = self._writer, _reachable(shape.most)
        if most == 0:
            return None
        if shape.unique and not shape.prefix and isinstance(shape.rest, EnumShape):
            values = self._alternatives(shape.rest)
            if shape.least <= len(values) <= _MAX_UNIQUE_VALUES:
                return self._distinct(values, shape.least, most or len(values))
        firsts = [self.rule(item) for item in shape.prefix or filter(None, [shape.rest])]
        tail = EMPTY
        if shape.rest:
            more = max(0, shape.least - len(firsts)), most and most - len(firsts)
            tail = writer.repeat(f"{self._comma} {self.rule(shape.rest)}", *more)
        for index in range(len(firsts) - 1, 0, -1):
            item = f"{self._comma} {firsts[index]} {tail}"
            tail = writer.rule(item) if index < shape.least else writer.rule(item, EMPTY)
        return f"{firsts[0]} {tail}"

    def _distinct(self, values: Sequence[str], least: int, most: int) -> str:
        after: dict[frozenset[str], str] = {}  # What may follow the values written so far.
        for count in range(min(most, len(values)), -1, -1):
            for used in map(frozenset, combinations(values, count)):
                comma, unused = self._comma if used else "", [v for v in values if v not in used]
                ways = [f"{comma} {v} {after[used | {v}]}" for v in unused if count < most]
                ending = [EMPTY] if count >= max(least, 1) else []
                after[used] = self._writer.rule(*ways, *ending)
        return after[frozenset()]

    def _members(self, shape: ObjectShape) -> str | None:
        """One property or more: those declared, in order, and then any others."""
        writer, least, most = self._writer, max(shape.least, 1), _reachable(shape.most)
        colon = f'":" {self._space}'
        others = [
            f"{key} {colon} {self.rule(value)}"
            for names, value in shape.others
            if (key := self._other_name(names, list(shape.properties)))
        ]
        # What may follow, by how many have been written. With no most, counting stops at the least.
        top = min(least if most is None else most, len(shape.properties))
        self._limit.spend(top * len(shape.properties))
        following: dict[int, str] = {}
        for count in range(top + 1):
            fewest, room = max(0, least - count), most and most - count
            if others and count:
                following[count] = writer.repeat(
                    f"{self._comma} {writer.rule(*others)}", fewest, room
                )
            elif others and room != 0:
                other = writer.rule(*others)
                more = writer.repeat(f"{self._comma} {other}", fewest - 1, room and room - 1)
                following[count] = writer.rule(f"{other} {more}")
            elif not fewest:
                following[count] = EMPTY
        for name, value in reversed(shape.properties.items()):
            member, later = f"{_constant(name)} {colon} {self.rule(value)}", following
            following = {}
            for count in range(top + 1):
                rest = later.get(min(count + 1, top)) if count != most else None
                ways = [f"{self._comma if count else ''} {member} {rest}"] if rest else []
                if name not in shape.required and count in later:
                    ways.append(later[count])
                if ways:
                    following[count] = writer.rule(*ways)
        return following.get(0)

    def _other_name(self, names: StringShape, declared: list[str]) -> str | None:
        patterns = names.patterns
        if declared:
            patterns += (absent(whole(Alternation(tuple(map(literal, declared))))),)
        return self._string(patterns, names.least, _reachable(names.most))

    def _string_rule(
        self, patterns: tuple[Expression, ...], least: int, most: int | None
    ) -> str | None:
        if patterns:
            text = pattern_rule(self._writer, patterns, least, most, self._limit, self._spell)
        else:
            text = self._free_text(least, most)
        return text and self._writer.rule(f"{_QUOTE} {text} {_QUOTE}")

    def _free_text(self, least: int, most: int | None) -> str:
        """With a rule for each character, since vLLM takes 0.2 s a token over a repeated rule."""
        writer, ways = self._writer, self._spell(ANY_CHARACTER)

        def then(rest: str) -> list[str]:
            return [f"{way} {rest}" for way in ways]

        if least > MAX_STATES:
            return writer.repeat(writer.rule(*ways), least, most)
        if most is None:
            text = writer.reserve()
            writer.define(text, *then(text), EMPTY)
        elif most - least <= _MAX_COUNTED:
            text = EMPTY
            for _ in range(most - least):
                text = writer.rule(*then(text), EMPTY)
        elif writer.for_llamacpp:
            text = writer.repeat(writer.rule(*ways), 0, most - least)
        else:  # This bounds only each run between escapes, and leaves the sum to the check.
            run, text = writer.repeat(ways[0], 0, most - least), writer.reserve()
            writer.define(text, f"{run} {writer.rule(f'{ways[1]} {text}', EMPTY)}")
        for _ in range(least):
            text = writer.rule(*then(text))
        return text

    def _number_rule(
        self, integer: bool, low: Bound | None, high: Bound | None, multiple: Fraction | None
    ) -> str | None:
        if not (low or high or multiple):
            return self._writer.rule(_INTEGER if integer else _NUMBER)
        recognisers = number_recognisers(NumberShape(integer, low, high, multiple), self._limit)
        try:
            automaton = intersection(recognisers, self._limit)
        except TooComplex:  # A multiple with too many remainders is left to the check.
            automaton = intersection(recognisers[:1], self._limit)
        return self._writer.automaton(automaton) if automaton.moves else None

    def _spelling(self, characters: Characters) -> list[str]:
        """The ways to write one of these within a string: as it is, and then escaped."""
        ways = [character_class(plain)] if (plain := characters - ~UNESCAPED) else []
        letters = "".join(b for a, b in _SHORT_ESCAPES.items() if ord(a) in characters)
        if characters == ANY_CHARACTER:
            short = character_class(Characters.of(letters + "/"))
            ways.append(f"{_BACKSLASH} {self._writer.rule(short, _UNICODE_ESCAPE)}")
        elif letters:
            ways.append(f"{_BACKSLASH} {character_class(Characters.of(letters))}")
        return ways or [quoted(f"\\u{characters.ranges[0][0]:04x}")]


def pattern_rule(
    writer: GbnfWriter,
    patterns: Sequence[Expression],
    least: int,
    most: int | None,
    limit: StepLimit,
    spell: Spelling = as_itself,
) -> str | None:
    """A rule for the texts of this length that all the patterns are found in, if one can be had.

    A length or a count that would take too many states is left to the check of the finished answer.
    """

    def as_automaton(patterns: Sequence[Expression]) -> Automaton | None:
        recognisers = [PatternRecogniser(pattern, limit) for pattern in patterns]
        for length in dict.fromkeys([(least, most), (least, None), (0, None)]):
            with suppress(TooComplex, RecursionError):
                return intersection([*recognisers, LengthRecogniser(*length)], limit)
        return None

    if (automaton := as_automaton(patterns)) is None:
        # Such as `^.{1,10000}$`, which has too many states but is easy to write as it stands.
        expression, exact = without_assertions(patterns[0])
        if exact and len(patterns) == 1 and not has_empty_loop(expression, set()):
            return writer.expression(expression, spell)
        automaton = as_automaton([without_counts_over(_SMALL_COUNT, each) for each in patterns])
    return writer.automaton(automaton, spell) if automaton and automaton.moves else None


def _constant(value: object) -> str:
    return quoted(json.dumps(value, ensure_ascii=False))


def _reachable(most: int | None) -> int | None:
    return None if most is None or most > _BEYOND_REACH else most
