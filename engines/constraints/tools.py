"""Rewrites the schemas of offered tools, where llama.cpp's converter would fail the request.

The model reads these schemas too. So as little as possible is changed, and a keyword that is taken
out is put in the description.
"""

import json
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

import msgspec
from msgspec import Raw

from engines.constraints.expressions import without_assertions
from engines.constraints.gbnf_parser import has_empty_loop
from engines.constraints.keywords import TYPES
from engines.constraints.patterns import PatternError, parse_pattern
from engines.constraints.plain_schema import LARGEST_BOUND, MAX_COUNT
from engines.constraints.subschemas import JsonSchema, References, map_subschemas
from engines.offload import apart, decode, if_large, offload

_QUICK_BYTES = 32_000  # Rewritten in a few milliseconds.
_KEPT, _KEPT_BYTES = 16, 2**20  # An agent offers the same tools in every request.
# The converter reads no `\d`, and lets `.` or `[^a]` match the quote that ends the string.
_SIMPLE_PATTERN = re.compile(
    r"\^(?:[\w ,:/@#=-]|\\\.|(?:\[[\w .,:/@#=+-]+\])(?:[*+?]|\{\d\d?(?:,\d{0,3})?\})?|[(|)])+\$",
    re.ASCII,
)
_RANGES = (("minLength", "maxLength"), ("minItems", "maxItems"), ("minimum", "maximum"))
_COUNTS = frozenset(_RANGES[0] + _RANGES[1])
_BOUNDS = frozenset({"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"})
_KINDS: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(("enum", "anyOf", "oneOf", "allOf", "prefixItems"), list),
    **dict.fromkeys(("format", "description"), str),
    "properties": dict,
    "items": (dict, list),
    "additionalProperties": (dict, bool),
}
_OTHER_NAMES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean"}
_OTHER_NAMES |= {"dict": "object", "list": "array", "tuple": "array"}
_NEED_NO_SCHEMA = (
    "additionalProperties",
    "unevaluatedProperties",
    "additionalItems",
    "dependencies",
)


async def compilable_tools(tools: Any) -> Any:
    """`tools` is the field of a request's body, and may be raw."""
    encoded = await if_large(msgspec.json.encode, tools)
    if len(encoded) <= _QUICK_BYTES:
        return _kept(encoded)
    if len(encoded) > _KEPT_BYTES:
        return await offload(apart, _rewritten, encoded)
    return await offload(_kept, encoded)


def bare_tools(tools: Any) -> list[Any]:
    """The last resort: each argument keeps its type, and the rest goes to its description."""
    decoded: list[Any] = decode(msgspec.json.encode(tools))
    for function in (tool["function"] for tool in decoded):
        schema = _parameters(function)
        properties = schema.get("properties", {})
        function["parameters"] = {
            "type": "object",
            "properties": {name: _bare(each) for name, each in properties.items()},
            "required": [name for name in properties if name in schema.get("required", ())],
        }
    return decoded


def _rewritten(encoded: bytes) -> Raw:
    tools = msgspec.json.decode(encoded)
    with suppress(KeyError, TypeError):  # The engine will say what is wrong with them.
        for tool in tools:
            tool["function"]["parameters"] = _parameters(tool["function"])
    return Raw(msgspec.json.encode(tools))


_kept = lru_cache(_KEPT)(_rewritten)


def _parameters(function: dict[str, Any]) -> JsonSchema:
    root = function.get("parameters") or {}
    schema: JsonSchema = _mended("", root, References(root))
    schema["type"] = "object"
    if not schema.keys() & {"$ref", "anyOf", "oneOf", "allOf", "additionalProperties"}:
        schema.setdefault("properties", {})
    return schema


def _mended(keyword: str, schema: Any, references: References) -> Any:
    if not isinstance(schema, dict):
        return schema if keyword in _NEED_NO_SCHEMA else _any_value()
    kept = map_subschemas(schema, lambda under, each: _mended(under, each, references))
    if "type" in kept:
        kept["type"] = _type(kept["type"])
    if schema.get("items") is False:
        del kept["items"]
    out = [name for name, value in kept.items() if not _is_safe(name, value, references)]
    for least, most in _RANGES:
        if {least, most} <= kept.keys() - set(out) and kept[least] > kept[most]:
            out += (least, most)
    notes = {name: schema[name] for name in out if kept.pop(name) is not None}
    if notes := {name: value for name, value in notes.items() if name != "description"}:
        kept["description"] = _with_notes(kept, notes)
    return kept


def _any_value() -> JsonSchema:
    return {"description": "Any value."}  # Older builds take an empty schema for an object.


def _is_safe(keyword: str, value: Any, references: References) -> bool:
    if keyword in _COUNTS:
        return type(value) is int and 0 <= value <= MAX_COUNT
    if keyword in _BOUNDS:
        return type(value) in (int, float) and abs(value) <= LARGEST_BOUND
    if keyword in _KINDS:
        return isinstance(value, _KINDS[keyword]) and value != []
    match keyword:
        case "type":
            return value is not None
        case "required":
            return isinstance(value, list) and all(isinstance(name, str) for name in value)
        case "$ref":
            plain = isinstance(value, str) and re.fullmatch("#/[^~%]+", value)
            return bool(plain) and isinstance(references.resolve(value), dict)
        case "pattern" if isinstance(value, str) and _SIMPLE_PATTERN.fullmatch(value):
            with suppress(PatternError):
                expression, exact = without_assertions(parse_pattern(value))
                return exact and not has_empty_loop(expression, set())
    return keyword != "pattern"


def _type(stated: Any) -> str | list[str] | None:
    names = [str(name).lower() for name in (stated if isinstance(stated, list) else [stated])]
    names = [_OTHER_NAMES.get(name, name) for name in names]
    if not names or not set(names) <= set(TYPES):
        return None
    return names if isinstance(stated, list) else names[0]


def _bare(schema: JsonSchema) -> JsonSchema:
    notes = {name: value for name, value in schema.items() if name not in ("type", "description")}
    kept = {"type": schema["type"]} if "type" in schema else {}
    return kept | {"description": _with_notes(schema, notes)}


def _with_notes(schema: JsonSchema, notes: JsonSchema) -> str:
    said = json.dumps(notes, ensure_ascii=False) if notes else ""
    return f"{schema.get('description', '')} {said}".strip()
