"""Holds an answer to a constraint or to tool calls, with llguidance."""

import re
from collections.abc import Iterator

from engines.constraints.compiler import as_lark
from engines.constraints.plain_schema import PlainSchema
from engines.constraints.reader import read_shape
from engines.messages import Constraint, SchemaConstraint
from engines.templates.calls import Tools
from engines.templates.markup import (
    CALL_ID,
    INDEX,
    KEY,
    NAME,
    Markup,
    ReasoningState,
    TaggedArguments,
)
from engines.templates.values import Schema, alternatives, string
from engines.worker.markers import Markers

_PLACEHOLDERS = {CALL_ID: "/[A-Za-z0-9_-]{1,40}/", INDEX: "/[0-9]{1,4}/"}
_ANY_TEXT = "/(?s:.*)/"
_SPACE = r"/[ \n]{1,4}/?"
_SINGLE_QUOTED = r"/'([^'\\]|\\.)*'/"


class Grammar:
    """One request's grammar, in llguidance's dialect of Lark.

    Its lexer takes the longest match and never goes back. So plain markup in a row is one lexeme,
    and free text shares a lexeme with the markup that ends it.
    """

    def __init__(self, markers: Markers, markup: Markup) -> None:
        self._markers, self._markup = markers, markup
        self._rules: list[str] = []
        self._terms = {text: f"<[{token}]>" for text, token in markers.special.items()}
        self._terms |= _PLACEHOLDERS
        longest_first = sorted(self._terms, key=len, reverse=True)
        self._apart = re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    def for_answer(
        self, constraint: Constraint, state: ReasoningState, *, begun: bool = False
    ) -> str:
        """If the answer has `begun`, the prompt holds all that comes before it."""
        content = self._markup.content
        opener = "" if begun else self._literal(content.opener)
        # Unless the model may close its content as it has learnt to, it sees no way to end.
        closer = _optional(self._literal(content.closer))
        return self._lark(state, f"{opener} {self._rule(as_lark(constraint))} {closer}")

    def for_calls(self, tools: Tools, state: ReasoningState) -> str:
        calls = self._markup.calls
        assert calls
        arguments = {name: self._arguments(schema) for name, schema in tools.parameters.items()}

        def any_call(*openers: str) -> str:
            return self._rule(
                " | ".join(
                    f"{self._literal(opener.replace(NAME, name))} {rule}"
                    for name, rule in arguments.items()
                    for opener in openers
                )
            )

        more = f"{any_call(calls.separator)}*" if tools.parallel and calls.separator else ""
        return self._lark(state, f"{any_call(*calls.openers)} {more} {self._literal(calls.closer)}")

    def _lark(self, state: ReasoningState, answer: str) -> str:
        """A model that reasons may do so freely before it answers."""
        reasoning, thought = self._markup.reasoning, ""
        if state in (ReasoningState.BEGUN, ReasoningState.POSSIBLE):
            thought = self._text_until(reasoning.closer.strip())
            if not self._markup.content.opener:
                thought += f" {_SPACE}"
        if state is ReasoningState.POSSIBLE:
            thought = _optional(f"{self._literal(reasoning.opener.rstrip())} {thought}")
        end = " | ".join(f"<[{token}]>" for token in sorted(self._markers.template_end))
        return "\n".join([f"start: {thought} {answer} {_optional(end)}", *self._rules])

    def _arguments(self, parameters: Schema) -> str:
        assert self._markup.calls
        if not (tagged := self._markup.calls.tagged):
            return self._json({"type": "object", **parameters})
        root = _plain({"type": "object", **parameters})
        shapes = (self._tagged(tagged, shape, root) for shape in alternatives(root, root))
        return self._rule(" | ".join(shapes) or '""')

    def _tagged(self, tagged: TaggedArguments, shape: Schema, root: Schema) -> str:
        """The arguments in the order that the model knows. An optional one may be left out."""
        properties, required = shape.get("properties", {}), shape.get("required", ())
        keys = sorted(properties, key=str.lower) if tagged.sorted_keys else list(properties)
        first = rest = '""'
        separator = self._literal(tagged.separator)
        for key in reversed(keys):
            argument = self._rule(" | ".join(self._values(tagged, key, properties[key], root)))
            needed = key in required
            first = self._rule(f"{argument} {rest}" + ("" if needed else f" | {first}"))
            rest = self._rule(f"({separator} {argument}){'' if needed else '?'} {rest}")
        return first

    def _values(
        self, tagged: TaggedArguments, key: str, schema: object, root: Schema
    ) -> Iterator[str]:
        """The ways to write one argument. What is not a plain string is written as JSON."""
        definitions = {"$defs": root.get("$defs", {})}
        for branch in list(alternatives(schema, root)) or [{}]:
            for kind in [branch["type"]] if branch else tagged.values:
                is_text = kind == "string" and not tagged.quoted
                around = tagged.values["number" if kind == "integer" else kind]
                around = tagged.values["number"] if tagged.quoted else around
                opener = tagged.before_key + key + around.opener
                closer = around.closer.replace(KEY, key)
                if is_text and "const" not in branch:
                    yield f"{self._literal(opener)} {self._text_until(closer, _limits(branch))}"
                    continue
                if is_text:  # With its closer, since one choice may be the start of another.
                    plain, *rest = self._apart.split(closer, maxsplit=1)
                    value, closer = string(branch["const"] + plain), "".join(rest)
                else:
                    value = self._json({"type": kind, **branch, **definitions})
                    value = f"({' | '.join([value, *_in_python(kind, branch)])})"
                yield f"{self._literal(opener)} {value} {self._literal(closer)}"

    def _text_until(self, closer: str, limits: str = "") -> str:
        """Free text within `limits`, up to the first closer."""
        plain, *rest = self._apart.split(closer, maxsplit=1)
        lexeme = f"({limits or _ANY_TEXT}) {string(plain if limits else plain.lstrip())}"
        text = self._rule(self._rule(lexeme, "TEXT"), lazy=not rest)
        return f"{text} {self._literal(''.join(rest))}"

    def _json(self, schema: Schema) -> str:
        """A tool's schema was written to guide a model, and may say more than a grammar can."""
        return self._rule(as_lark(SchemaConstraint(dict(schema), strict=False)))

    def _literal(self, markup: str) -> str:
        """Fixed text, up to any token that ends the turn."""
        terms = []
        for part in filter(None, self._apart.split(markup)):
            if self._markers.special.get(part) in self._markers.end:
                break
            terms.append(self._terms.get(part) or string(part))
        return " ".join(terms)

    def _rule(self, body: str, kind: str = "rule", *, lazy: bool = False) -> str:
        name = f"{kind}{len(self._rules)}"
        self._rules.append(f"{name}{'[lazy]' if lazy else ''}: {body}")
        return name


def _optional(terms: str) -> str:
    return f"({terms})?" if terms else ""


def _in_python(kind: str, schema: Schema) -> list[str]:
    """Some templates print values as Python does, so that is what their models have learnt."""
    if kind == "string":
        return [_SINGLE_QUOTED] if schema.keys() <= {"type"} else []
    words = {"boolean": (True, False), "null": (None,)}.get(kind, ())
    return [f'"{word}"' for word in words if word is schema.get("const", word)]


def _plain(schema: Schema) -> Schema:
    """The schema in a few keywords, with `allOf` merged, and each `format` as a `pattern`."""
    return PlainSchema().write(read_shape(dict(schema), strict=False))


def _limits(plain: Schema) -> str:
    """A string's length and pattern, as regular expressions that must all match."""
    limits = [f"/{plain['pattern'][1:-1] or '()'}/"] if "pattern" in plain else []
    if "minLength" in plain or "maxLength" in plain:
        limits.append(f"/(?s:.{{{plain.get('minLength', 0)},{plain.get('maxLength', '')}}})/")
    return " & ".join(limits)
