"""Splits what a model writes into reasoning, content and tool calls, as it writes."""

import re
from enum import Enum, auto
from functools import lru_cache

from engines.messages import Delta
from engines.templates.calls import CallPatterns, CallReader, Tools
from engines.templates.markup import MARKER, Markup, ReasoningState, atoms
from engines.templates.scanner import AHEAD, ANY, Pattern, Read, Scanner

_BETWEEN_CALLS = re.compile(r"[\s;]+")


class _Meaning(Enum):
    CALL = auto()
    REASONING = auto()
    CONTENT = auto()
    BOUNDARY = auto()
    """One part of the turn is over, and any other may begin."""
    STRAY = auto()
    """A control token out of place."""
    END = auto()


class _Patterns:
    """What to look for in each place, the first to match being the one that counts."""

    def __init__(
        self, markup: Markup, with_calls: bool, control: frozenset[str], endings: frozenset[str]
    ) -> None:
        self.meanings: dict[Pattern, _Meaning] = {}
        reasoning, content = markup.reasoning, markup.content
        self.calls = CallPatterns(markup.calls) if with_calls and markup.calls else None
        calls = list(self.calls.openers) if self.calls else []
        self.meanings |= dict.fromkeys(calls, _Meaning.CALL)
        thought = self._add(_Meaning.REASONING, reasoning.opener)
        thought_end = self._add(_Meaning.BOUNDARY, reasoning.closer.strip())
        answer = self._add(_Meaning.CONTENT, content.opener)
        answer_end = self._add(_Meaning.BOUNDARY, content.closer.strip())
        ends = self._add(_Meaning.END, *sorted(endings))
        strays = self._add(_Meaning.STRAY, *sorted(control))
        headers = []
        # If one marker ends every header, as in gpt-oss, a header holds more than templates show.
        if answer and (last := atoms(content.opener)[-1]) == atoms(reasoning.opener)[-1]:
            channel = reasoning.opener.removesuffix(last)
            headers += self._add(_Meaning.REASONING, ANY + channel + ANY + last)
            headers += self._add(_Meaning.CONTENT, ANY + last)

        def searched(patterns: list[Pattern]) -> list[Pattern]:
            return [p for p in patterns if not (p.anchored or p.markup[0].isalnum() or _is_json(p))]

        parts = thought + thought_end + answer
        self.at_start = parts + calls + headers
        # Inside bare content, a marker of reasoning that is ordinary text is only a mention.
        is_marked = answer or any(token in reasoning.opener for token in control)
        self.in_content = (
            searched(calls + (parts if is_marked else [])) + answer_end + ends + strays
        )
        self.before_reasoning = thought
        self.in_reasoning = thought_end + ends + strays
        self.calls_in_reasoning = searched(calls)

    def _add(self, meaning: _Meaning, *markups: str) -> list[Pattern]:
        patterns = [Pattern(markup.lstrip()) for markup in markups if markup.strip()]
        self.meanings |= dict.fromkeys(patterns, meaning)
        return patterns


def _is_json(pattern: Pattern) -> bool:
    """JSON with no marker before it is a call only at the start of an answer."""
    return pattern.markup.lstrip(AHEAD)[0] in "{[" and not MARKER.match(pattern.markup)


_patterns = lru_cache(maxsize=32)(_Patterns)


class _Text:
    """Gathers text, holding back white space, which is dropped if it stands beside markup."""

    def __init__(self) -> None:
        self._ready: list[str] = []
        self._space: list[str] = []

    def add(self, text: str) -> None:
        if words := text.rstrip():
            self.keep_space()
            self._ready.append(words)
        self._space.append(text[len(words) :])

    def keep_space(self) -> None:
        self._ready += self._space
        self._space.clear()

    def drop_space(self) -> None:
        self._space.clear()

    def take(self) -> str:
        text, self._ready = "".join(self._ready), []
        return text


