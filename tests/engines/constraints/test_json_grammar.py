import datetime
import decimal
import enum
import ipaddress
import json
import uuid
from random import Random
from typing import Annotated, Any, Literal

import pytest
from openai.lib._pydantic import to_strict_json_schema
from pydantic import BaseModel, Field, HttpUrl, PositiveFloat

from engines.constraints.check import check_for
from engines.constraints.compiler import as_gbnf
from engines.constraints.formats import FORMATS
from engines.constraints.gbnf_parser import parse_gbnf, refuse_left_recursion
from engines.errors import Refused
from engines.messages import SchemaConstraint
from tests.support.schemas import allows, broken_keywords, generated_schema, sentence


def grammar_of(schema, strict=True):
    return as_gbnf(SchemaConstraint(schema, strict)).text


def allows_value(grammar, value):
    return allows(grammar, json.dumps(value, ensure_ascii=False))


@pytest.mark.parametrize("seed", range(40))
def test_all_that_a_generated_schemas_grammar_allows_fits_it(seed):
    schema, refused = generated_schema(random := Random(seed))
    if refused:
        with pytest.raises(Refused) as refusal:
            grammar_of(schema)
        assert any(f"`{keyword}`" in str(refusal.value) for keyword in refused)
        json.loads(sentence(grammar_of(schema, strict=False), random))
        return
    grammar, check = grammar_of(schema), check_for(SchemaConstraint(schema))
    refuse_left_recursion(parse_gbnf(grammar))
    for text in (sentence(grammar, random) for _ in range(3)):
        assert not broken_keywords(schema, text) and not check(text), text


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_is_written_as_validators_want_it(name):
    schema, random = {"type": "string", "format": name}, Random(0)
    grammar = grammar_of(schema)
    for text in (sentence(grammar, random) for _ in range(5)):
        assert not broken_keywords(schema, text), text


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"]
    kittens: list["Cat"] = []


class Dog(BaseModel):
    kind: Literal["dog"]


class Order(BaseModel):
    id: uuid.UUID
    code: str = Field(pattern=r"^\w+-\d{2}$", max_length=12)
    notes: str | None = Field(None, max_length=100_000)
    price: PositiveFloat
    confidence: float = Field(ge=0, le=1)
    total: decimal.Decimal = Field(max_digits=5, decimal_places=2)
    at: datetime.datetime
    takes: datetime.timedelta
    link: HttpUrl
    host: ipaddress.IPv6Address
    colours: set[Colour]
    place: tuple[float, str]
    stock: dict[Colour, int]
    extra: dict[str, Any]
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]


ORDER = {
    "id": "123e4567-e89b-12d3-a456-426614174000",
    "code": "ab_c-07",
    "notes": 'One "line",\nand é.',
    "price": 19.99,
    "confidence": 0.875,
    "total": "123.45",
    "at": "2028-02-29T23:59:00.5+01:00",
    "takes": "P1DT2H",
    "link": "https://example.com:8080/a%20b/?q=1#top",
    "host": "fe80::1:2",
    "colours": ["blue", "red"],
    "place": [-1.5e-07, "x"],
    "stock": {"blue": 3},
    "extra": {"any": [1, {"thing": None}]},
    "pet": {"kind": "cat", "kittens": [{"kind": "cat", "kittens": []}]},
}
WRONG = {
    "code": "abcdefghijk-07",
    "price": 0,
    "confidence": 1.01,
    "at": "2027-02-29T00:00:00Z",
    "colours": ["red", "red"],
    "place": [1],
    "stock": {"green": 1},
    "pet": {"kind": "dog", "kittens": []},
}


