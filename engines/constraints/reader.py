"""Reduces a JSON Schema to a shape."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from engines.constraints.automata import PatternRecogniser, StepLimit, TooComplex
from engines.constraints.expressions import (
    Expression,
    absent,
)
from engines.constraints.formats import FORMATS
from engines.constraints.keywords import (
    TYPES,
    counts,
    item_schemas,
    number_shape,
    stated_types,
    value_of,
    values_of,
)
from engines.constraints.patterns import PatternError, parse_pattern
from engines.constraints.shapes import (
    ANY_OBJECT,
    ANY_STRING,
    ANY_VALUE,
    ArrayShape,
    EnumShape,
    ObjectShape,
    RefShape,
    Shape,
    StringShape,
    UnionShape,
)
from engines.constraints.subschemas import JsonSchema, References
from engines.errors import Refused, Unenforceable

T = TypeVar("T")

_MAX_STEPS = 300_000  # About a second. A schema takes three or so for each of its properties.
_CANNOT_ENFORCE = (
    *("not", "if", "contains", "dependentRequired", "dependentSchemas", "dependencies"),
    *("$dynamicRef", "$recursiveRef"),
)
# Without `type`, the keywords that a schema uses say which types its author had in mind.
_KEYWORDS = {
    "object": {"properties", "required", "additionalProperties", "patternProperties"}
    | {"propertyNames", "minProperties", "maxProperties"},
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems"},
    "string": {"pattern", "format", "minLength", "maxLength"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
}
_TYPE_NAMES = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}
_NULL = {"type": "null"}


def cannot_enforce(keyword: str, path: str, why: str = "") -> str:
    return (
        f"The schema's `{keyword}` for `{path}` cannot be enforced{why and f', because {why}'}. "
        'Take it out, or send `"strict": false` to have the rest enforced without it.'
    )


def read_shape(schema: JsonSchema, *, strict: bool) -> Shape:
    """What cannot be enforced is left out or, if `strict`, raises `Refused`.

    That is not `Unenforceable`, because another variant would be started only to refuse it too.
    """
    try:
        shape = _SchemaReader(schema, strict).shape([schema], "$")
    except (TooComplex, RecursionError):
        raise Unenforceable(
            "The schema's `$ref`s, `allOf`s and `anyOf`s combine in too many ways to be enforced. "
            "Simplify it."
        ) from None
    if shape is None and strict:
        raise Refused(
            "No answer can fit the schema. Look for a `required` property whose `type`, `enum`, "
            "`allOf` or bounds rule out every value."
        )
    return shape or ANY_OBJECT


class _SchemaReader:
    """Its methods take all the schemas that one value must fit, and give `None` if none can."""

    def __init__(self, root: JsonSchema, strict: bool) -> None:
        self._references, self._strict = References(root), strict
        self._limit = StepLimit(_MAX_STEPS)
        self._shapes: dict[tuple[int, ...], Shape | None] = {}
        self._patterns: dict[str, Expression] = {}

    def shape(self, schemas: Iterable[Any], path: str) -> Shape | None:
        distinct = {id(schema): schema for schema in schemas if schema is not True}
        if (key := tuple(distinct)) not in self._shapes:
            self._shapes[key] = itself = RefShape(ANY_VALUE)
            ways = self._ways_to_fit_all(distinct.values(), path, ())
            shape = _union([option for way in ways for option in self._options(way, path)])
            self._shapes[key], itself.target = shape, shape or ANY_VALUE
        return self._shapes[key]

    def _ways_to_fit_all(
        self, schemas: Iterable[Any], path: str, entered: tuple[int, ...]
    ) -> list[list[JsonSchema]]:
        """In each way, the value fits every one of a list of schemas by its own keywords alone."""
        ways: list[list[JsonSchema]] = [[]]
        for schema in schemas:
            ways = self._product(ways, self._ways_to_fit(schema, path, entered))
        return ways

    def _ways_to_fit(
        self, schema: Any, path: str, entered: tuple[int, ...]
    ) -> list[list[JsonSchema]]:
        if not isinstance(schema, dict):
            return [] if schema is False else [[]]
        if id(schema) in entered or schema.get("not") in ({}, True):  # The second is zod's `never`.
            return []
        entered = (*entered, id(schema))
        for keyword in _CANNOT_ENFORCE:
            if self._strict and schema.get(keyword):
                raise Refused(cannot_enforce(keyword, path))
        also = list(value_of(schema, "allOf", list) or ())
        if "$ref" in schema:
            also.insert(0, target := self._references.resolve(schema["$ref"]))
            if target is None and self._strict:
                raise Refused(
                    cannot_enforce("$ref", path, "it does not lead to a part of this schema")
                )
        ways = self._product([[schema]], self._ways_to_fit_all(also, path, entered))
        for keyword in ("anyOf", "oneOf"):
            if options := value_of(schema, keyword, list):
                each = [way for o in options for way in self._ways_to_fit(o, path, entered)]
                ways = self._product(ways, each)
        return [*ways, [_NULL]] if schema.get("nullable") is True else ways  # OpenAPI's

    def _product(self, left: list[list[T]], right: list[list[T]]) -> list[list[T]]:
        self._limit.spend(len(left) * len(right) + sum(map(len, left)) * len(right) // 8)
        return [first + second for first in left for second in right]

    def _options(self, schemas: list[JsonSchema], path: str) -> list[Shape | None]:
        stated = [names for schema in schemas if (names := stated_types(schema))]
        types = [name for name in TYPES if all(name in names for names in stated)]
        listed = [[schema["const"]] for schema in schemas if "const" in schema]
        if listed := listed + values_of(schemas, "enum", list):
            self._limit.spend(len(listed[0]) * (1 + sum(map(len, listed[1:])) // 100))
            values = [value for value in listed[0] if all(value in each for each in listed[1:])]
            values = [value for value in values if self._admits(schemas, types, value, path)]
            return [EnumShape(tuple(values))] if values else []
        if not stated:
            types = [
                name for name, words in _KEYWORDS.items() if any(words & {*s} for s in schemas)
            ]
            if not types:
                return [ANY_VALUE]
        elif "number" in types:
            types.remove("integer")
        return [self._typed(name, schemas, path) for name in types]

    def _typed(self, name: str, schemas: list[JsonSchema], path: str) -> Shape | None:
        match name:
            case "object":
                return self._object(schemas, path)
            case "array":
                return self._array(schemas, path)
            case "string":
                return self._string(schemas, path)
            case "number" | "integer":
                return number_shape(schemas, path, integer=name == "integer")
        return EnumShape((True, False) if name == "boolean" else (None,))

    def _admits(self, schemas: list[JsonSchema], types: list[str], value: Any, path: str) -> bool:
        name = _TYPE_NAMES.get(type(value)) or ("number" if value % 1 else "integer")
        if name not in types:
            return False
        if name == "string":
            return self._fits(self._string(schemas, path), value)
        if name in ("number", "integer"):
            return number_shape([*schemas, {"minimum": value, "maximum": value}], path) is not None
        return True

    def _fits(self, shape: Shape | None, text: str) -> bool:
        match shape:
            case StringShape(patterns, least, most):
                long_enough = least <= len(text) <= (math.inf if most is None else most)
                return long_enough and all(self._finds(pattern, text) for pattern in patterns)
            case EnumShape(values):
                return text in values
            case UnionShape(options):
                return any(self._fits(option, text) for option in options)
        return shape is ANY_VALUE

    def _finds(self, pattern: Expression, text: str) -> bool:
        return PatternRecogniser(pattern, self._limit).matches(text)

    def _string(self, schemas: list[JsonSchema], path: str) -> StringShape | None:
        patterns = [
            self._pattern(text, "pattern", path) for text in values_of(schemas, "pattern", str)
        ]
        for name in values_of(schemas, "format", str):
            if name in FORMATS:
                patterns.append(self._pattern(f"^({FORMATS[name]})$", "format", path))
        least, most = counts(schemas, "minLength", "maxLength")
        if most is not None and most < least:
            return None
        return StringShape(tuple(filter(None, patterns)), least, most, path)

    def _pattern(self, text: str, keyword: str, path: str) -> Expression | None:
        if text not in self._patterns:
            self._limit.spend(len(text))
            try:
                self._patterns[text] = parse_pattern(text)
            except PatternError as error:
                if self._strict:
                    raise Refused(cannot_enforce(keyword, path, str(error))) from None
        return self._patterns.get(text)

    def _array(self, schemas: list[JsonSchema], path: str) -> ArrayShape | None:
        layouts = [item_schemas(schema) for schema in schemas]
        least, most = counts(schemas, "minItems", "maxItems")
        prefix: list[Shape] = []
        rest = None
        for index in range(max(len(first) for first, _ in layouts)):
            item = [first[index] if index < len(first) else other for first, other in layouts]
            if index == most or not (shape := self.shape(item, f"{path}[{index}]")):
                break
            prefix.append(shape)
        else:
            # A tuple that says nothing of further items is taken to want none.
            if not prefix or least > len(prefix) or any(other is not True for _, other in layouts):
                rest = self.shape([other for _, other in layouts], f"{path}[]")
        if rest is None or most == len(prefix):
            rest, most = None, len(prefix)
        if most is not None and most < least:
            return None
        unique = any(values_of(schemas, "uniqueItems", bool))
        return ArrayShape(tuple(prefix), rest, least, most, unique)

    def _object(self, schemas: list[JsonSchema], path: str) -> ObjectShape | None:
        declared = [name for each in values_of(schemas, "properties", dict) for name in each]
        required = [
            n for each in values_of(schemas, "required", list) for n in each if type(n) is str
        ]
        naming = [schema["propertyNames"] for schema in schemas if "propertyNames" in schema]
        names = self.shape(naming, f"{path}.*")
        least, most = counts(schemas, "minProperties", "maxProperties")
        # A schema that lists properties, and says nothing of others, is taken to want no others.
        is_open = not values_of(schemas, "properties", dict) or least > len(declared)
        is_open = is_open or any("additionalProperties" in schema for schema in schemas)
        if is_open and isinstance(names, EnumShape):
            declared += [name for name in names.values if isinstance(name, str)]

        properties = {}
        for name in dict.fromkeys(declared + required):
            applying = [each for s in schemas for each in self._applying(s, name, path)]
            if self._fits(names, name) and (shape := self.shape(applying, f"{path}.{name}")):
                properties[name] = shape
        keys = ANY_STRING if names is ANY_VALUE else names
        others = self._others(schemas, keys, is_open, path) if isinstance(keys, StringShape) else ()
        fewest = max(least, len(set(required)))
        if not properties.keys() >= set(required) or (most is not None and most < fewest):
            return None
        if not others and len(properties) < fewest:
            return None
        return ObjectShape(properties, frozenset(required), others, least, most)

    def _applying(self, schema: JsonSchema, name: str, path: str) -> list[Any]:
        """The parts of an object's schema that apply to one property."""
        self._limit.spend()
        properties = value_of(schema, "properties", dict) or {}
        found = [properties[name]] if name in properties else []
        found += [each for pattern, each in self._keyed(schema, path) if self._finds(pattern, name)]
        return found or [schema.get("additionalProperties", True)]

    def _others(
        self, schemas: list[JsonSchema], keys: StringShape, is_open: bool, path: str
    ) -> tuple[tuple[StringShape, Shape], ...]:
        """Each further name matches just one of the patterns, or none."""
        keyed = [(schema, *pair) for schema in schemas for pair in self._keyed(schema, path)]
        self._limit.spend(len(keyed) ** 2)
        stated = [s for s in schemas if {"additionalProperties", "unevaluatedProperties"} & {*s}]
        others = []
        for chosen in [*keyed, *([None] if is_open and (stated or not keyed) else [])]:
            owner, pattern, value = chosen or (None, None, True)
            applying = [value] + [
                schema.get("additionalProperties", chosen or schema.get("unevaluatedProperties"))
                for schema in stated
                if schema is not owner
            ]
            patterns = [pattern] if pattern else []
            patterns += [absent(other[1]) for other in keyed if other is not chosen]
            if shape := self.shape(
                [s for s in applying if isinstance(s, dict | bool)], f"{path}.*"
            ):
                others.append((replace(keys, patterns=(*patterns, *keys.patterns)), shape))
        return tuple(others)

    def _keyed(self, schema: JsonSchema, path: str) -> list[tuple[Expression, Any]]:
        return [
            (pattern, each)
            for text, each in (value_of(schema, "patternProperties", dict) or {}).items()
            if (pattern := self._pattern(text, "patternProperties", path))
        ]


def _union(options: Sequence[Shape | None]) -> Shape | None:
    possible = tuple(dict.fromkeys(filter(None, options)))
    if len(possible) > 1 and all(isinstance(option, EnumShape) for option in possible):
        return EnumShape(tuple(v for o in possible if isinstance(o, EnumShape) for v in o.values))
    return UnionShape(possible) if len(possible) > 1 else next(iter(possible), None)
