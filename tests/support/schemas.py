"""Generated JSON Schemas, and a plain reading of GBNF to try grammars with."""

import json
from functools import cache

import jsonschema_rs

from engines.constraints.expressions import Alternation, Characters, Concatenation, Repetition
from engines.constraints.formats import FORMATS
from engines.constraints.gbnf_parser import parse_gbnf

PATTERNS = [
    *(r"^\d{4}$", r"^\w{1,3}-\d?$", r"^[A-Z]{2}\s\d{2}$", r"^(?:a|bc){1,3}$", r"^\+?[1-9]\d{1,3}$"),
    *(r"^.{2}$", r"^[^a-z]{1,3}$", r'^"\\$', r"^(?!0)\d{2}$", r"^(?=.*\d)[a-c0-9]{3}$", "^é|ü$"),
    *("[a-c]{2}", r"^\S", r"\.py$", r"^(a*)*b$", r"^\p{Lu}\p{Ll}$"),
]
NAMES = ["a", "name", "two words", "größe", 'q"', "root", "*", "$ref", "a/b"]
VALUES = ["red", "", 'say "hi"\n', "ü\\", 1, -2.5, True, None, [1], {"k": 1}]
REFUSED = {
    "not": {"not": {"type": "null"}},
    "if": {"if": {"type": "string"}, "then": {"minLength": 1}},
    "contains": {"type": "array", "contains": {"const": 1}},
    "dependentRequired": {"type": "object", "dependentRequired": {"a": ["b"]}},
    "pattern": {"type": "string", "pattern": r"^(a)\1$"},
    "$ref": {"$ref": "#/$defs/missing"},
}


def generated_schema(random):
    """A schema that some short value fits, and the keywords in it that must be refused."""
    definitions, refused = {}, set()

    def string():
        return {"type": "string"} | random.choice(
            [
                {"minLength": random.randint(0, 2), "maxLength": random.randint(2, 5)},
                {"pattern": random.choice(PATTERNS), "maxLength": 6},
                {"pattern": random.choice(PATTERNS[:10])},
                {"format": random.choice(sorted(FORMATS))},
                {"maxLength": random.choice([2000, 65_536, 2**31]), "pattern": r"^\d\d$"},
            ]
        )

    def number():
        kind = random.choice(["integer", "number"])
        low = random.choice([-100, -7.5, -1, 0, 0.25, 3, 99])
        high = low + random.choice([21, 40.5, 1000])
        keywords = [
            {random.choice(["minimum", "exclusiveMinimum"]): low},
            {random.choice(["maximum", "exclusiveMaximum"]): high},
            {"multipleOf": random.choice([2, 5, 7, 0.5, 0.01])},
        ]
        chosen = random.sample(keywords, random.randint(0, 3))
        return {"type": kind} | {name: value for each in chosen for name, value in each.items()}

    def members(depth):
        names = random.sample(NAMES, random.randint(1, 3))
        return {
            "type": "object",
            "properties": {name: value(depth) for name in names},
            "required": [name for name in names if random.random() < 0.7],
        }

    def reference(depth):
        inner = value(depth)
        name = f"Model[{len(definitions)}]/~"
        definitions[name] = inner
        escaped = name.replace("~", "~0").replace("/", "~1").replace("[", "%5B").replace("]", "%5D")
        return {"$ref": f"#/$defs/{escaped}", "description": "It has siblings."}

    def unenforceable():
        refused.add(keyword := random.choice(sorted(REFUSED)))
        return REFUSED[keyword]

    def value(depth):
        if random.random() < 0.03:
            return unenforceable()
        leaves = [
            *(string, string, number, number),
            lambda: {"enum": random.sample(VALUES, 3)},
            lambda: {"const": random.choice(VALUES)},
            lambda: {"type": ["boolean", "null"]},
            lambda: {"allOf": [{"type": "integer", "minimum": 5}, {"maximum": 9}]},
            lambda: {"type": "string", "enum": ["ab", "abcd", 1], "minLength": 3},
            lambda: {"items": {"enum": [1, 2, 3]}, "uniqueItems": True, "minItems": 2},
        ]
        within = depth - 1
        branches = [
            lambda: members(within) | {"additionalProperties": False},
            lambda: members(within) | {"minProperties": 1},
            lambda: {"type": "array", "items": value(within), "minItems": 1, "maxItems": 2},
            lambda: {"prefixItems": [value(within), value(within)], "minItems": 1, "items": False},
            lambda: {"anyOf": [value(within), {"const": "other"}]},
            lambda: {"oneOf": [members(within), {"const": "other"}]},
            lambda: {"allOf": [members(within), {"properties": {"z": number()}}]},
            lambda: {
                "patternProperties": {r"^x\d$": value(within)},
                "additionalProperties": False,
                "maxProperties": 2,
            },
            lambda: {"propertyNames": {"enum": ["l", "r"]}, "additionalProperties": value(within)},
            lambda: reference(within),
        ]
        return random.choice(leaves + 2 * branches if depth else leaves)()

    schema = members(2)
    if random.random() < 0.15:
        schema["properties"]["next"] = {"anyOf": [{"type": "null"}, {"$ref": "#"}]}
    return schema | {"$defs": definitions}, refused


def broken_keywords(schema, text):
    """By the validator as it comes, with none of the gateway's changes."""
    validator = jsonschema_rs.validator_for(schema, validate_formats=True, offline=True)
    return {error.kind.name for error in validator.iter_errors(json.loads(text))}


_rules = cache(parse_gbnf)


def sentence(grammar, random):
    """A random text that the grammar allows. Once it is long, it takes the quickest way out."""
    rules, text = _rules(grammar), []
    pending = [rules["root"]]
    while pending:
        match part := pending.pop():
            case Characters(ranges):
                first, last = random.choice(ranges)
                text.append(chr(random.choice([first, last, random.randint(first, last)])))
            case Concatenation(parts):
                pending += reversed(parts)
            case Alternation(parts):
                pending.append(random.choice(parts))
            case Repetition(inner, least, most):
                more = random.choice([0, 0, 1, 3]) if len(text) < 300 else 0
                pending += [inner] * min(least + more, least + more if most is None else most)
            case _:
                pending.append(rules[part.name])
    return "".join(text)


def allows(grammar, text):
    """It tries every parse in turn, each with a linked list of the parts still to match."""
    rules = _rules(grammar)
    parses = [(0, (rules["root"], None))]
    while parses:
        at, todo = parses.pop()
        if todo is None:
            if at == len(text):
                return True
            continue
        part, rest = todo
        match part:
            case Characters():
                if at < len(text) and ord(text[at]) in part:
                    parses.append((at + 1, rest))
            case Concatenation(parts):
                for each in reversed(parts):
                    rest = (each, rest)
                parses.append((at, rest))
            case Alternation(parts):
                parses += [(at, (each, rest)) for each in parts]
            case Repetition(inner, least, most):
                if not least:
                    parses.append((at, rest))
                if most != 0:
                    again = Repetition(inner, max(0, least - 1), most and most - 1)
                    parses.append((at, (inner, (again, rest))))
            case _:
                parses.append((at, (rules[part.name], rest)))
    return False
