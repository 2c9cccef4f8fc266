"""Checks each model's `defaults`, by the types that will read them, before any request does."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
from msgspec import Struct

from engines.fields import ENGINE_FIELDS, RESERVED, fields_read_by
from engines.spec import Task
from gateway.api.chat.request import ChatSettings
from gateway.api.completions import CompletionRequest
from gateway.api.embeddings import EmbeddingRequest
from gateway.api.misspellings import MISSPELT, SIMILAR, closest, misspelt_within
from gateway.api.rerank import RerankRequest
from gateway.api.spellings import WRAPPERS, respell, synonym_of
from gateway.api.validation import decode_leniently, with_no_limit
from gateway.config.errors import ConfigError, KeyPath, Mistake
from gateway.config.schema import Config, ModelConfig
from gateway.errors import GatewayError

log = logging.getLogger(__name__)

# A model's task may not be known yet, so the fields of every task are allowed.
_REQUESTS: tuple[type[Struct], ...] = (
    ChatSettings,
    CompletionRequest,
    EmbeddingRequest,
    RerankRequest,
)
_NEVER_DEFAULTS = frozenset({"model", "messages"})


def with_checked_defaults(config: Config) -> Config:
    """Gives every default its own name. One that could do nothing is a `ConfigError`."""
    mistakes: list[Mistake] = []

    def checked(model: ModelConfig, given: dict[str, Any], *place: str) -> dict[str, Any]:
        """The change to make to the model or preset that has these defaults."""
        try:
            defaults, written = _respelt(model, given)
        except GatewayError as error:
            mistakes.append(Mistake((*place, "defaults", error.param or ""), _problem(error)))
            return {}
        for key, value in defaults.items():
            at: KeyPath = (*place, "defaults", *_place_of(written.get(key, key), given))
            problems = _problems(model, key, value, written)
            mistakes.extend(Mistake(at + path, problem) for path, problem in problems)
        return {"defaults": defaults}

    models = {}
    for name, model in config.models.items():
        presets = {
            key: preset.model_copy(
                update=checked(model, preset.defaults, "models", name, "presets", key)
            )
            for key, preset in model.presets.items()
        }
        change = checked(model, model.defaults, "models", name) | {"presets": presets}
        models[name] = model.model_copy(update=change)
    if mistakes:
        raise ConfigError.listing(mistakes, config.origin.name, config.origin.lines)
    return config.model_copy(update={"models": models})


def _place_of(key: str, defaults: Mapping[str, Any]) -> KeyPath:
    wrappers = (name for name in WRAPPERS if isinstance(defaults.get(name), dict))
    wrapper = next((name for name in wrappers if key in defaults[name]), None)
    return (wrapper, key) if wrapper and key not in defaults else (key,)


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
    elif key in model.engine_fields:
        return
    elif within := list(_untyped_problems(model, key, value)):
        yield from within
    elif key not in written.values() and (advice := _unknown(model, key)):
        yield (), f"unknown field; {advice}"


def _untyped_problems(model: ModelConfig, key: str, value: object) -> Iterator[tuple[KeyPath, str]]:
    """What a wrapper still holds was not understood."""
    if key in WRAPPERS and isinstance(value, dict):
        for name, member in value.items():
            yield from (((name, *at), text) for at, text in _problems(model, name, member, {}))
    else:
        yield from misspelt_within(key, value, None)


def _unknown(model: ModelConfig, key: str) -> str | None:
    """Gearshift cannot know all that a user's own server or build reads, but can see a slip."""
    variants = model.variants.values()
    any_server = any(fields_read_by(variant.engine) is None for variant in variants)
    known = [name for kind in _REQUESTS for name in kind.__struct_fields__] + [*ENGINE_FIELDS]
    otherwise = "If the engine does read it, list it in the model's `engine_fields`."
    if meant := closest(key, known, MISSPELT if any_server else SIMILAR):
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
    yield from misspelt_within(key, value, typed)


def _problem(error: GatewayError) -> str:
    return error.message.removeprefix(f"`{error.param}`: ")
