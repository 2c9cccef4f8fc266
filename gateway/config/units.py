"""Sizes, durations and rates, as people write them."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated

from pydantic import BeforeValidator, PlainValidator, WithJsonSchema

_QUANTITY = re.compile(r"(\d{1,18}(?:\.\d+)?|\.\d+)\s*([a-z]*)")
_TOKEN_RATE = re.compile(
    r"(\d{1,18}(?:[,_]\d{3}){0,5}(?:\.\d+)?)\s*([kmb]?)\s*(?:tokens)?\s*(?:/|per\b)\s*(.+)"
)
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}

# A "24 GB" card holds 24 GiB: memory is sold in binary units whatever the label says.
_BYTES = {"b": 1} | {
    prefix + suffix: 1024**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix in ("", "b", "ib")
}
_SECONDS = {
    spelling: seconds
    for spellings, seconds in [
        ("ms", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
        ("w week weeks", 7 * 86400),
        ("mo month months", 30 * 86400),
    ]
    for spelling in spellings.split()
}


def parse_size(value: object) -> int:
    """Bytes, from `24GiB`, `24 GB`, `512m` or a plain number of bytes."""
    match = _QUANTITY.fullmatch(str(value).strip().lower())
    if not match or (match[2] and match[2] not in _BYTES):
        raise ValueError(f"{value!r} is not a size; write it like 24GiB or 512 MB")
    size = int(float(match[1]) * _BYTES.get(match[2], 1))
    if not match[2] and 0 < size < 1024:
        raise ValueError(f"{value!r} has no unit; write it like {value}GiB or {value}MiB")
    return size


def parse_duration(value: object) -> float:
    """Seconds, from `90s`, `15 min`, `1h30m` or a plain number of seconds."""
    text = str(value).strip().lower()
    parts = _QUANTITY.findall(text)
    units = _SECONDS | {"": 1} if len(parts) == 1 else _SECONDS
    if not parts or _QUANTITY.sub("", text).strip() or any(unit not in units for _, unit in parts):
        raise ValueError(f"{value!r} is not a duration; write it like 90s, 15m or 1h30m")
    return sum(float(number) * units[unit] for number, unit in parts)


@dataclass(frozen=True)
class Rate:
    requests: int
    seconds: float


def parse_rate(value: object) -> Rate:
    """From `60/min`, `5/s` or `100/10m`. A plain number is requests a minute."""
    if isinstance(value, Rate):
        return value
    count, _, period = (part.strip() for part in str(value).partition("/"))
    try:
        rate = Rate(int(count), _parse_period(period or "min"))
    except ValueError:
        rate = Rate(0, 0)
    if rate.requests < 1 or rate.seconds <= 0:
        raise ValueError(f"{value!r} is not a rate; write it like 60/min or 5/s")
    return rate


@dataclass(frozen=True)
class TokenRate:
    tokens: int
    seconds: float
    period: str

    def __str__(self) -> str:
        return f"{self.tokens:,} tokens/{self.period}"


def parse_token_rate(value: object) -> TokenRate:
    """From `2M/day`, `500k per 12h` or `1,000,000 tokens/month`."""
    if isinstance(value, TokenRate):
        return value
    if match := _TOKEN_RATE.fullmatch(str(value).strip().lower()):
        tokens = round(float(re.sub("[,_]", "", match[1])) * _MULTIPLES[match[2]])
        with suppress(ValueError):
            if tokens and (seconds := _parse_period(match[3])):
                return TokenRate(tokens, seconds, match[3])
    raise ValueError(f"{value!r} is not tokens for a period; write it like 2M/day or 500k/12h")


def _parse_period(text: str) -> float:
    return parse_duration(text if text[0].isdigit() else f"1{text}")


def _written_like(*examples: str) -> WithJsonSchema:
    return WithJsonSchema({"type": ["string", "number"], "examples": list(examples)})


Size = Annotated[int, BeforeValidator(parse_size), _written_like("24GiB", "512 MB")]
Duration = Annotated[float, BeforeValidator(parse_duration), _written_like("90s", "15m")]
RequestRate = Annotated[Rate, PlainValidator(parse_rate), _written_like("60/min", "5/s")]
TokenBudget = Annotated[TokenRate, PlainValidator(parse_token_rate), _written_like("2M/day")]
