"""Finds the schemas within a JSON Schema, by keyword and by reference."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias
from urllib.parse import unquote

JsonSchema: TypeAlias = dict[str, Any]

_BY_NAME = frozenset(
    {"properties", "patternProperties", "$defs", "definitions", "dependentSchemas", "dependencies"}
)
_DIRECT = frozenset(
    {
        *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
        *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
        *("additionalProperties", "unevaluatedProperties", "propertyNames"),
    }
)
_DATA = frozenset({"const", "enum", "default", "examples", "required", "dependentRequired"})


def map_subschemas(schema: JsonSchema, change: Callable[[str, Any], Any]) -> JsonSchema:
    """A copy in which each schema directly within has been changed, given its keyword."""
    changed = dict(schema)
    for keyword, value in schema.items():
        if keyword in _BY_NAME and isinstance(value, dict):
            changed[keyword] = {name: change(keyword, each) for name, each in value.items()}
        elif keyword in _DIRECT and isinstance(value, list):
            changed[keyword] = [change(keyword, each) for each in value]
        elif keyword in _DIRECT or (isinstance(value, dict) and keyword not in _DATA):
            changed[keyword] = change(keyword, value)  # A reference may lead under any keyword.
    return changed


def all_subschemas(schema: Any) -> Iterator[JsonSchema]:
    if isinstance(schema, dict):
        yield schema
        within: list[Any] = []
        map_subschemas(schema, lambda _, each: within.append(each))
        for each in within:
            yield from all_subschemas(each)


class References:
    """Resolves references within one schema. Nothing is ever fetched."""

    def __init__(self, root: JsonSchema) -> None:
        self._named = {"": root}
        for schema in all_subschemas(root):
            if isinstance(name := schema.get("$id"), str):
                self._named[name.removesuffix("#")] = schema
            if isinstance(name := schema.get("$anchor"), str):
                self._named[f"#{name}"] = schema

    def resolve(self, reference: object) -> JsonSchema | bool | None:
        if not isinstance(reference, str):
            return None
        if reference in self._named:
            return self._named[reference]
        base, _, pointer = reference.partition("#")
        if pointer and not pointer.startswith("/"):
            return None
        found: Any = self._named.get(base)
        for step in unquote(pointer).split("/")[1:]:
            if isinstance(found, list):
                found = {str(index): item for index, item in enumerate(found)}
            name = step.replace("~1", "/").replace("~0", "~")
            found = found.get(name) if isinstance(found, dict) else None
        return found if isinstance(found, dict | bool) else None


def relocated(schema: Any, home: str) -> Any:
    """A copy whose references by pointer still hold once it has been moved to `home`."""
    if not isinstance(schema, dict):
        return schema
    moved = map_subschemas(schema, lambda _, each: relocated(each, home))
    if isinstance(reference := schema.get("$ref"), str) and reference[:2] in ("#", "#/"):
        moved["$ref"] = home + reference[1:]
    return moved
