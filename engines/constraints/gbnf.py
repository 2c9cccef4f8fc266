"""Writes GBNF in the part of its syntax that llama.cpp and vLLM both compile."""

import re
from collections.abc import Callable, Sequence
from typing import TypeAlias

from engines.constraints.automata import Automaton, TooComplex
from engines.constraints.expressions import (
    Alternation,
    Characters,
    Concatenation,
    Expression,
    Repetition,
    Symbol,
)
from engines.constraints.patterns import character_class, quantifier

EMPTY = '""'
MAX_RULES = 100_000  # With each repetition written out, as llama.cpp does.
_BLOCK = 1000  # llama.cpp refuses a count of 2,000, or takes it for no bound at all.
_CLASS = re.compile(r"\[[^\]]+\]")
_ESCAPES = {point: f"\\u{point:04X}" for point in (*range(0x20), 0x7F)}
_ESCAPES |= str.maketrans({'"': '\\"', "\\": "\\\\", "\n": "\\n", "\r": "\\r", "\t": "\\t"})


Spelling: TypeAlias = Callable[[Characters], Sequence[str]]
"""Gives the terms that stand for one of a set of characters."""


def as_itself(characters: Characters) -> list[str]:
    return [character_class(characters)]


def quoted(text: str) -> str:
    return f'"{text.translate(_ESCAPES)}"'


class GbnfWriter:
    """Its methods add rules, and return a term to use in others. They raise `TooComplex`."""

    def __init__(self, prefix: str = "r", *, for_llamacpp: bool = True) -> None:
        self._prefix, self.for_llamacpp = prefix, for_llamacpp
        self._bodies: dict[str, str] = {}
        self._names: dict[str, str] = {}
        self._size = 0

    def rules(self) -> str:
        return "".join(f"{name} ::= {body}\n" for name, body in self._bodies.items())

    def reserve(self) -> str:
        """A name for a rule that refers to itself, to be defined later."""
        self._grow(1)
        self._bodies[name := f"{self._prefix}{len(self._bodies)}"] = EMPTY
        return name

    def define(self, name: str, *alternatives: str) -> str:
        self._bodies[name] = " | ".join(alternatives)
        return name

    def rule(self, *alternatives: str) -> str:
        if (body := " | ".join(alternatives)) in self._bodies:
            return body
        if body not in self._names:
            self._names[body] = self.define(self.reserve(), body)
        return self._names[body]

    def repeat(self, term: str, least: int, most: int | None) -> str:
        if most == 0:
            return EMPTY
        if not self.for_llamacpp or max(least, most or 0) <= _BLOCK:
            # vLLM has a quick way with a class that is repeated, but not with a rule.
            body = (term if _CLASS.fullmatch(term) else self.rule(term)) + quantifier(least, most)
            if self.for_llamacpp and body not in self._names:
                self._grow(most or least)
            return self.rule(body)
        # Whole blocks and then a part of one. Only one parse outlasts each block.
        block = self.repeat(term, _BLOCK, _BLOCK)
        if least:
            blocks, rest = divmod(least, _BLOCK)
            first = f"{self.repeat(block, blocks, blocks)} {self.repeat(term, rest, rest)}"
            return self.rule(f"{first} {self.repeat(term, 0, most and most - least)}")
        blocks, rest = divmod(most or 0, _BLOCK)
        return self.rule(
            f"{self.repeat(block, 0, blocks - 1)} {self.repeat(term, 0, _BLOCK - 1)}",
            f"{self.repeat(block, blocks, blocks)} {self.repeat(term, 0, rest)}",
        )

    def automaton(self, automaton: Automaton, spell: Spelling = as_itself) -> str:
        names = {state: self.reserve() for state in automaton.moves}
        for state, moves in automaton.moves.items():
            ways = [
                f"{self._short(way)} {names[to]}"
                for to, each in moves.items()
                for way in spell(each)
            ]
            self.define(names[state], *ways, *([EMPTY] if state in automaton.accepting else []))
        return names[0]

    def expression(
        self,
        expression: Expression,
        spell: Spelling = as_itself,
        symbol: Callable[[str], str] = str,
    ) -> str:
        """It must have no assertions."""

        def term(part: Expression) -> str:
            match part:
                case Characters():
                    return ways[0] if len(ways := spell(part)) == 1 else self.rule(*ways)
                case Symbol(name):
                    return symbol(name)
                case Alternation(parts):
                    return self.rule(*map(term, parts))
                case Concatenation(parts) if parts:
                    return " ".join(map(term, parts))
                case Repetition(inner, least, most):
                    return self.repeat(term(inner), least, most)
            return EMPTY

        return self.rule(term(expression))

    def _short(self, term: str) -> str:
        return self.rule(term) if len(term) > 200 else term  # A Unicode category takes kilobytes.

    def _grow(self, rules: int) -> None:
        self._size += rules
        if self._size > MAX_RULES:
            raise TooComplex
