"""Reads keywords across the schemas that one value must fit, in any draft's words.

A keyword whose value makes no sense is skipped: `check` refuses it in a strict schema, and in a
tool's it must not fail the request.
"""

import math
from collections.abc import Iterable
from fractions import Fraction
from typing import Any, TypeVar

from engines.constraints.shapes import Bound, NumberShape
from engines.constraints.subschemas import JsonSchema

T = TypeVar("T")

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")


def stated_types(schema: JsonSchema) -> list[str]:
    stated = schema.get("type")
    names = [name for name in TYPES if name in (stated if isinstance(stated, list) else [stated])]
    return [*names, "integer"] if "number" in names else names


def item_schemas(schema: JsonSchema) -> tuple[list[Any], Any]:
    """The schemas of an array's first items and of the rest."""
    if isinstance(items := schema.get("items", schema.get("unevaluatedItems", True)), list):
        return items, schema.get("additionalItems", True)
    return value_of(schema, "prefixItems", list) or [], items


def number_shape(
    schemas: list[JsonSchema], path: str, *, integer: bool = False
) -> NumberShape | None:
    low = _tightest(schemas, "minimum", "exclusiveMinimum", 1)
    high = _tightest(schemas, "maximum", "exclusiveMaximum", -1)
    steps = [
        Fraction(str(step)) for step in values_of(schemas, "multipleOf", int, float) if step > 0
    ]
    if integer:
        steps.append(Fraction(1))
    step = None
    if steps:
        numerators, denominators = zip(*(each.as_integer_ratio() for each in steps), strict=True)
        step = Fraction(math.lcm(*numerators), math.gcd(*denominators))
        if low:
            first = low.value // step + 1 if low.exclusive else -(-low.value // step)
            low = Bound(first * step, exclusive=False)
        if high:
            last = -(-high.value // step) - 1 if high.exclusive else high.value // step
            high = Bound(last * step, exclusive=False)
    if low and high and (low.value, low.exclusive or high.exclusive) > (high.value, False):
        return None
    return NumberShape(integer, low, high, None if integer and step == 1 else step, path)


def _tightest(schemas: list[JsonSchema], keyword: str, exclusive: str, sign: int) -> Bound | None:
    bounds = [
        Bound(Fraction(str(value)), True) for value in values_of(schemas, exclusive, int, float)
    ]
    for schema in schemas:  # In draft 4, the exclusive keyword is a switch on the other.
        for value in values_of([schema], keyword, int, float):
            bounds.append(Bound(Fraction(str(value)), schema.get(exclusive) is True))
    return max(bounds, key=lambda bound: (sign * bound.value, bound.exclusive), default=None)


def counts(schemas: list[JsonSchema], least: str, most: str) -> tuple[int, int | None]:
    ceilings = [int(value) for value in values_of(schemas, most, int, float) if value >= 0]
    return int(max([0, *values_of(schemas, least, int, float)])), min(ceilings, default=None)


def value_of(schema: JsonSchema, keyword: str, kind: type[T]) -> T | None:
    return value if isinstance(value := schema.get(keyword), kind) else None


def values_of(schemas: Iterable[JsonSchema], keyword: str, *kinds: type) -> list[Any]:
    return [schema[keyword] for schema in schemas if type(schema.get(keyword)) in kinds]
