"""Recognises the decimal numbers within a shape's bounds that are multiples of its step."""

import math
import re
from collections.abc import Hashable
from dataclasses import dataclass
from fractions import Fraction

from engines.constraints.automata import PatternRecogniser, Recogniser, StepLimit
from engines.constraints.expressions import Characters
from engines.constraints.patterns import parse_pattern
from engines.constraints.shapes import Bound, NumberShape

_INTEGER_DIGITS = 20  # As many as 64 bits have.
# A double holds any 15 digits exactly, so a client's parser cannot round a number past its bound.
_FRACTION_DIGITS = 14
_WHOLE = rf"(0|[1-9]\d{{0,{_INTEGER_DIGITS - 1}}})"
_DECIMAL = rf"({_WHOLE}|(?=.{{3,{_FRACTION_DIGITS + 2}}}$){_WHOLE}\.\d+)"
_SIGN = r"(-(?![0.]*$))?"  # There is no -0.


def number_recognisers(shape: NumberShape, limit: StepLimit) -> list[Recogniser]:
    """What together accept the shape's numbers. The last is for its multiple, if it has one."""
    pattern = "^"
    if shape.low:
        pattern += f"(?={_above(shape.low)})"
    if shape.high:
        pattern += f"(?!{_above(Bound(shape.high.value, not shape.high.exclusive))})"
    pattern += f"{_SIGN}{_WHOLE if shape.integer else _DECIMAL}$"
    recognisers: list[Recogniser] = [PatternRecogniser(parse_pattern(pattern), limit)]
    if shape.multiple:
        recognisers.append(_Multiples(shape.multiple))
    return recognisers


def _above(bound: Bound) -> str:
    """A pattern for the numbers that meet a lower bound."""
    if bound.value >= 0:
        return _magnitude_above(bound)
    return rf"(\d|-(?!{_magnitude_above(Bound(-bound.value, not bound.exclusive))}))"


def _magnitude_above(bound: Bound) -> str:
    value = min(bound.value, Fraction(10**_INTEGER_DIGITS))
    scaled = value * 10**_FRACTION_DIGITS
    whole, part = divmod(math.floor(scaled), 10**_FRACTION_DIGITS)
    digits, decimals = str(whole), f"{part:0{_FRACTION_DIGITS}}".rstrip("0")
    # It is longer, or it is the same up to a digit that is greater.
    ways = [rf"\d{{{len(digits) + 1}}}", rf"{digits}\.{decimals}0*[1-9]"]
    for at, digit in enumerate(digits):
        if digit != "9":
            ways.append(rf"{digits[:at]}[{int(digit) + 1}-9]\d{{{len(digits) - at - 1}}}")
    for at, digit in enumerate(decimals):
        if digit != "9":
            ways.append(rf"{digits}\.{decimals[:at]}[{int(digit) + 1}-9]")
    if not bound.exclusive and scaled.denominator == 1:
        ways.append(re.escape(f"{digits}.{decimals}") if decimals else digits)
    return f"({'|'.join(ways)})"


@dataclass(frozen=True)
class _Multiples:
    """Its state is the remainder so far, and the decimal places read: `None` before the point."""

    multiple: Fraction
    start = (0, None)
    sets = tuple(map(Characters.of, "0123456789."))

    def step(self, state: tuple[Fraction, int | None], point: int) -> Hashable:
        remainder, places = state
        if chr(point) == ".":
            return (remainder, 0)
        if chr(point) not in "0123456789":
            return state
        digit = int(chr(point))
        if places is None:
            return ((remainder * 10 + digit) % self.multiple.numerator, None)
        if 10**places % self.multiple.denominator == 0:  # No further place could matter.
            return digit == 0 and state
        return ((remainder + Fraction(digit, 10 ** (places + 1))) % self.multiple, places + 1)

    def accepts(self, state: tuple[Fraction, int | None]) -> bool:
        return state[0] % self.multiple == 0
