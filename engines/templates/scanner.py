"""Reads text that has not all arrived, in time that is linear in its length.

Each of the scanner's reads is a generator that yields while it cannot yet decide. A parser built
from them reads like one for whole text, and its result cannot depend on how the text was split.
"""

import re
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from engines.templates.markup import CALL_ID, INDEX, KEY, MARKER, NAME, atoms

T = TypeVar("T")
Read: TypeAlias = Generator[None, None, T]
Sink: TypeAlias = Callable[[str], object]

ANY = "\ue00e"
"""In a pattern, any short text on one line that does not hold the pattern's last marker."""
AHEAD = "\ue00f"
"""In a pattern, the place from which text must be there but is left unread."""

# Every part of a pattern has a greatest length, so a place in the text is reread only so often.
_GAP = r"\s{0,64}+"
_PLACEHOLDERS = {
    CALL_ID: r"[\w-]{1,64}+",
    INDEX: r"\d{1,6}+",
    AHEAD: "(?P<ahead>)",
}
_SPACES = re.compile(r"\s+")
_PLAIN_IN_STRING = re.compile(r"""[^"'\\]+""")


class Pattern:
    """Markup as a model may write it, which is with more or less white space than its template.

    If it is `expected`, then any start of it that the text ends in is markup, and not content.
    """

    def __init__(self, markup: str, *, expected: bool = False) -> None:
        self.markup, self.expected = markup, expected
        steps = list(_steps(markup))
        self.whole = re.compile("".join(steps))
        self.begun = re.compile("".join(rf"(?:{step}|\Z)" for step in steps) + r"\Z")
        self.anchored = markup.lstrip()[0] in (NAME, ANY)
        """True if it may begin with any character, so that it cannot be searched for."""
        self.initials = markup[0] + markup.lstrip()[0]


def _steps(markup: str) -> Iterator[str]:
    body = markup.strip()
    # White space before the markup could as well end the text, so no more of it is taken.
    yield from (f"{re.escape(space)}?+" for space in markup[: markup.index(body)])
    parts = [atom for atom in atoms(body) if not atom.isspace()]
    for place, part in enumerate(parts):
        if place and parts[place - 1] != AHEAD:
            yield _GAP
        next_char = re.escape("".join(parts[place + 1 : place + 2])[:1])
        if part == NAME:
            yield rf"""([^\s<>\[\]{{}}()"'=,{next_char}]{{1,128}}+)"""
        elif part == KEY:
            yield rf"([^\s/)\]}}][^\n{next_char}]{{0,127}}+)"
        elif part == ANY:
            yield rf"(?:(?!{re.escape(parts[-1])}).){{0,96}}?"
        elif part in _PLACEHOLDERS:
            yield _PLACEHOLDERS[part]
        else:
            yield from map(re.escape, part)
    if parts[-1].isalpha() and markup[-1].isspace():
        yield r"\s"


@dataclass(frozen=True)
class Found:
    pattern: Pattern
    text: str
    word: str
    """The name or key in it, if it has one."""


class Scanner:
    def __init__(self) -> None:
        self._text = ""
        self._position = 0
        self._whole = False
        self.cut_off = False
        """The text has ended, and not where the model would have ended it."""
        self.record: list[str] | None = None
        """While this is a list, all that is read is added to it."""

    def add(self, text: str, *, last: bool, cut_off: bool) -> None:
        self._text = self._text[self._position :] + text
        self._position, self._whole, self.cut_off = 0, last, cut_off

    def peek(self) -> Read[str]:
        """The next character, which is empty only at the end."""
        while self._position == len(self._text) and not self._whole:
            yield
        return self._text[self._position : self._position + 1]

    def take(self, length: int, sink: Sink | None = None) -> None:
        text = self._text[self._position : self._position + length]
        self._position += len(text)
        if self.record is not None:
            self.record.append(text)
        if sink and text:
            sink(text)

    def accept(self, literal: str, sink: Sink | None = None) -> Read[bool]:
        """Pass over `literal` if it comes next, or over what was cut off of it."""
        while (ahead := self._text[self._position : self._position + len(literal)]) != literal:
            if not literal.startswith(ahead):
                return False
            if self._whole:
                self.take(len(ahead) if self.cut_off else 0)
                return False
            yield
        self.take(len(literal), sink)
        return True

    def skip(self, run: re.Pattern[str] = _SPACES, sink: Sink | None = None) -> Read[None]:
        """Pass over a run of one class of characters."""
        while (yield from self.peek()) and (match := run.match(self._text, self._position)):
            self.take(match.end() - self._position, sink)

    def match(self, *patterns: Pattern) -> Read[Found | None]:
        """Pass over the first of the patterns that comes next, or over what was cut off of one."""
        for pattern in patterns:
            while not (match := pattern.whole.match(self._text, self._position)):
                if not pattern.begun.match(self._text, self._position):
                    break
                if self._whole:
                    if self._ends_in(pattern):
                        self.take(len(self._text))
                        return None
                    break
                yield
            if match:
                end = match.start("ahead") if AHEAD in pattern.markup else match.end()
                text = self._text[self._position : end]
                self.take(len(text))
                return Found(pattern, text, next(filter(None, match.groups()), ""))
        return None

    def until(self, patterns: Sequence[Pattern], sink: Sink) -> Read[Found | None]:
        """Hand over the text up to the first place where a pattern matches, or to the end."""
        initials = re.escape("".join(pattern.initials for pattern in patterns))
        plain = re.compile(f"[^{initials}]+" if initials else "(?s).+")
        while True:
            yield from self.skip(plain, sink)
            if not (yield from self.peek()):
                return None
            if found := (yield from self.match(*patterns)):
                return found
            self.take(1, sink)

    def value(self, sink: Sink, *, quotes: str = '"', raw_quote: str = "") -> Read[None]:
        """Hand over one value of JSON or the like, found by its brackets and quotes alone.

        A `<` outside a string ends it too, so that a missing bracket does not swallow the next tag.
        """
        depth = 0
        while char := (yield from self.peek()):
            if raw_quote and (yield from self.accept(raw_quote, sink)):
                while (yield from self.peek()) and not (yield from self.accept(raw_quote, sink)):
                    self.take(1, sink)
                continue
            if char == "<" or (not depth and char in ",:}])"):
                return
            self.take(1, sink)
            if char in quotes:
                yield from self._rest_of_string(char, sink)
            depth += (char in "{[(") - (char in "}])")
            if not depth and char in quotes + "}])":
                return

    def _rest_of_string(self, quote: str, sink: Sink) -> Read[None]:
        while True:
            yield from self.skip(_PLAIN_IN_STRING, sink)
            char = yield from self.peek()
            self.take(1, sink)
            if char in (quote, ""):
                return
            if char == "\\":
                yield from self.peek()
                self.take(1, sink)

    def _ends_in(self, pattern: Pattern) -> bool:
        """True if the rest of the text, which could begin the pattern, is taken for markup."""
        rest = self._text[self._position :].strip()
        if pattern.expected or not self.cut_off:
            return pattern.expected
        return bool(MARKER.search(rest)) if pattern.anchored else not rest.isalnum() and rest != ""
