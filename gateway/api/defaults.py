"""Checks each model's `defaults`, by the types that will read them, before any request does."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from engines.fields import ENGINE_FIELDS, RESERVED, fields_read_by
from engines.spec import Task
from gateway.api.chat.request import ChatSettings
from gateway.api.completions import CompletionRequest
from gateway.api.embeddings import EmbeddingRequest
from gateway.api.rerank import RerankRequest
from gateway.api.spellings import respell, synonym_of
from gateway.api.validation import decode_leniently, with_no_limit
from gateway.config.errors import ConfigError, KeyPath, Mistake
from gateway.config.schema import Config, ModelConfig, Preset
from gateway.errors import GatewayError

log = logging.getLogger(__name__)

S = TypeVar("S", ModelConfig, Preset)

# A model's task may not be known yet, so the fields of every task are allowed.
_REQUESTS: tuple[type[Struct], ...] = (
    ChatSettings,
    CompletionRequest,
    EmbeddingRequest,
    RerankRequest,
)
_NEVER_DEFAULTS = frozenset({"model", "messages"})
_TEMPLATE_VARIABLES = ("enable_thinking", "reasoning_effort")
# One slip in a name of eight letters. Real neighbours, such as `top_a` and `top_p`, are below it.
_MISSPELT = 0.87
_SIMILAR = 0.7


def with_checked_defaults(config: Config) -> Config:
    """Gives every default its own name. One that could do nothing is a `ConfigError`."""
    mistakes: list[Mistake] = []

    def checked(model: ModelConfig, section: S, *place: str) -> S:
        try:
            defaults, written = _respelt(model, section.defaults)
        except GatewayError as error:
            mistakes.append(Mistake((*place, "defaults", error.param or ""), _problem(error)))
            return section
        for key, value in defaults.items():
            at: KeyPath = (*place, "defaults", written.get(key, key))
            problems = _problems(model, key, value, written)
            mistakes.extend(Mistake(at + path, problem) for path, problem in problems)
        return section.model_copy(update={"defaults": defaults})

    models = {}
    for name, model in config.models.items():
        presets = {
            key: checked(model, preset, "models", name, "presets", key)
            for key, preset in model.presets.items()
        }
        models[name] = checked(model, model, "models", name).model_copy(update={"presets": presets})
    if mistakes:
        raise ConfigError.listing(mistakes, config.origin.name, config.origin.lines)
    return config.model_copy(update={"models": models})


def _respelt(model: ModelConfig, defaults: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The defaults, and how each of those that were respelt had been written."""
    written: dict[str, str] = {}
    for kind in _REQUESTS:
        if kind is not RerankRequest or model.task is Task.RERANK:  # There, `top_k` is `top_n`.
            fields, understood = respell(kind, defaults)
            defaults = {key: msgspec.json.decode(value) for key, value in fields.items()}
            written |= {meant: key for key, meant in understood.items()}
    return defaults, written


def _problems(
    model: ModelConfig, key: str, value: object, written: Mapping[str, str]
) -> Iterator[tuple[KeyPath, str]]:
    types = [
        field.type
        for kind in _REQUESTS
        for field in msgspec.structs.fields(kind)
        if field.name == key
    ]
    if not types and key not in written.values() and (meant := synonym_of(ChatSettings, key)):
        yield (), f"`{meant}` is given too, with another value; keep one"
    elif key in _NEVER_DEFAULTS or (key in RESERVED and not types):
        yield (), "this field cannot have a default, and no engine would be sent it; remove it"
    elif types or key in ENGINE_FIELDS:
        if value is not None:
            yield from _value_problems(key, value, types or [ENGINE_FIELDS[key]])
    elif key not in (*model.engine_fields, *written.values()) and (advice := _unknown(model, key)):
        yield (), f"unknown field; {advice}"


def _unknown(model: ModelConfig, key: str) -> str | None:
    """Gearshift cannot know all that a user's own server or build reads, but can see a slip."""
    variants = model.variants.values()
    any_server = any(fields_read_by(variant.engine) is None for variant in variants)
    known = [name for kind in _REQUESTS for name in kind.__struct_fields__] + [*ENGINE_FIELDS]
    otherwise = "If the engine does read it, list it in the model's `engine_fields`."
    if meant := _closest(key, known, _MISSPELT if any_server else _SIMILAR):
        return f"did you mean `{meant}`? {otherwise}"
    if any_server:
        return None
    if any(variant.executable for variant in variants):
        log.warning("The default `%s` is no known field, and may do nothing. %s", key, otherwise)
        return None
    return f"it would do nothing, so remove it. {otherwise}"


def _value_problems(key: str, value: Any, types: list[Any]) -> Iterator[tuple[KeyPath, str]]:
    source, errors = msgspec.json.encode(with_no_limit({key: value})[key]), []
    for kind in types:
        try:
            typed = decode_leniently(kind, source, key)
            break
        except GatewayError as error:
            errors.append(error)
    else:
        yield tuple((errors[0].param or "").split(".")[1:]), _problem(errors[0])
        return
    if isinstance(typed, Struct):
        for name in value.keys() - typed.__struct_encode_fields__:
            if meant := _closest(name, typed.__struct_encode_fields__, _SIMILAR):
                yield (name,), f"unknown field; did you mean `{meant}`?"
    if key == "chat_template_kwargs":
        yield from _variable_problems(value)


def _variable_problems(variables: Mapping[str, object]) -> Iterator[tuple[KeyPath, str]]:
    """A template takes any variable, and any text for true: `enable_thinking: off` is on."""
    for name, value in variables.items():
        if name == "enable_thinking" and not isinstance(value, int | None):
            yield (name,), "this should be true or false, without quotes"
        elif name not in _TEMPLATE_VARIABLES and (
            meant := _closest(name, _TEMPLATE_VARIABLES, _MISSPELT)
        ):
            yield (name,), f"did you mean `{meant}`?"


def _closest(name: str, known: Iterable[str], likeness: float) -> str | None:
    return next(iter(get_close_matches(name.lower(), list(known), 1, likeness)), None)


def _problem(error: GatewayError) -> str:
    return error.message.removeprefix(f"`{error.param}`: ")
