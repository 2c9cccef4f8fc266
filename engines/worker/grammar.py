"""Holds an answer to a JSON schema or to a tool call, with llguidance."""

import json
from collections.abc import Mapping
from typing import Any, TypeAlias

from engines.worker.driver import Vocabulary
from engines.worker.markup import (
    HERMES_CLOSER,
    MISTRAL_ARGUMENTS,
    CallForm,
    Reasoning,
    ReasoningState,
)
from engines.worker.parser import Tools

Schema: TypeAlias = Mapping[str, Any]

# Given free whitespace, a model can write it until its tokens run out.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammar:
    """The answers allowed, built up one kind at a time, in llguidance's dialect of Lark."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._rules: list[str] = []
        self._answers: list[str] = []

    def allow_json(self, schema: Schema) -> None:
        self._answers.append(self._json(schema, lenient=False))

    def allow_calls(self, tools: Tools, parameters: Mapping[str, Schema]) -> None:
        form, text = tools.form, self._literal
        # A tool's schema was written to guide a model, and may use keywords that no grammar can.
        calls = [
            self._call(form, name, self._json({"type": "object", **schema}, lenient=True))
            for name, schema in parameters.items()
        ]
        call = self._rule(" | ".join(calls))
        before, between, after = {
            CallForm.HERMES: (
                text(form.opener, "\n"),
                text("\n", HERMES_CLOSER, "\n", form.opener, "\n"),
                text("\n", HERMES_CLOSER),
            ),
            CallForm.LLAMA3: (text(form.opener), text("; "), ""),
            CallForm.MISTRAL_LIST: (text(form.opener, "["), text(", "), text("]")),
            CallForm.MISTRAL_NAMED: (text(form.opener), text(form.opener), ""),
        }[form]
        more = f"({between} {call})*" if tools.parallel else ""
        self._answers.append(f"{before} {call} {more} {after}")

    def lark(self, reasoning: Reasoning | None) -> str:
        """The whole grammar. A model that reasons may do so freely before it answers."""
        thought = ""
        if reasoning and reasoning.state is ReasoningState.BEGUN:
            thought = self._thought(reasoning.closer)
        elif reasoning and reasoning.state is ReasoningState.POSSIBLE:
            thought = f"({self._literal(reasoning.opener)} {self._thought(reasoning.closer)})?"
        return "\n".join([f"start: {thought} ({' | '.join(self._answers)})", *self._rules])

    def _thought(self, closer: str) -> str:
        if self._vocabulary.special(closer) is None:
            thought = self._rule(f"/(?s:.*)/ {json.dumps(closer)}", lazy=True)
        else:
            thought = f"/(?s:.*)/ {self._literal(closer)}"
        return thought + r" /\n{1,2}/?"

    def _call(self, form: CallForm, name: str, arguments: str) -> str:
        if form is CallForm.MISTRAL_NAMED:
            return f"{self._literal(name, MISTRAL_ARGUMENTS)} {arguments}"
        key = "parameters" if form is CallForm.LLAMA3 else "arguments"
        head = f'{{"name": {json.dumps(name)}, "{key}": '
        return f'{self._literal(head)} {arguments} "}}"'

    def _json(self, schema: Schema, *, lenient: bool) -> str:
        options = {**_LAYOUT, "coerce_one_of": True, "lenient": lenient}
        return self._rule(f"%json {json.dumps({**schema, 'x-guidance': options})}")

    def _literal(self, *parts: str) -> str:
        """Fixed text. A special token does not match its own spelling, so it goes by number.

        Plain parts in a row are joined: the lexer takes the longest match, and never goes back.
        """
        terms, plain = [], ""
        for part in parts:
            if (token := self._vocabulary.special(part)) is None:
                plain += part
            else:
                terms += [json.dumps(plain), f"<[{token}]>"]
                plain = ""
        return " ".join(term for term in (*terms, json.dumps(plain)) if term != '""')

    def _rule(self, body: str, *, lazy: bool = False) -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{'[lazy]' if lazy else ''}: {body}")
        return name
