"""Reads and writes regular expressions.

JSON Schema's are JavaScript's, but clients send Python's and Rust's too, so all three are read.
As in JavaScript, `\\d` and `\\w` are ASCII.
"""

import re

from engines.constraints.expressions import (
    ANY_CHARACTER,
    LAST_CHARACTER,
    Alternation,
    Anchor,
    Characters,
    Concatenation,
    Expression,
    Lookahead,
    Repetition,
)
from engines.constraints.unicode_properties import unicode_property

MAX_PATTERN_CHARACTERS = 20_000  # zod's longest, for IPv6, has about 700.
_MAX_DEPTH = 40  # Of groups. Each level takes a few frames of Python's stack.

_DIGITS = Characters(((0x30, 0x39),))
_WORD = _DIGITS | Characters(((0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)))
_LINE_ENDS = Characters.of("\n\r\u2028\u2029")
_SPACES = Characters.of(" \t\v\f\xa0\u1680\u202f\u205f\u3000\ufeff") | _LINE_ENDS
_SPACES |= Characters(((0x2000, 0x200A),))
_ESCAPES = {
    **dict(zip("dwsDWS", (_DIGITS, _WORD, _SPACES, ~_DIGITS, ~_WORD, ~_SPACES), strict=True)),
    **{name: Characters.of(text) for name, text in zip("tnrfv0", "\t\n\r\f\v\0", strict=True)},
}
_ANCHORS = {"^": Anchor.START, r"\A": Anchor.START}
_ANCHORS |= dict.fromkeys(("$", r"\Z", r"\z"), Anchor.END)
_SHORT_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}

_FLAGS = re.compile(r"\(\?([isu]+)\)")
_ANCHOR = re.compile(r"[$^]|\\[AZz]")
_GROUP = re.compile(r"\((?:\?(?::|(?P<look>[=!])|P?<\w+>)|(?!\?))")
# A lazy quantifier matches the same texts as a greedy one.
_QUANTIFIER = re.compile(r"(?:([*+?])|\{(?=,?\d)(\d{0,10})(,?)(\d{0,10})\})\??")
_CODE_POINT = re.compile(
    r"\\(?:[xu]\{([0-9A-Fa-f]{1,6})\}|x([0-9A-Fa-f]{2})|u([0-9A-Fa-f]{4})|U([0-9A-Fa-f]{8}))"
)
_PROPERTY = re.compile(r"\\([pP])(?:\{([\w=]{1,50})\}|([A-Z]))")
_DIGITS_AFTER_ESCAPE = re.compile(r"(?<=\\x..)[0-9A-Fa-f]+")
_POSIX_CLASS = re.compile(r"\[:\^?[a-z]+:\]")


class PatternError(ValueError):
    """A pattern is broken, or uses what no grammar can express. The message says which."""


def parse_pattern(text: str) -> Expression:
    if len(text) > MAX_PATTERN_CHARACTERS:
        raise PatternError(f"it is over {MAX_PATTERN_CHARACTERS:,} characters long")
    return _PatternParser(text).parse()


def write_pattern(expression: Expression, allowed: Characters = ANY_CHARACTER) -> str:
    """Write one that has no assertions, in the notation that every regex library and GBNF share.

    Each set of characters is cut down to those `allowed`, if it has any of them.
    """
    match expression:
        case Characters():
            return character_class(expression - ~allowed or expression)
        case Concatenation(parts):
            return "".join(write_pattern(part, allowed) for part in parts)
        case Alternation(parts):
            return f"({'|'.join(write_pattern(part, allowed) for part in parts)})"
        case Repetition(part, least, most) if text := write_pattern(part, allowed):
            return (text if isinstance(part, Characters) else f"({text})") + quantifier(least, most)
    return ""


def character_class(characters: Characters) -> str:
    """Negated if that is shorter, as it is for most wide sets."""
    negated = ANY_CHARACTER - characters
    shorter = negated and LAST_CHARACTER in characters
    ranges = "".join(
        _escaped(first) if first == last else f"{_escaped(first)}-{_escaped(last)}"
        for first, last in (negated if shorter else characters).ranges
    )
    # vLLM's reader of GBNF takes every hexadecimal digit that follows a `\x`.
    ranges = _DIGITS_AFTER_ESCAPE.sub(lambda run: "".join(map(_hexadecimal, run[0])), ranges)
    return f"[^{ranges}]" if shorter else f"[{ranges}]"


def quantifier(least: int, most: int | None) -> str:
    short = {counts: sign for sign, counts in _SHORT_COUNTS.items()}.get((least, most))
    return short or f"{{{least},{'' if most is None else most}}}"


def _escaped(point: int) -> str:
    return chr(point) if point >= 0x80 or chr(point).isalnum() else _hexadecimal(chr(point))


