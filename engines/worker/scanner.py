"""Reads text that has not all arrived: stop strings, and a scanner to build parsers on.

Each of the scanner's reads is a generator that yields while it cannot yet decide. A parser built
from them reads like one for whole text, and its result cannot depend on how the text was split.
"""

import re
from collections.abc import Callable, Generator, Iterable
from typing import TypeAlias, TypeVar

T = TypeVar("T")
Read: TypeAlias = Generator[None, None, T]
Sink: TypeAlias = Callable[[str], object]

_SPACES = re.compile(r"\s+")
_PLAIN_IN_STRING = re.compile(r'[^"\\]+')


def undecided(text: str, marker: str) -> int:
    """How many characters at the end of `text` could be the start of `marker`."""
    start = text.find(marker[0], max(len(text) - len(marker) + 1, 0))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return len(text) - start if start >= 0 else 0


class Stops:
    """Passes text on until a stop string, holding back only what might become one."""

    def __init__(self, stops: Iterable[str]) -> None:
        self.strings = [stop for stop in stops if stop]
        self._held = ""
        self.found: str | None = None

    def feed(self, text: str, *, last: bool = False) -> str:
        if self.found is not None:
            return ""
        text = self._held + text
        # The string that is complete first wins, as it would if text came a character at a time.
        matches = [(at + len(s), at, s) for s in self.strings if (at := text.find(s)) >= 0]
        if matches:
            _, start, self.found = min(matches)
            return text[:start]
        held = 0 if last else max((undecided(text, stop) for stop in self.strings), default=0)
        safe = len(text) - held
        self._held = text[safe:]
        return text[:safe]


class Scanner:
    def __init__(self) -> None:
        self._text = ""
        self._whole = False
        self.position = 0

    def add(self, text: str, *, last: bool) -> None:
        self._text += text
        self._whole = last

    def since(self, position: int) -> str:
        return self._text[position : self.position]

    def peek(self) -> Read[str]:
        """The next character, which is empty only at the end."""
        while self.position == len(self._text) and not self._whole:
            yield
        return self._text[self.position : self.position + 1]

    def accept(self, literal: str) -> Read[bool]:
        """Pass over `literal` if it comes next."""
        while (ahead := self._text[self.position : self.position + len(literal)]) != literal:
            if self._whole or not literal.startswith(ahead):
                return False
            yield
        self.position += len(literal)
        return True

    def skip(self, run: re.Pattern[str] = _SPACES, sink: Sink | None = None) -> Read[None]:
        """Pass over a run of one class of characters."""
        while (yield from self.peek()) and (match := run.match(self._text, self.position)):
            self._take(match.end() - self.position, sink)

    def until(self, marker: str | None, sink: Sink) -> Read[None]:
        """Hand over everything before `marker`, or before the end."""
        while True:
            ahead = self._text[self.position :]
            if marker and (found := ahead.find(marker)) >= 0:
                return self._take(found, sink)
            held = undecided(ahead, marker) if marker and not self._whole else 0
            self._take(len(ahead) - held, sink)
            if self._whole:
                return None
            yield

    def json_value(self, sink: Sink | None = None) -> Read[str]:
        """Pass over one JSON value, by its brackets and quotes alone, and return it as written.

        A `<` outside a string ends it too, so that a missing bracket does not swallow the next tag.
        """
        start, depth = self.position, 0
        while (char := (yield from self.peek())) and char != "<" and (depth or char not in ",:}]"):
            self._take(1, sink)
            if char == '"':
                yield from self._rest_of_string(sink)
            depth += (char in "{[") - (char in "}]")
            if not depth and char in '"}]':
                break
        return self.since(start)

    def _rest_of_string(self, sink: Sink | None) -> Read[None]:
        while True:
            yield from self.skip(_PLAIN_IN_STRING, sink)
            char = yield from self.peek()
            self._take(len(char), sink)
            if char != "\\":
                return
            self._take(len((yield from self.peek())), sink)

    def _take(self, length: int, sink: Sink | None) -> None:
        if sink and length:
            sink(self._text[self.position : self.position + length])
        self.position += length
