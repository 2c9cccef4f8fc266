"""The other ways in which clients write a request's fields, brought to those of its route.

Only a request with a field that its route does not declare comes here.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct

from engines.fields import ENGINE_FIELDS
from engines.offload import decode
from gateway.api.validation import MAX_FIELDS, NULL, decode_leniently, invalid

_OTHER_LENGTHS = ("max_new_tokens", "n_predict", "num_predict")
# The names that mean each field, on a route that has that field and not these.
_SYNONYMS = {
    "max_tokens": ("max_output_tokens", "max_completion_tokens", *_OTHER_LENGTHS),
    "max_output_tokens": ("max_tokens", "max_completion_tokens", *_OTHER_LENGTHS),
    "num_predict": ("max_tokens", "max_completion_tokens", "max_output_tokens", *_OTHER_LENGTHS),
    "stop": ("stop_sequences", "stop_sequence"),
    "stop_sequences": ("stop", "stop_sequence"),
    "repetition_penalty": ("repeat_penalty",),
    "repeat_penalty": ("repetition_penalty",),
    "temperature": ("temp",),
    "n": ("n_cmpl",),
    "truncation_side": ("truncation_direction",),
    "dimensions": ("output_dimension", "output_dimensionality"),
    "top_n": ("top_k",),
    "documents": ("texts",),
    "return_documents": ("return_text",),
}
# The SDKs merge `extra_body` into the body, and other clients copy it from the SDKs' examples.
# Ollama's clients nest their settings in `options`.
WRAPPERS = ("extra_body", "options")
_SWITCHES = ("enable_thinking", "think", "thinking", "reasoning")
# A server at a URL may know these and not Gearshift's names for them, so it is sent both.
_KEPT = frozenset({"repeat_penalty", *_SWITCHES})
_MODES = {"enabled": True, "disabled": False}


class Respelt(NamedTuple):
    fields: dict[str, Raw]
    understood: dict[str, str]
    """The other spellings that were used, each with the field that it means."""


def respell(kind: type[Struct], sent: Mapping[str, Any]) -> Respelt:
    """A field under its own name beats another spelling.

    What is not understood, or is beaten by a different value, stays as it was sent.
    """
    if len(sent) > MAX_FIELDS:
        raise invalid("body", f"It has {len(sent):,} fields; the limit is {MAX_FIELDS:,}.")
    declared, meanings = kind.__struct_fields__, _meanings(kind)
    fields = {name: _raw(value) for name, value in sent.items()}
    understood = {}
    for wrapper in WRAPPERS:
        if wrapper in fields and wrapper not in declared:
            _unwrap(fields, wrapper, meanings)
    for name in [name for name in fields if name not in declared]:
        meant = synonym_of(kind, name)
        if meant and fields.get(meant, fields[name]) == fields[name]:
            fields[meant] = fields[name] if name in _KEPT else fields.pop(name)
            understood[name] = meant
    for name in fields.keys() - declared:
        if ENGINE_FIELDS.get(name) in (int, float, bool):  # An engine may skip "0.7" in silence.
            fields[name] = _raw(decode_leniently(ENGINE_FIELDS[name], fields[name], name))
    if "chat_template_kwargs" in declared:
        for name in _SWITCHES:
            if name in fields and name not in declared and (meant := _switch(fields, name)):
                understood[name] = meant
    return Respelt(fields, understood)


def synonym_of(kind: type[Struct], name: str) -> str | None:
    """The field that this is another name for."""
    meant = _meanings(kind).get(_folded(name), name)
    return None if meant == name else meant


@cache
def _meanings(kind: type[Struct]) -> dict[str, str]:
    declared = kind.__struct_fields__
    others = {other: name for name in declared for other in _SYNONYMS.get(name, ())}
    names = {name: name for name in (*ENGINE_FIELDS, *_SWITCHES)} | others
    return {_folded(name): meant for name, meant in (names | {n: n for n in declared}).items()}


def _folded(name: str) -> str:
    """`maxTokens` and `Max-Tokens` are `max_tokens`."""
    return name.lower().replace("_", "").replace("-", "")


def _unwrap(fields: dict[str, Raw], wrapper: str, meanings: Mapping[str, str]) -> None:
    """Unknown members stay inside, for the servers that read a field of this name."""
    if not bytes(fields[wrapper]).startswith(b"{"):
        return
    members = decode(fields.pop(wrapper), dict[str, Raw])
    if len(members) > MAX_FIELDS:
        raise invalid(wrapper, f"It has {len(members):,} fields; the limit is {MAX_FIELDS:,}.")
    rest = {}
    for name, value in members.items():
        if value == NULL:
            continue
        if _folded(name) not in meanings or fields.setdefault(name, value) != value:
            rest[name] = value
    if rest:
        fields[wrapper] = _raw(rest)


def _switch(fields: dict[str, Raw], name: str) -> str:
    """Read a provider's own switch for reasoning. Returns the field that it set, if any."""
    match decode(fields[name]):
        case bool(on) | {"enabled": bool(on)}:
            pass
        case {"type": str(mode)} if mode in _MODES:
            on = _MODES[mode]
        case "true" | "false" as word:
            on = word == "true"
        case str(effort) | {"effort": str(effort)} if name in ("think", "reasoning"):
            chosen = fields.setdefault("reasoning_effort", _raw(effort))
            return "reasoning_effort" if chosen == _raw(effort) else ""
        case _:
            return ""
    given = fields.get("chat_template_kwargs", Raw(b"{}"))
    variables = {"enable_thinking": on} | decode_leniently(dict, given, "chat_template_kwargs")
    fields["chat_template_kwargs"] = _raw(variables)
    return "chat_template_kwargs" if variables["enable_thinking"] == on else ""


def _raw(value: object) -> Raw:
    return value if isinstance(value, Raw) else Raw(msgspec.json.encode(value))