@pytest.mark.parametrize("write", [Order.model_json_schema, lambda: to_strict_json_schema(Order)])
def test_pydantics_schemas_are_enforced_and_no_more(write):
    grammar, check = grammar_of(write()), check_for(SchemaConstraint(write()))
    assert allows_value(grammar, ORDER) and check(json.dumps(ORDER)) is None
    assert allows(grammar, json.dumps(ORDER, indent=2))
    assert not [name for name in WRONG if allows_value(grammar, ORDER | {name: WRONG[name]})]


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        # In the forms that zod writes.
        (
            {"format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[\w'+\-\.]*\w@([a-z]+\.)+[a-z]{2,}$"},
            ["a.b@c.org"],
            ["a..b@c.org", ".a@c.org"],
        ),
        ({"type": "integer", "minimum": -(2**53) + 1, "maximum": 2**53 - 1}, [2**53 - 1], [2**53]),
        ({"pattern": r"^(?=.{1,253}$)\w{1,63}(\.\w{1,63})*$"}, ["a.bc"], ["a..b"]),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, ["a"], [1]),
        ({"items": [{"const": 1}], "additionalItems": {"const": 2}}, [[1], [1, 2, 2]], [[2]]),
        (
            {"properties": {"a": {"const": 1}, "b": {"$ref": "#/properties/a"}}},
            [{"b": 1}, {}, {"a": 1, "b": 1}],
            [{"b": 2}],
        ),
        (
            {"properties": {"a": {"const": 1}}, "additionalProperties": {"const": 2}},
            [{"a": 1, "ab": 2, "": 2}],
            [{"a": 2}],
        ),
        # And in others, starting with a `Decimal` of some releases of pydantic.
        (
            {"pattern": r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}$|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"},
            ["-123.45", "7"],
            ["1.234", "-", "1234"],
        ),
        ({"type": "string", "nullable": True}, [None, "a"], [1]),
        ({"type": "number", "minimum": 1, "exclusiveMinimum": True}, [1.5], [1]),
        ({"pattern": "b+"}, ['a"bb\n'], ["a"]),
        ({"pattern": "^a{1,9999}$"}, ["a" * 1001], [""]),
        (
            {"minLength": 1001, "maxLength": 3002},
            ["a" * 1001, "a" * 3002],
            ["a" * 1000, "a" * 3003],
        ),
        ({"type": "integer", "minLength": 2, "required": ["a"]}, [1], ["ab"]),
        ({"required": ["a"]}, [{"a": 1}], [{}]),
        (
            {"properties": {n: {} for n in "abc"}, "minProperties": 2, "maxProperties": 2},
            [{"a": 1, "c": 1}, {"b": 1, "c": 1}],
            [{"a": 1}, {"a": 1, "b": 1, "c": 1}],
        ),
        ({"$defs": {"x": {"$anchor": "x", "const": 1}}, "$ref": "#x"}, [1], [2]),
        ({"anyOf": [{"$ref": "#"}, {"const": 1}]}, [1], [2]),
    ],
)
def test_a_grammar_allows_what_fits(schema, right, wrong):
    grammar = grammar_of(schema)
    assert [value for value in right + wrong if allows_value(grammar, value)] == right


@pytest.mark.parametrize(
    "keywords",
    [
        {"minimum": -2.5, "exclusiveMaximum": 10},
        {"exclusiveMinimum": 0, "maximum": 0.25},
        {"exclusiveMinimum": -10.01, "maximum": -0.99},
        {"minimum": 9.9, "multipleOf": 0.25},
        {"exclusiveMaximum": 0, "multipleOf": 2.5},
    ],
)
def test_numbers_are_held_exactly(keywords):
    schema = {"type": "number", **keywords}
    grammar = grammar_of(schema)
    for value in (-100, -10.01, -10, -2.51, -2.5, -1, -0.99, -0.9, 0, 0.25, 0.251, 9.99, 10, 10.75):
        assert allows_value(grammar, value) == (not broken_keywords(schema, str(value))), value


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"properties": {"a": {"items": {"not": {"const": 1}}}}}, r"`not` for `\$.a\[\]`"),
        ({"pattern": r"(?<=a)b"}, "`pattern`.*lookbehind"),
        ({"pattern": "^a$", "minLength": 2}, "`pattern`.*no string"),
        ({"type": "integer", "minimum": 1e30}, "`minimum`"),
        ({"type": "integer", "exclusiveMinimum": 1, "exclusiveMaximum": 2}, "No answer can fit"),
        ({"allOf": [{"anyOf": [{"minimum": n}, {"maximum": n}]} for n in range(40)]}, "`anyOf`s"),
    ],
)
def test_what_cannot_be_enforced_is_named(schema, named):
    with pytest.raises(Refused, match=named):
        grammar_of(schema)


def test_for_vllm_a_long_string_is_bounded_between_its_escapes():
    schema = SchemaConstraint({"minLength": 1, "maxLength": 600})
    grammar = as_gbnf(schema, for_llamacpp=False).text
    allowed = [allows_value(grammar, text) for text in ("a" * 600, 'a\n"b', "a" * 601, "")]
    assert allowed == [True, True, False, False]
