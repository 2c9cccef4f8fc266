import json

import pytest

from engines.messages import ChoiceConstraint, GrammarConstraint, RegexConstraint, SchemaConstraint
from engines.spec import Feature
from gateway.api.constraints import MAX_CONSTRAINT_BYTES, ConstrainedSampling
from gateway.api.sampling import Sampling
from tests.support.scripted_app import refused_field

SCHEMA = {"type": "array"}
BY_SCHEMA = SchemaConstraint(SCHEMA)
JSON_MODE = {"response_format": {"type": "json_object"}}
FIELDS = {*ConstrainedSampling.__struct_fields__} - {*Sampling.__struct_fields__}


@pytest.mark.parametrize(
    ("fields", "constraint"),
    [
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"schema": SCHEMA, "strict": False},
                }
            },
            SchemaConstraint(SCHEMA, strict=False, envelope={"strict": False}),
        ),
        ({"response_format": {"type": "json_schema", "schema": SCHEMA}}, BY_SCHEMA),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, BY_SCHEMA),
        (JSON_MODE, SchemaConstraint({"type": "object"})),
        ({**JSON_MODE, "guided_json": json.dumps(SCHEMA), "json_schema": SCHEMA}, BY_SCHEMA),
        ({"json_schema": {"name": "x", "schema": SCHEMA}}, BY_SCHEMA),
        ({"structured_outputs": {"json": SCHEMA, "regex": None}}, BY_SCHEMA),
        ({"structured_outputs": {"regex": "a"}}, RegexConstraint("a")),
        ({"structured_outputs": {"json": SCHEMA, "disable_any_whitespace": True}}, BY_SCHEMA),
        ({"guided_json": {}}, SchemaConstraint({"type": "object"})),
        ({"guided_choice": ["a"]}, ChoiceConstraint(("a",))),
        ({"grammar": 'root ::= "a"'}, GrammarConstraint('root ::= "a"')),
        ({"guided_grammar": '?start: "a"'}, GrammarConstraint('?start: "a"', "lark")),
        ({"grammar": "", "json_schema": "", "response_format": {"type": "text"}}, None),
    ],
)
async def test_every_servers_form_becomes_one_constraint(api, fields, constraint):
    await api.chat(**fields)
    await api.post("completions", prompt="Hi", **fields)
    for job, generation in api.runtime.asked:
        assert generation.constraint == constraint and not FIELDS & generation.body.keys()
        assert (Feature.JSON_SCHEMA in job.needs) == bool(constraint)
    assert len(api.runtime.asked) == 2


async def test_a_requests_constraint_overrides_the_models_default(api):
    api.runtime.defaults = {"guided_regex": "a"}
    for fields in ({}, {"json_schema": SCHEMA}, {"response_format": {"type": "text"}}):
        await api.chat(**fields)
    assert [g.constraint for _, g in api.runtime.asked] == [RegexConstraint("a"), BY_SCHEMA, None]


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"json_schema": SCHEMA, "guided_regex": "a"}, "guided_regex"),
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_choice": []}, "guided_choice"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
        ({"structured_outputs": {"choices": ["a"]}}, "structured_outputs"),
        ({"grammar": "#" * MAX_CONSTRAINT_BYTES}, "grammar"),
    ],
    ids=["two", "not JSON", "no choices", "tag", "misspelt", "large"],
)
async def test_one_that_makes_no_sense_is_refused(api, fields, field):
    assert refused_field(await api.chat(**fields)) == field
