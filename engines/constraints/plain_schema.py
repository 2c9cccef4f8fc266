"""Writes a shape as a JSON Schema again, in the few keywords that every converter reads."""

from collections import Counter
from fractions import Fraction

from engines.constraints.expressions import ANY_CHARACTER, Characters, without_assertions
from engines.constraints.patterns import write_pattern
from engines.constraints.shapes import (
    ArrayShape,
    EnumShape,
    NumberShape,
    ObjectShape,
    RefShape,
    Shape,
    StringShape,
    UnionShape,
)
from engines.constraints.subschemas import JsonSchema

# llama.cpp's converter, which Ollama has too, fails on a count of 2,000.
MAX_COUNT = 1000
LARGEST_BOUND = 2**53 - 1  # A greater bound overflows one converter or another.


class PlainSchema:
    """What a converter could not take is left out, for the check of the finished answer to find."""

    def __init__(self, in_patterns: Characters = ANY_CHARACTER, max_count: int = 10**5) -> None:
        """llama.cpp's converter matches a pattern against the JSON, and not against the string.

        So for it, `in_patterns` must hold only the characters that need no escape.
        """
        self._in_patterns, self._max_count = in_patterns, max_count
        self._schemas: dict[Shape, JsonSchema] = {}
        self._uses: Counter[Shape] = Counter()

    def write(self, shape: Shape) -> JsonSchema:
        root = self._schema(shape)
        definitions: dict[str, JsonSchema] = {}
        for shared, schema in self._schemas.items():
            if self._uses[shared] > 1 and isinstance(shared, ArrayShape | ObjectShape | UnionShape):
                definitions[name := f"d{len(definitions)}"] = dict(schema)
                schema.clear()  # Each use is this very dictionary.
                schema["$ref"] = f"#/$defs/{name}"
        return root | {"$defs": definitions} if definitions else root

    def _schema(self, shape: Shape) -> JsonSchema:
        if isinstance(shape, RefShape):
            return self._schema(shape.target)
        self._uses[shape] += 1
        if shape not in self._schemas:
            self._schemas[shape] = {}
            keywords = self._keywords(shape).items()
            self._schemas[shape].update((k, value) for k, value in keywords if value is not None)
        return self._schemas[shape]

    def _keywords(self, shape: Shape) -> JsonSchema:
        match shape:
            case EnumShape(values):
                return {"enum": list(values)}
            case UnionShape(options):
                return {"anyOf": [self._schema(option) for option in options]}
            case StringShape(_, least, most):
                lengths = {"minLength": self._count(least or None), "maxLength": self._count(most)}
                return {"type": "string", "pattern": self._pattern(shape)} | lengths
            case NumberShape(integer, low, high, multiple):
                schema: JsonSchema = {"type": "integer" if integer else "number"}
                for bound, name in ((low, "Minimum"), (high, "Maximum")):
                    if bound and abs(bound.value) <= LARGEST_BOUND:
                        keyword = f"exclusive{name}" if bound.exclusive else name.lower()
                        schema[keyword] = _number(bound.value)
                return schema | {"multipleOf": multiple and _number(multiple)}
            case ArrayShape(prefix, rest, least, most):
                return {
                    "type": "array",
                    "prefixItems": [self._schema(item) for item in prefix] or None,
                    "items": rest and self._schema(rest),
                    "minItems": self._count(least or None),
                    "maxItems": self._count(most),
                }
            case ObjectShape():
                return self._object(shape)
        return {}

    def _object(self, shape: ObjectShape) -> JsonSchema:
        schema: JsonSchema = {
            "type": "object",
            "properties": {name: self._schema(each) for name, each in shape.properties.items()},
            "required": [name for name in shape.properties if name in shape.required],
            "additionalProperties": False,
        }
        if shape.others:
            names, value = shape.others[0]
            if pattern := self._pattern(names):
                schema["patternProperties"] = {pattern: self._schema(value)}
            else:
                schema["additionalProperties"] = self._schema(value) or True
        return schema

    def _pattern(self, shape: StringShape) -> str | None:
        if not shape.patterns:
            return None
        # Of several, a `format`'s is the last, and seldom admits what the client's own refuses.
        expression, _ = without_assertions(shape.patterns[-1])
        return f"^{write_pattern(expression, self._in_patterns)}$"

    def _count(self, count: int | None) -> int | None:
        return count if count is not None and count <= self._max_count else None


def _number(value: Fraction) -> int | float:
    return int(value) if value.denominator == 1 else float(value)
