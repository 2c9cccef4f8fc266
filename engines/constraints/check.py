"""Checks a finished answer against its constraint, as the client wrote it."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

import jsonschema_rs
import msgspec

from engines.constraints.automata import PatternRecogniser, StepLimit, TooComplex
from engines.constraints.compiler import read_regex
from engines.constraints.patterns import PatternError, parse_pattern
from engines.constraints.subschemas import JsonSchema, map_subschemas
from engines.errors import Refused
from engines.messages import ChoiceConstraint, Constraint, RegexConstraint, SchemaConstraint

Check: TypeAlias = Callable[[str], str | None]
"""Says what is wrong with an answer, if anything is. It blocks."""

# A check's work is bounded by the answer's length. Real schemas need a tenth of this.
_BASE_STEPS, _STEPS_PER_CHARACTER = 200_000, 100
_STEPS_PER_REFERENCE = 20  # Following one takes as long as this many of an automaton's.
_BOUNDED = jsonschema_rs.FancyRegexOptions(backtrack_limit=100_000)
_STEP = "x-gearshift-step"
_QUOTED_CHARACTERS = 200
_VAGUE = ("anyOf", "type")
# These say nothing of which values fit, so a slip in one is no reason to refuse a schema.
_ANNOTATIONS = frozenset(
    {"$schema", "$comment", "title", "description", "default", "examples", "deprecated"}
)


def check_for(constraint: Constraint) -> Check | None:
    """Raises `Refused` for a constraint that is not valid. It blocks.

    A grammar has no check: it is sent only to an engine that is known to enforce it.
    """
    match constraint:
        case SchemaConstraint(schema, strict=True):
            return _SchemaCheck(schema)
        case ChoiceConstraint(choices):
            return lambda text: None if text in choices else "is not one of the `choice`s"
        case RegexConstraint(pattern):
            regex = read_regex(pattern)

            def check(text: str) -> str | None:
                with suppress(TooComplex, RecursionError):
                    matches = PatternRecogniser(regex, _limit_for(text)).matches(text)
                    return None if matches else "does not match the `regex`"
                return "takes too long to match against the `regex`"

            return check
    return None


def _limit_for(text: str) -> StepLimit:
    return StepLimit(_BASE_STEPS + _STEPS_PER_CHARACTER * len(text))


class _SchemaCheck:
    """Lends the validator two keywords, so that no schema can keep it busy for long.

    One counts the references followed, whose number can double with each level of an answer. The
    other matches a `pattern` as the grammar did, with no backtracking.
    """

    def __init__(self, schema: JsonSchema) -> None:
        self._limit = StepLimit(0)
        self._gave_up = False
        try:
            prepared, errors = _prepared(schema), []
        except RecursionError:
            raise Refused("The schema is nested too deeply. Flatten it.") from None
        keywords: Any = {_STEP: self._step_keyword, "pattern": self._pattern_keyword}
        # The older draft is for `items` that are a list.
        for draft in (jsonschema_rs.Draft202012Validator, jsonschema_rs.Draft201909Validator):
            try:
                self._validator = draft(
                    prepared,
                    offline=True,
                    validate_formats=True,
                    pattern_options=_BOUNDED,
                    keywords=keywords,
                )
                return
            except ValueError as error:
                errors.append(error)
        raise _not_valid(errors[0])

    def __call__(self, text: str) -> str | None:
        try:
            value = msgspec.json.decode(text)
        except (msgspec.DecodeError, RecursionError):
            return "is not JSON, as its schema requires"
        self._limit, self._gave_up, problem = _limit_for(text), False, None
        try:
            self._validator.validate(value)
        except jsonschema_rs.ValidationError as raised:
            error = _deepest(raised)
            steps = (f"[{s}]" if isinstance(s, int) else f".{s}" for s in error.instance_path)
            problem = f"breaks its schema's `{error.kind.name}` at `${''.join(steps)}`"
        except ValueError:
            return "is nested too deeply to be checked against its schema"
        return (
            "takes too long to check against its schema's `$ref`s and `pattern`s"
            if self._gave_up
            else problem
        )

    def _step_keyword(self, *_: object) -> "_Keyword":
        def step(value: object) -> bool:
            self._limit.spend(_STEPS_PER_REFERENCE)
            return True

        return self._keyword(step)

    def _pattern_keyword(self, schema: object, pattern: str, path: object) -> "_Keyword":
        try:
            expression = parse_pattern(pattern)
        except PatternError:  # Such as one with a backreference.
            library = jsonschema_rs.validator_for({"pattern": pattern}, pattern_options=_BOUNDED)
            return self._keyword(library.is_valid)
        return self._keyword(
            lambda value: (
                not isinstance(value, str)
                or PatternRecogniser(expression, self._limit).matches(value)
            )
        )

    def _keyword(self, holds: Callable[[Any], bool]) -> "_Keyword":
        def bounded(value: object) -> bool:
            try:
                return not self._gave_up and holds(value)
            except (TooComplex, RecursionError):
                self._gave_up = True
                return False

        return _Keyword(bounded)


class _Keyword:
    def __init__(self, holds: Callable[[Any], bool]) -> None:
        self._holds = holds

    def validate(self, value: object) -> None:
        if not self._holds(value):
            raise ValueError


def _deepest(error: jsonschema_rs.ValidationError) -> jsonschema_rs.ValidationError:
    """Of the options of an `anyOf`, the one that the value followed furthest is the one meant."""
    within = [_deepest(each) for option in getattr(error.kind, "context", ()) for each in option]
    return max(
        [error, *within], key=lambda each: (len(each.instance_path), each.kind.name not in _VAGUE)
    )


def _prepared(schema: Any) -> Any:
    """With its references counted, and the forms of OpenAPI and old drafts brought up to date."""
    if not isinstance(schema, dict):
        return schema
    changed = {
        keyword: value
        for keyword, value in map_subschemas(schema, lambda _, each: _prepared(each)).items()
        if keyword not in _ANNOTATIONS and (value is not None or keyword == "const")
    }
    if isinstance(changed.get("required"), bool):
        del changed["required"]
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        is_switch = isinstance(changed.get(exclusive), bool)
        if is_switch and changed.pop(exclusive) and bound in changed:
            changed[exclusive] = changed.pop(bound)
    for keyword in ("$ref", "$dynamicRef", "$recursiveRef"):
        if keyword in changed and isinstance(others := changed.get("allOf", []), list):
            counted = {"if": {_STEP: True}, "then": {keyword: changed.pop(keyword)}}
            changed["allOf"] = [*others, counted]
    if changed.pop("nullable", None) is True:
        named = {k: changed.pop(k) for k in ("$defs", "definitions") if k in changed}
        return {"if": {"type": "null"}, "else": changed} | named
    return changed


def _not_valid(error: ValueError) -> Refused:
    why = str(error).partition("\n")[0][:_QUOTED_CHARACTERS]
    if not isinstance(error, jsonschema_rs.ValidationError):
        return Refused(f"The schema is not valid: {why}.")
    if error.kind.name == "$ref":
        return Refused(
            f"The schema has a `$ref` that does not lead to a part of it: {why}. Nothing is "
            "fetched, so put what it refers to in `$defs`."
        )
    place = "/".join(map(str, error.instance_path or error.schema_path))[-_QUOTED_CHARACTERS:]
    return Refused(f"The schema is not valid at `#/{place}`: {why}.")
