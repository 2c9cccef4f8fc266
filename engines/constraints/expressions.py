"""The syntax tree that regular expressions and the rules of a grammar share."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Self, TypeAlias

LAST_CHARACTER = 0x10FFFF


@dataclass(frozen=True)
class Characters:
    """Any one character of a set."""

    ranges: tuple[tuple[int, int], ...]
    """Inclusive ranges of code points, sorted and apart."""

    @classmethod
    def within(cls, ranges: Iterable[tuple[int, int]]) -> Self:
        merged: list[tuple[int, int]] = []
        for first, last in sorted(ranges):
            if merged and first <= merged[-1][1] + 1:
                merged[-1] = (merged[-1][0], max(last, merged[-1][1]))
            else:
                merged.append((first, last))
        return cls(tuple(merged))

    @classmethod
    def of(cls, text: str) -> Self:
        return cls.within((ord(character), ord(character)) for character in text)

    def __bool__(self) -> bool:
        return bool(self.ranges)

    def __contains__(self, point: int) -> bool:
        return any(first <= point <= last for first, last in self.ranges)

    def __or__(self, other: "Characters") -> "Characters":
        return Characters.within(self.ranges + other.ranges)

    def __invert__(self) -> "Characters":
        firsts = [0, *(last + 1 for _, last in self.ranges)]
        lasts = [*(first - 1 for first, _ in self.ranges), LAST_CHARACTER]
        return Characters(tuple((a, b) for a, b in zip(firsts, lasts, strict=True) if a <= b))

    def __sub__(self, other: "Characters") -> "Characters":
        return ~(~self | other)


@dataclass(frozen=True)
class Concatenation:
    parts: "tuple[Expression, ...]"


@dataclass(frozen=True)
class Alternation:
    parts: "tuple[Expression, ...]"


@dataclass(frozen=True)
class Repetition:
    part: "Expression"
    least: int = 0
    most: int | None = None


@dataclass(frozen=True)
class Lookahead:
    part: "Expression"
    negated: bool = False


class Anchor(Enum):
    START = "^"
    END = "$"


@dataclass(frozen=True)
class Symbol:
    """The name of a grammar's rule, or a token in GBNF's notation, such as `<think>`."""

    name: str


Expression: TypeAlias = (
    Characters | Concatenation | Alternation | Repetition | Lookahead | Anchor | Symbol
)

NOTHING = Concatenation(())
SURROGATES = Characters(((0xD800, 0xDFFF),))
ANY_CHARACTER = ~SURROGATES
ANY_TEXT = Repetition(ANY_CHARACTER)


def literal(text: str) -> Concatenation:
    return Concatenation(tuple(map(Characters.of, text)))


def whole(expression: Expression) -> Concatenation:
    return Concatenation((Anchor.START, expression, Anchor.END))


def absent(expression: Expression) -> Concatenation:
    """A pattern for the texts in which `expression` is not found."""
    found = Concatenation((ANY_TEXT, expression))
    return Concatenation((Anchor.START, Lookahead(found, negated=True)))


def walk(expression: Expression) -> Iterator[Expression]:
    yield expression
    match expression:
        case Concatenation(parts) | Alternation(parts):
            for part in parts:
                yield from walk(part)
        case Repetition(part) | Lookahead(part):
            yield from walk(part)


def without_counts_over(limit: int, expression: Expression) -> Expression:
    """The same, but that a repetition with a greater bound has none."""
    match expression:
        case Concatenation(parts) | Alternation(parts):
            return type(expression)(tuple(without_counts_over(limit, part) for part in parts))
        case Repetition(part, least, most):
            bound = None if most is not None and most > max(limit, least) else most
            return Repetition(without_counts_over(limit, part), least, bound)
        case Lookahead(part, negated):
            return Lookahead(without_counts_over(limit, part), negated)
    return expression


def without_assertions(pattern: Expression) -> tuple[Expression, bool]:
    """What matches all of each text in which `pattern` is found, and whether it matches no other.

    It has no anchors or lookaheads, which few grammar libraries read.
    """
    padded = _padded(_padded(_without(pattern, Lookahead), Anchor.START), Anchor.END)
    exact = not any(isinstance(part, Lookahead) for part in walk(pattern))
    exact = exact and not any(isinstance(part, Anchor) for part in walk(padded))
    return _without(padded, Anchor), exact


def _without(expression: Expression, kind: type) -> Expression:
    match expression:
        case Concatenation(parts):
            return Concatenation(tuple(_without(p, kind) for p in parts if not isinstance(p, kind)))
        case Alternation(parts):
            return Alternation(tuple(_without(part, kind) for part in parts))
        case Repetition(part, least, most):
            return Repetition(_without(part, kind), least, most)
    return NOTHING if isinstance(expression, kind) else expression


def _padded(expression: Expression, anchor: Anchor, *, anchored: bool = False) -> Expression:
    """Take the anchor off its end or, if there is none, let any text stand there."""
    at_start = anchor is Anchor.START
    match expression:
        case Alternation(parts):
            return Alternation(tuple(_padded(part, anchor, anchored=anchored) for part in parts))
        case Concatenation(parts) if parts:
            edge, rest = (parts[0], parts[1:]) if at_start else (parts[-1], parts[:-1])
            if edge is anchor:
                return _padded(Concatenation(rest), anchor, anchored=True)
            edge = _padded(edge, anchor, anchored=anchored)
            return Concatenation((edge, *rest) if at_start else (*rest, edge))
    if expression is anchor:
        return NOTHING
    if anchored:
        return expression
    return Concatenation((ANY_TEXT, expression) if at_start else (expression, ANY_TEXT))
