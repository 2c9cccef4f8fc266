"""A constraint in each of the forms that engines take. These block, so call them in a thread."""

import json
import string
from functools import lru_cache
from typing import NamedTuple

import msgspec

from engines.constraints.automata import StepLimit, TooComplex
from engines.constraints.expressions import Expression, whole, without_assertions
from engines.constraints.gbnf import GbnfWriter, quoted
from engines.constraints.gbnf_parser import (
    characters_named,
    is_token,
    parse_gbnf,
    refuse_left_recursion,
)
from engines.constraints.json_grammar import UNESCAPED, JsonGrammar, pattern_rule
from engines.constraints.patterns import PatternError, parse_pattern, write_pattern
from engines.constraints.plain_schema import MAX_COUNT, PlainSchema
from engines.constraints.reader import read_shape
from engines.constraints.subschemas import JsonSchema
from engines.errors import Refused, Unenforceable
from engines.messages import (
    ChoiceConstraint,
    Constraint,
    GrammarConstraint,
    RegexConstraint,
    SchemaConstraint,
)

_MAX_STEPS = 1_500_000  # A few seconds. A date takes 4,000.
_KEPT = 32  # A client sends the same constraint again and again.
# SentencePiece can write the last, though it reads it as a space.
_IN_ANY_VOCABULARY = frozenset(
    f"{string.ascii_letters}{string.digits}{string.punctuation} \t\r\n\u2581"
)
# Given free whitespace, a model can write it until its tokens run out.
_LARK_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Gbnf(NamedTuple):
    start: str
    """The rule that the answer begins with. It is not called `root`, so others can lead to it."""
    rules: str
    tokens: frozenset[str] = frozenset()
    """The tokens that a client's grammar names, with a `!` before those that it forbids."""
    characters: frozenset[str] = frozenset()
    """Those that it names, and that a vocabulary may have no way to spell."""

    @property
    def text(self) -> str:
        return f"root ::= {self.start}\n{self.rules}"


def as_gbnf(constraint: Constraint, *, for_llamacpp: bool = True) -> Gbnf:
    """llama.cpp cannot follow left recursion, or take a large count as it stands."""
    return _gbnf(msgspec.json.encode(constraint), for_llamacpp)


@lru_cache(_KEPT)
def _gbnf(encoded: bytes, for_llamacpp: bool) -> Gbnf:
    constraint: Constraint = msgspec.json.decode(encoded, type=Constraint)
    writer, limit = GbnfWriter(for_llamacpp=for_llamacpp), StepLimit(_MAX_STEPS)
    try:
        match constraint:
            case SchemaConstraint(schema, strict):
                start = JsonGrammar(writer, limit, strict=strict).rule(
                    read_shape(schema, strict=strict)
                )
            case ChoiceConstraint(choices):
                start = writer.rule(*map(quoted, choices))
            case RegexConstraint(pattern):
                start = pattern_rule(writer, [read_regex(pattern)], 0, None, limit) or ""
                if not start:
                    raise Unenforceable(
                        "The `regex` matches no text, or is too complex to enforce."
                    )
            case GrammarConstraint():
                return _rewritten(constraint, writer)
    except (TooComplex, RecursionError):
        raise Unenforceable(
            "The constraint is too large to enforce. Use fewer `properties`, `pattern`s or rules, "
            "or lower its counts, such as `maxLength` and `maxItems`."
        ) from None
    return _written(start, writer)


def _rewritten(constraint: GrammarConstraint, writer: GbnfWriter) -> Gbnf:
    if constraint.syntax != "gbnf":
        raise Unenforceable("This engine cannot enforce a `grammar` in Lark. Write it in GBNF.")
    rules = parse_gbnf(constraint.grammar)
    if writer.for_llamacpp:
        refuse_left_recursion(rules)
    names, tokens = {name: writer.reserve() for name in rules}, set()

    def symbol(name: str) -> str:
        if is_token(name):
            tokens.add(name)
        return names.get(name, name)

    for name, body in rules.items():
        writer.define(names[name], writer.expression(body, symbol=symbol))
    return _written(names["root"], writer)._replace(tokens=frozenset(tokens))


def _written(start: str, writer: GbnfWriter) -> Gbnf:
    rules = writer.rules()
    return Gbnf(start, rules, characters=frozenset(characters_named(rules) - _IN_ANY_VOCABULARY))


def read_regex(pattern: str) -> Expression:
    try:
        return whole(parse_pattern(pattern))
    except PatternError as error:
        raise Refused(f"The `regex` cannot be enforced, because {error}.") from None


def as_plain_schema(constraint: SchemaConstraint) -> JsonSchema:
    """For a server that takes only a schema, and gives it to llama.cpp's converter."""
    shape = read_shape(constraint.schema, strict=constraint.strict)
    return PlainSchema(UNESCAPED, MAX_COUNT).write(shape)


def as_lark(constraint: Constraint) -> str:
    """The body of a rule, in llguidance's dialect of Lark."""
    match constraint:
        case SchemaConstraint(schema, strict):
            try:
                plain = PlainSchema().write(read_shape(schema, strict=strict))
            except (Unenforceable, RecursionError):
                if strict:
                    raise
                plain = {"type": "object"}
            options = _LARK_LAYOUT | {"lenient": not strict}
            return f"%json {json.dumps(plain | {'x-guidance': options})}"
        case ChoiceConstraint(choices):
            return " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)
        case RegexConstraint(pattern):
            expression, exact = without_assertions(read_regex(pattern))
            if exact:
                return f"/{write_pattern(expression) or '()'}/"
        case GrammarConstraint(grammar, "lark"):
            return f"%lark {{\n{grammar}\n}}"
    from llguidance.gbnf_to_lark import gbnf_to_lark

    return f"%lark {{\n{gbnf_to_lark(as_gbnf(constraint, for_llamacpp=False).text)}\n}}"
