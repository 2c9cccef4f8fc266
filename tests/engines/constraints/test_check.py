import json

import pytest

from engines.constraints.check import check_for
from engines.errors import Refused
from engines.messages import ChoiceConstraint, RegexConstraint, SchemaConstraint


def problem(schema, value):
    return check_for(SchemaConstraint(schema))(json.dumps(value))


def test_a_misfit_is_named_by_its_keyword_and_place():
    schema = {
        "$defs": {"tags": {"anyOf": [{"type": "null"}, {"uniqueItems": True}]}},
        "items": {"properties": {"tags": {"$ref": "#/$defs/tags"}}},
    }
    assert problem(schema, [{"tags": [1, 2]}]) is None
    assert problem(schema, [{"tags": [1, 1]}]) == "breaks its schema's `uniqueItems` at `$[0].tags`"


@pytest.mark.parametrize(
    ("schema", "fits", "does_not"),
    [
        ({"$schema": "urn:example:mine", "description": None, "type": "null"}, None, 1),
        ({"minimum": 1, "exclusiveMinimum": True, "required": True}, 2, 1),
        ({"items": [{"const": None}]}, [None, 1], [1]),
        ({"type": "object", "nullable": True}, None, 1),
        ({"pattern": r"^[\w-.]{1,99999}$"}, "a-b", "a b"),
        ({"pattern": r"^(a)\1$"}, "aa", "ab"),
        ({"format": "date"}, "2028-02-29", "2027-02-29"),
        ({"properties": {"title": {"const": 1}}}, {"title": 1}, {"title": 2}),
    ],
)
def test_schemas_are_checked_as_people_write_them(schema, fits, does_not):
    assert problem(schema, fits) is None and problem(schema, does_not)


def test_a_reference_is_never_followed_out_of_the_schema(tmp_path):
    (other := tmp_path / "other.json").write_text("{}")
    with pytest.raises(Refused, match=r"`\$ref`.*Nothing is fetched"):
        problem({"$ref": other.as_uri()}, 1)


def test_references_that_double_at_each_level_cannot_keep_it_busy():
    value, definitions = 1, {"40": {"type": "null"}}
    for level in range(40):
        deeper = {"items": {"$ref": f"#/$defs/{level + 1}"}}
        value, definitions[str(level)] = [value], {"anyOf": [deeper, deeper]}
    assert "too long" in problem({"$defs": definitions, "$ref": "#/$defs/0"}, value)


@pytest.mark.parametrize("pattern", ["^(a+)+$", r"^(a+)+\1$"])
def test_nor_can_a_pattern(pattern):
    assert "`pattern`" in problem({"pattern": pattern}, "a" * 200 + "b")


@pytest.mark.parametrize("constraint", [ChoiceConstraint(("a", "b")), RegexConstraint("a|b")])
def test_a_text_must_fit_as_a_whole(constraint):
    check = check_for(constraint)
    assert check("a") is None and check("ab") and check("a\n")


def test_a_schema_that_is_not_strict_has_no_check():
    assert check_for(SchemaConstraint({"type": "unheard of"}, strict=False)) is None
