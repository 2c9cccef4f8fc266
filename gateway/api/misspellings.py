"""Finds misspelt keys at any depth of a default. A request's own types would skip them."""

from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from typing import Any, TypeAlias

from msgspec import Struct

from engines.constraints.subschemas import all_subschemas
from gateway.config.errors import KeyPath

Problems: TypeAlias = Iterator[tuple[KeyPath, str]]

# One slip in a name of eight letters. Real neighbours, such as `top_a` and `top_p`, are below it.
MISSPELT = 0.87
SIMILAR = 0.7
_MISSPELT_KEYWORD = 0.75  # One slip in four letters. Authors may add keywords of their own.

# The members of the objects that have no type here, since they go to an engine as they are.
_MEMBERS = {
    "reasoning": ("effort", "enabled", "exclude", "max_tokens", "summary"),
    "thinking": ("type", "budget_tokens", "display"),
    "repetition_detection": ("min_count", "min_pattern_size", "max_pattern_size"),
}
_TEMPLATE_VARIABLES = (
    *("enable_thinking", "thinking", "thinking_budget", "reasoning_effort"),
    *("preserve_thinking", "clear_thinking"),
)
_SCHEMAS = ("schema", "json_schema", "json", "guided_json", "parameters")
_KEYWORDS = """
    $schema $id $ref $defs $anchor $comment definitions title description default examples example
    type enum const format nullable deprecated allOf anyOf oneOf not if then else properties
    required additionalProperties patternProperties propertyNames unevaluatedProperties
    minProperties maxProperties dependentRequired dependentSchemas dependencies items prefixItems
    additionalItems unevaluatedItems contains minContains maxContains minItems maxItems
    uniqueItems pattern minLength maxLength minimum maximum exclusiveMinimum exclusiveMaximum
    multipleOf id name schema strict
""".split()  # noqa: SIM905


def closest(name: str, known: Iterable[str], likeness: float) -> str | None:
    by_lower = {each.lower(): each for each in known}
    return next(map(by_lower.get, get_close_matches(name.lower(), by_lower, 1, likeness)), None)


def misspelt_within(key: str, value: Any, typed: object) -> Problems:
    """`typed` is what the field's own type made of the value."""
    if isinstance(value, list) and isinstance(typed, list):
        for index, members in enumerate(zip(value, typed, strict=True)):
            yield from _under(index, misspelt_within(key, *members))
    elif not isinstance(value, dict):
        return
    elif isinstance(typed, Struct):
        yield from _strangers(value, typed.__struct_fields__, SIMILAR)
        for name in filter(value.__contains__, typed.__struct_fields__):
            yield from _under(name, misspelt_within(name, value[name], getattr(typed, name)))
    elif key in _SCHEMAS:
        for schema in all_subschemas(value):
            for (keyword, *_), problem in _strangers(schema, _KEYWORDS, _MISSPELT_KEYWORD):
                yield (), f"`{keyword}` in this schema: {problem}"
    elif key == "chat_template_kwargs":
        # A template takes any variable, and any text for true: `enable_thinking: off` is on.
        if not isinstance(value.get("enable_thinking"), int | None):
            yield ("enable_thinking",), "this should be true or false, without quotes"
        yield from _strangers(value, _TEMPLATE_VARIABLES, MISSPELT)
    else:
        yield from _strangers(value, _MEMBERS.get(key, ()), SIMILAR)


def _strangers(value: dict[str, Any], known: Iterable[str], likeness: float) -> Problems:
    for name in value:
        if name not in known and (meant := closest(name, known, likeness)):
            yield (name,), f"unknown field; did you mean `{meant}`?"


def _under(step: str | int, problems: Problems) -> Problems:
    return (((step, *path), problem) for path, problem in problems)
