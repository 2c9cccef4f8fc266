"""Reads a client's GBNF.

Older builds of llama-server sample freely when a grammar does not compile, so its faults have to be
found here.
"""

import re
from collections.abc import Iterable
from graphlib import CycleError, TopologicalSorter

from engines.constraints.expressions import (
    ANY_CHARACTER,
    LAST_CHARACTER,
    Alternation,
    Characters,
    Concatenation,
    Expression,
    Repetition,
    Symbol,
    walk,
)
from engines.errors import Refused, Unenforceable

_MAX_DEPTH = 100  # Of groups. Each level takes a few frames of Python's stack.

_ESCAPE = r"\\(?:x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4}|U[0-9A-Fa-f]{8}|[^0-9A-Za-z]|[tnr])"
_TOKEN = re.compile(
    r"(?P<space>\s+|#.*)|(?P<head>[\w-]+)\s*::=|(?P<name>[\w-]+)"
    rf'|"(?P<text>(?:{_ESCAPE}|[^\\"])*)"|\[(?P<negated>\^?)(?P<set>(?:{_ESCAPE}|[^\\\]])*)\]'
    r"|(?P<token>!?<[^>\s]+>)|(?P<sign>[|().*?])"
    r"|\{\s*(?P<least>\d{1,10})\s*(?P<comma>,?)\s*(?P<most>\d{0,10})\s*\}"
)
_ONE = re.compile(rf"{_ESCAPE}|[^\\]")
_RANGE = re.compile(f"({_ONE.pattern})(?:-({_ONE.pattern}))?")
_TERMINAL = re.compile(  # A text, a class of one character, another class, or a token.
    rf'"((?:\\.|[^\\"])*)"|\[({_ONE.pattern})\]|\[(?:\\.|[^\\\]])*\]|<[^>\s]+>'
)
_SIGNS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


def parse_gbnf(text: str) -> dict[str, Expression]:
    """The rules by name. Raises `Refused` for a grammar that is broken."""
    bodies: dict[str, list[re.Match[str]]] = {}
    body, at = None, 0
    while at < len(text):
        token = _TOKEN.match(text, at)
        if token and token["head"]:
            body = bodies[token["head"]] = []
        elif token and body is not None and not token["space"]:
            body.append(token)
        elif not (token and token["space"]):
            raise _broken(f"line {text.count(chr(10), 0, at) + 1} cannot be read as GBNF")
        at = token.end()
    if "root" not in bodies:
        raise _broken("it has no rule `root`")
    rules = {name: _rule(name, tokens) for name, tokens in bodies.items()}
    for expression in rules.values():
        for part in walk(expression):
            if isinstance(part, Symbol) and not is_token(part.name) and part.name not in rules:
                raise _broken(f"the rule `{part.name[:100]}` is used but not defined")
    return rules


def is_token(name: str) -> bool:
    return name.endswith(">")


def characters_named(rules: str) -> set[str]:
    """Those that stand in a text, or alone in a class."""
    written = "".join(map("".join, _TERMINAL.findall(rules)))
    return {chr(_point(each)) for each in set(_ONE.findall(written))}


def refuse_left_recursion(rules: dict[str, Expression]) -> None:
    """llama.cpp cannot follow a rule that comes back to itself before it has read a character."""
    empty: set[str] = set()
    for _ in range(_MAX_DEPTH):
        found = {name for name, body in rules.items() if can_be_empty(body, empty)}
        if found == empty:
            break
        empty = found
    try:
        TopologicalSorter({name: _first(body, empty) for name, body in rules.items()}).prepare()
        looping = next((name for name, body in rules.items() if has_empty_loop(body, empty)), None)
    except CycleError as error:
        looping = error.args[1][0]
    if looping:
        raise Unenforceable(
            f"The `grammar`'s rule `{looping[:100]}` is left-recursive, or repeats what can be "
            'empty, which llama.cpp cannot follow. Write `a ::= a "x" | "y"` as `a ::= "y" "x"*`.'
        )


def has_empty_loop(expression: Expression, empty: set[str]) -> bool:
    return any(
        isinstance(part, Repetition) and part.most is None and can_be_empty(part.part, empty)
        for part in walk(expression)
    )


def can_be_empty(expression: Expression, empty: set[str]) -> bool:
    """`empty` names the rules that can."""
    match expression:
        case Concatenation(parts):
            return all(can_be_empty(part, empty) for part in parts)
        case Alternation(parts):
            return any(can_be_empty(part, empty) for part in parts)
        case Repetition(part, least):
            return least == 0 or can_be_empty(part, empty)
    return isinstance(expression, Symbol) and expression.name in empty


def _first(expression: Expression, empty: set[str]) -> Iterable[str]:
    """The rules that it can begin with."""
    match expression:
        case Symbol(name):
            yield name
        case Repetition(part):
            yield from _first(part, empty)
        case Alternation(parts) | Concatenation(parts):
            for part in parts:
                yield from _first(part, empty)
                if isinstance(expression, Concatenation) and not can_be_empty(part, empty):
                    break


def _rule(name: str, tokens: list[re.Match[str]]) -> Expression:
    groups: list[list[list[Expression]]] = [[[]]]  # Those open, each a list of alternatives.
    for token in tokens:
        parts, sign = groups[-1][-1], token["sign"]
        if sign == "|":
            groups[-1].append([])
        elif sign == "(" and len(groups) < _MAX_DEPTH:
            groups.append([[]])
        elif sign == ")" and len(groups) > 1:
            closed = _alternation(groups.pop())
            groups[-1][-1].append(closed)
        elif parts and (counts := _SIGNS.get(sign) or _counts(token)):
            parts[-1] = Repetition(parts[-1], *counts)
        elif atom := _atom(token):
            parts.append(atom)
        else:
            raise _broken(f"the rule `{name[:100]}` has a `{token[0][:100]}` that makes no sense")
    if len(groups) > 1:
        raise _broken(f"the rule `{name[:100]}` has a group that is not closed")
    return _alternation(groups[0])


def _alternation(options: list[list[Expression]]) -> Expression:
    return Alternation(tuple(Concatenation(tuple(parts)) for parts in options))


def _counts(token: re.Match[str]) -> tuple[int, int | None] | None:
    if not token["least"]:
        return None
    least = int(token["least"])
    most = (int(token["most"]) if token["most"] else None) if token["comma"] else least
    return (least, most) if most is None or least <= most else None


def _atom(token: re.Match[str]) -> Expression | None:
    if token["text"] is not None:
        points = map(_point, _ONE.findall(token["text"]))
        return Concatenation(tuple(Characters(((point, point),)) for point in points))
    if token["set"] is not None:
        ranges = [(_point(a), _point(b or a)) for a, b in _RANGE.findall(token["set"])]
        members = Characters.within((first, last) for first, last in ranges if first <= last)
        return ANY_CHARACTER - (members if token["negated"] else ~members) or None
    if name := token["name"] or token["token"]:
        return Symbol(name)
    return ANY_CHARACTER if token["sign"] == "." else None


def _point(written: str) -> int:
    if len(written) > 2:
        return min(int(written[2:], 16), LAST_CHARACTER)
    return ord({r"\t": "\t", r"\n": "\n", r"\r": "\r"}.get(written, written[-1]))


def _broken(why: str) -> Refused:
    return Refused(f"The `grammar` is not valid: {why}.")
