"""Turns an argument that was not written as JSON into JSON, of the type that its schema gives."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeAlias

import msgspec

Schema: TypeAlias = Mapping[str, Any]

_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_CHOICES = ("anyOf", "oneOf", "allOf")
_WORDS = {"True": "true", "False": "false", "None": "null", "(": "[", ")": "]"}
_ESCAPE = re.compile(r"""\\(?:u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|.?)|["\x00-\x1f]""", re.S)
# An unclosed string runs to the end, lest each of its quotes begin another search.
_PARTS = r"""
    "(?P<double>(?:[^"\\]|\\.?)*+)"?
    | '(?P<single>(?:[^'\\]|\\.?)*+)'?
    | (?P<word>[^\s\[\](){},:"'][^\[\](){},:]*+)(?P<colon>:)?
    | [()]
"""


def alternatives(schema: object, root: Schema) -> Iterator[Schema]:
    """A schema's branches, each of one known `type` or of none. References are followed."""
    pending, followed = [schema], set()
    while pending:
        if not isinstance(one := pending.pop(), Mapping):
            yield {}
            continue
        rest = {key: value for key, value in one.items() if key not in _CHOICES}
        choice = next((key for key in _CHOICES if one.get(key)), "")
        values = [one["const"]] if "const" in one else one.get("enum")
        if one.get("nullable") is True:
            pending += [{"type": "null"}, {**one, "nullable": False}]
        elif isinstance(reference := one.get("$ref"), str):
            if reference not in followed:
                followed.add(reference)
                pending.append(_target(reference, root))
        elif isinstance(branches := one.get(choice), list):
            pending += [{**rest, **b} for b in reversed(branches) if isinstance(b, Mapping)]
        elif isinstance(values, list):
            yield from ({"type": _TYPES[type(value)], "const": value} for value in values)
        elif isinstance(kind := one.get("type"), list):
            pending += [{**rest, "type": each} for each in reversed(kind)]
        elif kind in _TYPES.values():
            yield rest
        else:
            yield {**rest, "type": "object"} if "properties" in rest else {}


def _target(reference: str, root: Schema) -> object:
    target: object = root
    for step in reference.split("/")[1:]:
        target = target.get(step) if isinstance(target, Mapping) else None
    return target


def types_of(schema: object, root: Schema) -> frozenset[str]:
    """The JSON types that a schema allows. Empty if it allows any."""
    types = frozenset(branch.get("type", "") for branch in alternatives(schema, root))
    return frozenset() if "" in types else types


def member(schema: object, key: str, root: Schema) -> object:
    """The schema of an object's property or of an array's items, if there is one."""
    for branch in alternatives(schema, root):
        properties = branch.get("properties")
        if isinstance(properties, Mapping) and key in properties:
            return properties[key]
        if isinstance(others := branch.get("items", branch.get("additionalProperties")), Mapping):
            return others
    return None


def string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def unescaped(text: str) -> str:
    """The JSON for what stands between a Python string's quotes."""

    def mend(match: re.Match[str]) -> str:
        escape = match[0]
        if escape == "\\'":
            return "'"
        if len(escape) == 4:
            return rf"\u00{escape[2:]}"
        valid = len(escape) == 6 or (len(escape) == 2 and escape[1] in '"\\/bfnrt')
        return escape if valid else string(escape)[1:-1]

    return f'"{_ESCAPE.sub(mend, text)}"'


def typed(text: str, types: Collection[str] = (), raw_quote: str = "") -> str:
    """The JSON for a value in JSON's notation, in Python's, or with bare keys and raw strings.

    Text that is none of these, or is not of a type allowed while a string is, is a string.
    """

    def rewrite(part: re.Match[str]) -> str:
        if raw_quote and part["raw"] is not None:
            return string(part["raw"])
        if (quoted := part["single"] if part["double"] is None else part["double"]) is not None:
            return unescaped(quoted)
        if part["colon"]:
            return f"{string(part['word'].strip())}:"
        return _WORDS.get(part[0].strip(), part[0])

    quote = re.escape(raw_quote)
    raw = rf"{quote}(?P<raw>.*?)(?:{quote}|\Z)|" if raw_quote else ""
    rewritten = re.sub(raw + _PARTS, rewrite, text.strip(), flags=re.S | re.X)
    try:
        kind = _TYPES[type(msgspec.json.decode(rewritten))]
    except (msgspec.DecodeError, RecursionError):
        return string(text)
    allowed = kind in types or (kind == "integer" and "number" in types)
    if kind == "string" and (not types or "string" in types):
        return string(text)  # Its quotes are part of it.
    return rewritten if allowed or "string" not in types else string(text)
