"""Patterns as deterministic automata, which never backtrack.

An automaton can hold a text to several patterns, their lookaheads and a length all at once, which a
grammar written straight from a pattern cannot. It also leaves an engine only one parse to follow.
"""

from bisect import bisect_right
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, Protocol, TypeAlias

from engines.constraints.expressions import (
    ANY_CHARACTER,
    ANY_TEXT,
    LAST_CHARACTER,
    Alternation,
    Anchor,
    Characters,
    Concatenation,
    Expression,
    Lookahead,
    Repetition,
    walk,
)

MAX_STATES = 2_500  # Each is a rule for the engine to compile. A UUID takes 37, an address 1,500.
_END_OF_TEXT = -1


class TooComplex(Exception):
    pass


class StepLimit:
    """Bounds the time that one request's constraint may take."""

    def __init__(self, steps: int) -> None:
        self._left = steps

    def spend(self, steps: int = 1) -> None:
        self._left -= steps
        if self._left < 0:
            raise TooComplex


class Recogniser(Protocol):
    """Reads a text a character at a time. A state of `False` means that it cannot be accepted."""

    @property
    def start(self) -> Any: ...
    @property
    def sets(self) -> Iterable[Characters]:
        """Characters that are in the same ones of these are treated alike."""

    def step(self, state: Any, point: int) -> Hashable: ...
    def accepts(self, state: Any) -> bool: ...


class _Formula(NamedTuple):
    operator: str
    operands: "frozenset[_State]"


_Todo: TypeAlias = tuple[tuple[int, int], ...]
"""The parts left to match, each by its number, and for a repetition with the times matched."""
_State: TypeAlias = bool | _Todo | _Formula


