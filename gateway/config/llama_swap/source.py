"""Reads llama-swap's file as llama-swap does: its macros, and the words of its commands."""

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import yaml

from gateway.config.document import MAX_FILE_BYTES, YamlDocument, typed
from gateway.config.errors import KeyPath

Section: TypeAlias = dict[str, Any]

_MACRO = re.compile(r"\$\{([\w-]+)\}", re.ASCII)
_VARIABLE = re.compile(r"\$\$\{env\.(\w+)\}")
_LATER = {"PORT": "{port}", "PID": "{pid}"}
_KINDS: dict[type, str] = {dict: "a set of `key: value` lines", list: "a list", str: "one value"}


class Unusable(Exception):
    """Why a part of the file cannot be carried over."""


class Unquoted(str):
    """A scalar that would be a number or a switch, if it reads as one once macros are filled in."""


class SwapDocument(YamlDocument):
    def _scalar(self, node: yaml.ScalarNode, path: KeyPath) -> object:
        return node.value if node.style else Unquoted(node.value)


def read(paths: Sequence[Path]) -> Section:
    """Several files, or a folder of them, are one configuration, as with `-config-dir`."""
    whole: Section = {}
    for path in paths:
        for file in sorted(path.glob("*.y*ml")) if path.is_dir() else [path]:
            part = SwapDocument(file).data or {}
            if not isinstance(part, dict):
                raise Unusable(f"{file.name} should be {_KINDS[dict]}")
            whole = merged(whole, part)
    return whole


def merged(base: Section, over: Section) -> Section:
    both = (k for k in over if isinstance(over[k], dict) and isinstance(base.get(k), dict))
    return base | over | {key: merged(base[key], over[key]) for key in both}


def take(section: Section, key: str, kind: type) -> Any:
    """Remove and return a member, so that what is left at the end was not carried over."""
    value = section.pop(key, None)
    if value is not None and not isinstance(value, kind):
        raise Unusable(f"`{key}` should be {_KINDS[kind]}")
    return kind() if value is None else value


def take_texts(section: Section, key: str) -> list[str]:
    return [take({key: each}, key, str) for each in take(section, key, list) if each is not None]


def take_number(section: Section, key: str, default: int = 0) -> int:
    text = take(section, key, str) or str(default)
    if not re.fullmatch(r"-?[0-9]{1,18}", text):
        raise Unusable(f"`{key}` should be a whole number")
    return int(text)


def expanded(value: Any, macros: Mapping[str, Any], key: str = "") -> Any:
    """With its macros filled in, and its variables and blanks as Gearshift writes them."""
    if isinstance(value, dict):
        by_name = key == "setParamsByID"
        return {
            str(_text(name, macros)) if by_name else name: expanded(each, macros, name)
            for name, each in value.items()
        }
    if isinstance(value, list):
        return [expanded(each, macros) for each in value]
    if not isinstance(value, str) or key in ("metadata", "description"):
        return value
    # A macro in a comment must not become part of the command.
    return _text(_without_comments(value) if key in ("cmd", "cmdStop") else value, macros)


def _text(text: str, macros: Mapping[str, Any]) -> str:
    """The last macro goes first, since a macro may use those before it."""
    kind = type(text)
    for name in reversed(list(macros)):
        use, value = f"${{{name}}}", take({name: macros[name]}, name, str)
        if len(text) + text.count(use) * len(value) > MAX_FILE_BYTES:
            raise Unusable("its macros expand to over 1 MiB")
        kind = type(value) if text == use else kind
        text = text.replace(use, value)
    if unknown := [name for name in _MACRO.findall(text) if name not in _LATER]:
        raise Unusable(f"the macro `{unknown[0]}` is not defined before its use")
    text = _MACRO.sub(lambda match: _LATER[match[1]], text).replace("${", "$${")
    return kind(_VARIABLE.sub(r"${\1}", text))


def as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: as_json(each) for name, each in value.items()}
    if isinstance(value, list):
        return [as_json(each) for each in value]
    return typed(str(value)) if isinstance(value, Unquoted) else value


def words_of(command: str) -> list[str]:
    if re.search(r"(?:^|[\s\"'=])[A-Za-z]:\\|\.exe\b", command):
        raise Unusable("its command is for Windows, where Gearshift runs only inside WSL2")
    lines = (re.sub(r"\\\s*$", " ", line) for line in _without_comments(command).split("\n"))
    try:
        return shlex.split("\n".join(lines))
    except ValueError as error:
        raise Unusable(f"its command cannot be read ({str(error).lower()})") from None


def _without_comments(command: str) -> str:
    return "\n".join(line for line in command.split("\n") if not line.lstrip().startswith("#"))
