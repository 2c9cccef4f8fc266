"""Turns a request's JSON into typed values, or into a 400 that names the field."""

import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeVar

import msgspec

from gateway.errors import Code, GatewayError

T = TypeVar("T")

_PLACE = re.compile(r" - at (?:`key` in )?`\$([^`]*)`$")
_MISSING = re.compile(r"Object missing required field `(\w+)`")
_MAX_QUOTED_CHARACTERS = 200  # A complaint may quote the value, which may be megabytes long.

_decoder: Callable[[Any], msgspec.json.Decoder[Any]] = cache(msgspec.json.Decoder)


def invalid(param: str, problem: str) -> GatewayError:
    return GatewayError(Code.INVALID_REQUEST, f"`{param}`: {problem}", param=param)


def parse(kind: type[T], fields: Mapping[str, Any]) -> T:
    """Read fields, each a plain value or still `Raw`, as a struct. Unknown ones are ignored."""
    return decode(kind, msgspec.json.encode(fields))


def decode(kind: type[T], source: bytes | msgspec.Raw, param: str = "") -> T:
    """Read JSON that is known to be well formed. `param` is where in the request it was."""
    try:
        value: T = _decoder(kind).decode(source)
    except msgspec.DecodeError as error:
        raise _explain(str(error), param) from None
    return value


def _explain(complaint: str, param: str) -> GatewayError:
    if place := _PLACE.search(complaint):
        complaint, param = complaint[: place.start()], param + place[1].replace("[...]", "")
    if missing := _MISSING.fullmatch(complaint):
        complaint, param = "This field is required", f"{param}.{missing[1]}"
    return invalid(param.lstrip(".") or "body", f"{complaint[:_MAX_QUOTED_CHARACTERS]}.")
