"""The ways in which a client asks for a long input to be cut."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from engines.truncation import Side, Truncation
from gateway.api.validation import parse

TokenLimit = Annotated[int, Meta(ge=-1, le=2**31 - 1)]

SWITCHES = frozenset({"truncate", "truncation", "truncate_prompt_tokens"})

_Word = Literal["NONE", "START", "END", "none", "start", "end", "true", "false"]
_SIDES: dict[str, Side] = {"left": "left", "start": "left", "right": "right", "end": "right"}


class TruncationFields(Struct, kw_only=True):
    """Those of vLLM, TEI, Cohere, Voyage and OpenAI's Responses. Every route takes them all."""

    truncate_prompt_tokens: Annotated[TokenLimit, Meta(description="-1: what fits.")] | None = None
    truncate: bool | _Word | None = None
    truncation: bool | Literal["auto", "disabled"] | None = None
    truncation_side: Literal["left", "right", "Left", "Right"] | None = None


def read_truncation(
    fields: Mapping[str, Any],
    defaults: Mapping[str, Any],
    document_tokens: int = 0,
    query_tokens: int = 0,
) -> Truncation | None:
    """`None` unless it is asked for. Any switch in the request overrules all in the defaults."""
    if not SWITCHES.isdisjoint(fields):
        defaults = {name: value for name, value in defaults.items() if name not in SWITCHES}
    given, names = {**defaults, **fields}, TruncationFields.__struct_fields__
    asked = parse(TruncationFields, {name: given[name] for name in names if name in given})
    word = str(asked.truncate).lower()
    limits = asked.truncate_prompt_tokens or 0, document_tokens, query_tokens
    if not (any(limits) or word in ("true", *_SIDES) or asked.truncation in (True, "auto")):
        return None
    prompt, document, query = (limit if limit > 0 else None for limit in limits)
    side = _SIDES.get((asked.truncation_side or word).lower())
    return Truncation(prompt_tokens=prompt, document_tokens=document, query_tokens=query, side=side)