def _hexadecimal(character: str) -> str:
    return f"\\x{ord(character):02X}"


class _PatternParser:
    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0
        self._flags = flags[1] if (flags := self._take(_FLAGS)) else ""

    def parse(self) -> Expression:
        expression = self._alternation(0)
        if self._at < len(self._text):
            raise PatternError("it closes a group that was not opened")
        return expression

    def _alternation(self, depth: int) -> Expression:
        if depth > _MAX_DEPTH:
            raise PatternError(f"its groups are nested over {_MAX_DEPTH} deep")
        options: list[list[Expression]] = [[]]
        while self._ahead(1) not in ("", ")"):
            if self._skip("|"):
                options.append([])
            else:
                options[-1].append(self._repeated(self._atom(depth)))
        parts = tuple(each[0] if len(each) == 1 else Concatenation(tuple(each)) for each in options)
        return parts[0] if len(parts) == 1 else Alternation(parts)

    def _repeated(self, part: Expression) -> Expression:
        if not (found := self._take(_QUANTIFIER)):
            return part
        if found[1]:
            return Repetition(part, *_SHORT_COUNTS[found[1]])
        least = int(found[2] or 0)
        most = (int(found[4]) if found[4] else None) if found[3] else least
        if most is not None and most < least:
            raise PatternError("it has a count whose bounds are out of order")
        return Repetition(part, least, most)

    def _atom(self, depth: int) -> Expression:
        if anchor := self._take(_ANCHOR):
            return _ANCHORS[anchor[0]]
        if group := self._take(_GROUP):
            inner = self._alternation(depth + 1)
            if not self._skip(")"):
                raise PatternError("it has a group that is not closed")
            return Lookahead(inner, negated=group["look"] == "!") if group["look"] else inner
        if self._ahead(1) == "(":
            raise PatternError(f"it has a lookbehind or another special group, `{self._ahead(4)}`")
        if self._take(_QUANTIFIER):
            raise PatternError("it has a quantifier with nothing to repeat")
        if self._skip("."):
            return ANY_CHARACTER if "s" in self._flags else ANY_CHARACTER - _LINE_ENDS
        characters = self._class() if self._skip("[") else self._folded(self._character())
        if not (characters := characters - ~ANY_CHARACTER):
            raise PatternError("it has a class that no whole character is in")
        return characters

    def _class(self) -> Characters:
        negated = self._skip("^")
        ranges: list[tuple[int, int]] = []
        # A first `]` is a member in Python. In JavaScript, `[^]` is any character.
        literal_bracket = re.match(r"\][^\[\]]*\]", self._ahead(200)) is not None
        while (literal_bracket and not ranges) or not self._skip("]"):
            if self._take(_POSIX_CLASS):
                raise PatternError("it has a POSIX class")
            first = self._character()
            if _is_single(first) and self._ahead(2) != "-]" and self._skip("-"):
                if not _is_single(last := self._character()):
                    first |= last | Characters.of("-")
                elif last.ranges < first.ranges:
                    raise PatternError("it has a range whose ends are out of order")
                else:
                    first = Characters(((first.ranges[0][0], last.ranges[0][0]),))
            ranges += first.ranges
        members = self._folded(Characters.within(ranges))
        return ~members if negated else members

    def _character(self) -> Characters:
        if code := self._take(_CODE_POINT):
            point = int(code[code.lastindex or 0], 16)
            if point > LAST_CHARACTER:
                raise PatternError(f"`{code[0]}` is not a character")
            return Characters(((point, point),))
        if named := self._take(_PROPERTY):
            members = unicode_property(named[2] or named[3])
            if not members:
                raise PatternError(f"`{named[0]}` is not a Unicode property that is known here")
            return members if named[1] == "p" else ~members
        escaped, character = self._skip("\\"), self._ahead(1)
        if not character:
            raise PatternError("it ends within a class or an escape")
        self._at += 1
        if not (escaped and character.isascii() and character.isalnum()):
            return Characters.of(character)
        if character not in _ESCAPES:
            raise PatternError(f"it has the escape `\\{character}`")
        return _ESCAPES[character]

    def _folded(self, characters: Characters) -> Characters:
        if "i" not in self._flags:
            return characters
        letters = "".join(chr(point) for point in range(0x41, 0x7B) if point in characters)
        return characters | Characters.of(letters.swapcase())

    def _ahead(self, length: int) -> str:
        return self._text[self._at : self._at + length]

    def _skip(self, character: str) -> bool:
        found = self._ahead(1) == character
        self._at += found
        return found

    def _take(self, token: re.Pattern[str]) -> re.Match[str] | None:
        if found := token.match(self._text, self._at):
            self._at = found.end()
        return found


def _is_single(characters: Characters) -> bool:
    return characters.ranges[0][0] == characters.ranges[-1][1]
