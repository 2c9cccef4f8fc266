import json

import pytest

from engines.templates.values import typed, types_of


@pytest.mark.parametrize(
    ("text", "types", "value"),
    [
        ("null", {"string", "null"}, None),
        ("none", {"string", "null"}, "none"),
        ("12", {"string", "null"}, "12"),
        ("12", {"string", "number"}, 12),
        ('"a"', {"string", "null"}, '"a"'),
        ("True", {"boolean"}, True),
        ("(1, 'it\\'s \\x41')", {"array"}, [1, "it's A"]),
        ("007", set(), "007"),
        ("NaN", {"number"}, "NaN"),
        ('["a', {"array"}, '["a'),
        ("[" * 9999, {"array"}, "[" * 9999),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_text_becomes_a_value_of_a_type_that_is_allowed(text, types, value):
    assert json.loads(typed(text, types)) == value


@pytest.mark.parametrize(
    ("schema", "types"),
    [
        ({"type": ["string", "null"]}, {"string", "null"}),
        ({"type": "string", "nullable": True}, {"string", "null"}),
        ({"anyOf": [{"$ref": "#/$defs/unit"}, {"const": 1}]}, {"string", "integer"}),
        ({"$ref": "#/$defs/loop"}, {"boolean"}),
        ({"type": "str"}, set()),
        ({"type": {}}, set()),
        (True, set()),
    ],
)
def test_a_schemas_types_are_found_through_its_references(schema, types):
    loop = {"oneOf": [{"$ref": "#/$defs/loop"}, {"type": "boolean"}]}
    assert types_of(schema, {"$defs": {"unit": {"enum": ["C"]}, "loop": loop}}) == types