class PatternRecogniser:
    """Accepts a text if the pattern is found in it. Its states are the pattern's derivatives."""

    def __init__(self, pattern: Expression, limit: StepLimit) -> None:
        root = Concatenation((ANY_TEXT, pattern))
        self._parts = {id(part): part for part in walk(root)}
        self._limit = limit
        self._known: dict[tuple[_State, int], _State] = {}
        self.start: _State = ((id(root), 0),)
        self.sets = {part for part in self._parts.values() if isinstance(part, Characters)}

    def step(self, state: _State, point: int) -> _State:
        if isinstance(state, bool):
            return state
        if (following := self._known.get((state, point))) is None:
            if isinstance(state, _Formula):
                self._limit.spend(len(state.operands))
                following = _combined(state.operator, [self.step(s, point) for s in state.operands])
            else:
                following = self._derive(state, point, state is self.start, frozenset())
            self._known[state, point] = following
        return following

    def accepts(self, state: _State) -> bool:
        return self.step(state, _END_OF_TEXT) is True

    def matches(self, text: str) -> bool:
        state = self.start
        for character in text:
            state = self.step(state, ord(character))
        return self.accepts(state)

    def _derive(self, todo: _Todo, point: int, at_start: bool, entered: frozenset[_Todo]) -> _State:
        """`entered` holds the loops begun since the last character, which must not go round."""
        if not todo:
            return True
        self._limit.spend(1 + len(todo) // 16)
        (number, times), rest = todo[0], todo[1:]

        def then(*parts: Expression) -> _State:
            return self._derive((*((id(p), 0) for p in parts), *rest), point, at_start, entered)

        match self._parts[number]:
            case Characters() as characters:
                return point in characters and (rest or True)
            case Concatenation(parts):
                return then(*parts)
            case Alternation(parts):
                return _combined("or", [then(part) for part in parts])
            case Repetition(part, least, most):
                ways = [then()] if times >= least else []
                counted = times + 1 if most is not None else min(times + 1, least)
                again = ((id(part), 0), (number, counted), *rest)
                if times != most and again not in entered:
                    ways.append(self._derive(again, point, at_start, entered | {again}))
                return _combined("or", ways)
            case Lookahead(part, negated):
                ahead = self._derive(((id(part), 0),), point, at_start, frozenset())
                return _combined("and", [_combined("nor", [ahead]) if negated else ahead, then()])
            case anchor:
                return (at_start if anchor is Anchor.START else point == _END_OF_TEXT) and then()


def _combined(operator: str, states: Sequence[_State]) -> _State:
    if operator == "nor":
        inner = _combined("or", states)
        return not inner if isinstance(inner, bool) else _Formula("nor", frozenset([inner]))
    deciding = operator == "or"
    operands: set[_State] = set()
    for state in states:
        if state is deciding:
            return deciding
        if isinstance(state, _Formula) and state.operator == operator:
            operands |= state.operands
        elif not isinstance(state, bool):
            operands.add(state)
    if len(operands) > 1:
        return _Formula(operator, frozenset(operands))
    return operands.pop() if operands else not deciding


@dataclass(frozen=True)
class LengthRecogniser:
    least: int
    most: int | None
    start = (0,)
    sets = ()

    def step(self, state: tuple[int], point: int) -> Hashable:
        if self.most is None:
            return (min(state[0] + 1, self.least),)
        return state[0] < self.most and (state[0] + 1,)

    def accepts(self, state: tuple[int]) -> bool:
        return state[0] >= self.least


@dataclass(frozen=True)
class Automaton:
    """It starts in state 0, and from each state some text is accepted. With no states, none is."""

    moves: dict[int, dict[int, Characters]]
    """For each state, the states that follow it and the characters that lead to each."""
    accepting: frozenset[int]


def intersection(recognisers: Sequence[Recogniser], limit: StepLimit) -> Automaton:
    """The automaton for the texts that all of these accept. Raises `TooComplex`."""
    classes = _classes({each for r in recognisers for each in r.sets}, limit)
    states = [tuple(recogniser.start for recogniser in recognisers)]
    numbers = {states[0]: 0}
    moves: list[dict[int, list[int]]] = []
    accepting = set()
    for number, state in enumerate(states):  # It grows meanwhile.
        if number == MAX_STATES:
            raise TooComplex
        limit.spend(len(classes))
        pairs = list(zip(recognisers, state, strict=True))
        if all(recogniser.accepts(each) for recogniser, each in pairs):
            accepting.add(number)
        moves.append({})
        for index, characters in enumerate(classes):
            point = characters.ranges[0][0]
            following = tuple([recogniser.step(each, point) for recogniser, each in pairs])
            if False not in following:
                if following not in numbers:
                    numbers[following] = len(states)
                    states.append(following)
                moves[number].setdefault(numbers[following], []).append(index)

    live = _leading_to(accepting, moves)
    unions = {tuple(indexes) for state in live for indexes in moves[state].values()}
    limit.spend(sum(len(classes[index].ranges) for each in unions for index in each))
    sets = {each: Characters.within(r for i in each for r in classes[i].ranges) for each in unions}
    return Automaton(
        {
            state: {to: sets[tuple(each)] for to, each in moves[state].items() if to in live}
            for state in sorted(live)
        },
        frozenset(accepting),
    )


def _classes(sets: set[Characters], limit: StepLimit) -> list[Characters]:
    """Split all characters into groups that no one of the sets tells apart."""
    ordered = [ANY_CHARACTER, *sets]
    edges = {edge for each in ordered for first, last in each.ranges for edge in (first, last + 1)}
    firsts = [[first for first, _ in each.ranges] for each in ordered]
    limit.spend(len(edges) * len(ordered) // 4)
    groups: dict[tuple[bool, ...], list[tuple[int, int]]] = {}
    for point, following in pairwise(sorted(edges | {LAST_CHARACTER + 1})):
        member = tuple(
            (index := bisect_right(starts, point)) > 0 and point <= each.ranges[index - 1][1]
            for each, starts in zip(ordered, firsts, strict=True)
        )
        if member[0]:
            groups.setdefault(member, []).append((point, following - 1))
    return [Characters.within(ranges) for ranges in groups.values()]


def _leading_to(goals: set[int], moves: Sequence[Iterable[int]]) -> set[int]:
    """An engine that is let into a state with no way out can neither go on nor finish."""
    sources: dict[int, list[int]] = {}
    for state, targets in enumerate(moves):
        for target in targets:
            sources.setdefault(target, []).append(state)
    found, pending = set(goals), list(goals)
    while pending:
        new = set(sources.get(pending.pop(), ())) - found
        found |= new
        pending += new
    return found