class Parser:
    """What looks like a call but is none stays content. Without `markup`, all text is content."""

    def __init__(
        self,
        markup: Markup | None = None,
        state: ReasoningState = ReasoningState.POSSIBLE,
        tools: Tools | None = None,
        *,
        continuing: bool = False,
        constrained: bool = False,
        control: frozenset[str] = frozenset(),
        endings: frozenset[str] = frozenset(),
    ) -> None:
        """`control` spells the markup's control tokens, and `endings` what ends a turn as text."""
        self.done = False
        """Nothing more is wanted: the turn has ended, or the one call allowed is whole."""
        self._scan = Scanner()
        self._content, self._reasoning = _Text(), _Text()
        self.control, self._constrained = control, constrained
        self._parallel = tools is None or tools.parallel
        self._calls = None
        self._reading = None
        if markup:
            self._patterns = _patterns(markup, tools is not None, control, endings)
            if tools and self._patterns.calls:
                self._calls = CallReader(self._scan, self._patterns.calls, tools)
            self._reading = self._turn(state is ReasoningState.BEGUN, continuing)

    @property
    def calls(self) -> int:
        return self._calls.count if self._calls else 0

    def feed(self, text: str, *, last: bool = False, cut_off: bool = False) -> Delta | None:
        """If the last text is `cut_off`, any unfinished markup at its end is dropped."""
        if not self._reading:
            return Delta(text) if text else None
        if not self.done:
            self._scan.add(text, last=last, cut_off=cut_off)
            try:
                next(self._reading)
            except StopIteration:
                self.done = True
        pieces = self._calls.pieces() if self._calls else ()
        delta = Delta(self._content.take(), self._reasoning.take(), pieces)
        return delta if delta.text or delta.reasoning or delta.tool_calls else None

    def _turn(self, reasoning: bool, continuing: bool) -> Read[None]:
        scan, patterns, content = self._scan, self._patterns, self._content
        at_start = reasoning or not continuing
        if reasoning and not (yield from self._thought(continuing)):
            return
        while (yield from scan.peek()):
            found = None
            if at_start:
                yield from scan.skip(sink=content.add)
                found = yield from scan.match(*patterns.at_start)
            if not (found := found or (yield from scan.until(patterns.in_content, content.add))):
                break
            meaning = patterns.meanings[found.pattern]
            at_start = meaning not in (_Meaning.CONTENT, _Meaning.STRAY)
            if meaning is _Meaning.STRAY:
                continue
            if meaning is _Meaning.CALL:
                assert self._calls
                if text := (yield from self._calls.read(found)):
                    content.add(self._without_control_tokens(text))
                    at_start = False
                    continue
            content.drop_space()
            if meaning is _Meaning.END or (self.calls and not self._parallel):
                return
            if meaning is _Meaning.REASONING and not (yield from self._thought()):
                return
            if meaning is _Meaning.CALL:
                yield from scan.skip(_BETWEEN_CALLS)
            elif meaning is _Meaning.BOUNDARY:
                yield from scan.skip()
        content.keep_space()

    def _thought(self, continuing: bool = False) -> Read[bool]:
        """Read to the end of the reasoning, and say whether the turn goes on."""
        scan, patterns, reasoning = self._scan, self._patterns, self._reasoning
        if not continuing:
            yield from scan.skip()
            yield from scan.match(*patterns.before_reasoning)  # Some repeat the prompt's opener.
            yield from scan.skip()
        # Some models go straight from reasoning to a call. A grammar would not have checked it.
        sought = ([] if self._constrained else patterns.calls_in_reasoning) + patterns.in_reasoning
        while found := (yield from scan.until(sought, reasoning.add)):
            meaning = patterns.meanings[found.pattern]
            if meaning is _Meaning.CALL:
                assert self._calls
                if text := (yield from self._calls.read(found, offered_only=True)):
                    reasoning.add(self._without_control_tokens(text))
                    continue
            if meaning is not _Meaning.STRAY:
                if meaning is _Meaning.END or (self.calls and not self._parallel):
                    return False
                yield from scan.skip()
                return True
        return False

    def _without_control_tokens(self, text: str) -> str:
        for token in self.control:
            text = text.replace(token, "")
        return text
