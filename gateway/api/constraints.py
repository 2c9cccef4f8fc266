"""Every server's way of asking for an answer in a given form, as one `Constraint`."""

from collections.abc import Container, Iterator
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
from msgspec import Meta, Struct

from engines import offload
from engines.messages import (
    ChoiceConstraint,
    Constraint,
    GrammarConstraint,
    RegexConstraint,
    SchemaConstraint,
)
from gateway.api.sampling import Sampling, present
from gateway.api.validation import invalid

MAX_CONSTRAINT_BYTES = 2**20  # Eight times what OpenAI allows a schema's names and values.

SchemaOrJson: TypeAlias = Annotated[dict[str, Any] | str, Meta(description="A JSON Schema.")]
Choices: TypeAlias = Annotated[list[str], Meta(min_length=1)]
GrammarText: TypeAlias = Annotated[str, Meta(description="In GBNF or Lark.")]

_ANY_OBJECT = SchemaConstraint({"type": "object"})


class NamedSchema(Struct, kw_only=True):
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any]
    strict: bool | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class StructuredOutputs(Struct, forbid_unknown_fields=True):
    """A misspelt member would leave the answer free. The last four only tune vLLM's grammars."""

    json: SchemaOrJson | None = None
    json_object: bool | None = None
    choice: Choices | None = None
    regex: str | None = None
    grammar: GrammarText | None = None
    structural_tag: Annotated[Any, Meta(description="Not supported.")] = None
    whitespace_pattern: str | None = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None
    disable_fallback: bool | None = None


class ConstrainedSampling(Sampling, kw_only=True):
    """The first is OpenAI's, the next two are llama.cpp's, and the rest are vLLM's."""

    response_format: ResponseFormat | None = None
    json_schema: SchemaOrJson | None = None
    grammar: GrammarText | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: SchemaOrJson | None = None
    guided_choice: Choices | None = None
    guided_regex: str | None = None
    guided_grammar: GrammarText | None = None

    def constraint(self, sent: Container[str]) -> Constraint | None:
        """`sent` names the request's own fields, any of which overrides the model's defaults."""
        if not (found := dict(self._constraints())):
            return None
        found = {at: each for at, each in found.items() if at.partition(".")[0] in sent} or found
        # Some clients ask for JSON in one field, and give its schema in another.
        wanted = {at: each for at, each in found.items() if each not in (None, _ANY_OBJECT)}
        if not wanted:
            return _ANY_OBJECT if _ANY_OBJECT in found.values() else None
        (param, constraint), *others = wanted.items()
        for other_param, other in others:
            if _essence(other) != _essence(constraint):
                raise invalid(other_param, f"It differs from `{param}`. Send only one of the two.")
        if len(msgspec.json.encode(constraint)) > MAX_CONSTRAINT_BYTES:
            raise invalid(param, f"It is over {MAX_CONSTRAINT_BYTES:,} bytes. Send a smaller one.")
        return constraint

    def _constraints(self) -> Iterator[tuple[str, Constraint | None]]:
        if self.response_format:
            yield "response_format", _of_format(self.response_format)
        if self.json_schema is not None:
            yield "json_schema", _of_schema(self.json_schema, "json_schema")
        if self.grammar:
            yield "grammar", _of_grammar(self.grammar)
        if outputs := self.structured_outputs:
            yield from _of_outputs(outputs, "structured_outputs.")
        guided = self.guided_choice, self.guided_regex, self.guided_grammar
        if self.guided_json is not None or any(guided):
            yield from _of_outputs(StructuredOutputs(self.guided_json, None, *guided), "guided_")


def _of_format(wanted: ResponseFormat) -> Constraint | None:
    if wanted.type == "text":
        return None
    if named := wanted.json_schema:
        envelope = present(name=named.name, description=named.description, strict=named.strict)
        return SchemaConstraint(named.schema, named.strict is not False, envelope)
    if wanted.schema:
        return SchemaConstraint(wanted.schema, wanted.strict is not False)
    if wanted.type == "json_schema":
        raise invalid("response_format.json_schema", "This field is required.")
    return _ANY_OBJECT


def _of_outputs(outputs: StructuredOutputs, prefix: str) -> Iterator[tuple[str, Constraint | None]]:
    if outputs.structural_tag is not None:
        raise invalid(f"{prefix}structural_tag", "Not supported. Use `tools`, or a `grammar`.")
    if outputs.json is not None:
        yield f"{prefix}json", _of_schema(outputs.json, f"{prefix}json")
    if outputs.json_object:
        yield f"{prefix}json_object", _ANY_OBJECT
    if outputs.choice:
        yield f"{prefix}choice", ChoiceConstraint(tuple(outputs.choice))
    if outputs.regex:
        yield f"{prefix}regex", RegexConstraint(outputs.regex)
    if outputs.grammar:
        yield f"{prefix}grammar", _of_grammar(outputs.grammar)


def _of_schema(schema: dict[str, Any] | str, param: str) -> Constraint | None:
    if schema == "":
        return None
    if isinstance(schema, str):
        try:
            schema = offload.decode(schema, dict[str, Any])
        except (msgspec.DecodeError, RecursionError) as error:
            raise invalid(param, f"Expected a JSON Schema: {error}.") from None
    if isinstance(schema.get("schema"), dict) and "type" not in schema:  # As in `response_format`.
        return SchemaConstraint(schema["schema"], schema.get("strict") is not False)
    return SchemaConstraint(schema) if schema else _ANY_OBJECT


def _of_grammar(text: str) -> GrammarConstraint:
    is_lark = any(line.lstrip(" ?").startswith(("start:", "start :")) for line in text.splitlines())
    return GrammarConstraint(text, "lark" if is_lark and "root ::=" not in text else "gbnf")


def _essence(constraint: Constraint | None) -> object:
    return constraint.schema if isinstance(constraint, SchemaConstraint) else constraint
