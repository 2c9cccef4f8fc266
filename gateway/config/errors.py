"""Mistakes in a configuration, told by file, line and key."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias, get_args

from pydantic import BaseModel, ValidationError

from gateway.config.schema import Config
from gateway.config.schema.models import UNNAMED, ShortModel, VariantConfig
from gateway.errors import suggest

KeyPath: TypeAlias = tuple[str | int, ...]

_EXPECTED = {
    "missing": "this is required",
    "too_short": "this needs at least one entry",
    "model_type": "this should be a set of `key: value` lines",
    "dict_type": "this should be a set of `key: value` lines",
    "tuple_type": "this should be a list, such as [a, b]",
}
_COMMON_DEFAULTS = frozenset(
    {"temperature", "top_p", "top_k", "min_p", "max_tokens", "stop", "seed", "reasoning_effort"}
    | {"repetition_penalty", "repeat_penalty", "presence_penalty", "chat_template_kwargs"}
)


@dataclass(frozen=True)
class Mistake:
    path: KeyPath
    message: str


class ConfigError(Exception):
    @classmethod
    def listing(
        cls, mistakes: Sequence[Mistake], origin: str, lines: Mapping[KeyPath, int]
    ) -> Self:
        def place(path: KeyPath) -> str:
            path = _as_written(path)
            parents = (folded(path[:length]) for length in range(len(path), 0, -1))
            line = next((f":{lines[parent]}" for parent in parents if parent in lines), "")
            key = ".".join(str(part) for part in path if part != "[key]")
            return f"{origin}{line}: {key}" if key else origin

        return cls("\n".join(f"{place(each.path)}: {each.message}" for each in mistakes))


def _as_written(path: KeyPath) -> KeyPath:
    """A short form has no `variants` in the file."""
    if path[2:3] == ("variants",) and (unnamed := UNNAMED.fullmatch(str((*path, "")[3]))):
        return (*path[:2], *filter(None, [unnamed[1]]), *path[4:])
    return path


def folded(path: KeyPath) -> KeyPath:
    """Normalise case and hyphens, so that every spelling of a key compares equal."""
    return tuple(str(part).lower().replace("-", "_") for part in path)


def mistakes_in(error: ValidationError) -> Iterator[Mistake]:
    # The input is left out of these messages, as it may be an API key.
    for detail in error.errors(include_input=False):
        path, kind = detail["loc"], detail["type"]
        if kind == "extra_forbidden":
            message = _unknown_key(path)
        else:
            message = _EXPECTED.get(kind) or detail["msg"].removeprefix("Value error, ")
        yield Mistake(path, message.replace("Input should", "this should"))


def _unknown_key(path: KeyPath) -> str:
    key, section = str(path[-1]), path[:-1]
    of_model = path[0] == "models" and len(_as_written(section)) == 2
    if of_model and key in VariantConfig.model_fields:
        return "this is a variant's key; move it into each of the `variants`"
    keys = [*ShortModel.model_fields, "variants"] if of_model else _keys_at(section)
    if "defaults" in keys and key in _COMMON_DEFAULTS:
        return "this is a field of requests; move it under `defaults`"
    return f"unknown key; {suggest(key, keys)}"


def _keys_at(path: KeyPath) -> list[str]:
    """The keys that the section at this path may have."""
    section: type[BaseModel] = Config
    named_entry = False
    for part in path:
        if named_entry or isinstance(part, int):
            named_entry = False
            continue
        annotation = section.model_fields[part].annotation
        named_entry = getattr(annotation, "__origin__", None) is dict
        section = next(_sections_in(annotation))
    return list(section.model_fields)


def _sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _sections_in(argument)
