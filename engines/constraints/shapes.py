"""What is left of a JSON Schema once its references are followed and its `allOf`s are merged.

Shapes compare by identity. They form a graph, in which every cycle passes through a `RefShape`.
"""

from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

from engines.constraints.expressions import Expression


class Bound(NamedTuple):
    value: Fraction
    exclusive: bool


@dataclass(frozen=True, eq=False)
class AnyShape:
    pass


@dataclass(frozen=True, eq=False)
class EnumShape:
    values: tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class StringShape:
    patterns: tuple[Expression, ...] = ()
    """Each must be found in the string. A `format`'s comes last."""
    least: int = 0
    most: int | None = None
    path: str = "$"
    """Where in the answer it stands, for an error to name."""


@dataclass(frozen=True, eq=False)
class NumberShape:
    integer: bool
    low: Bound | None = None
    high: Bound | None = None
    multiple: Fraction | None = None
    path: str = "$"


@dataclass(frozen=True, eq=False)
class ArrayShape:
    prefix: "tuple[Shape, ...]"
    rest: "Shape | None"
    """The shape of each item after the prefix, if there may be any."""
    least: int = 0
    most: int | None = None
    unique: bool = False


@dataclass(frozen=True, eq=False)
class ObjectShape:
    properties: "dict[str, Shape]" = field(default_factory=dict)
    """In the schema's order, which is the order that they are written in."""
    required: frozenset[str] = frozenset()
    others: "tuple[tuple[StringShape, Shape], ...]" = ()
    """The names and values of the further properties that it may have."""
    least: int = 0
    most: int | None = None


@dataclass(frozen=True, eq=False)
class UnionShape:
    options: "tuple[Shape, ...]"


@dataclass(eq=False)
class RefShape:
    """Stands within a shape for that shape itself."""

    target: "Shape"


Shape: TypeAlias = (
    AnyShape
    | EnumShape
    | StringShape
    | NumberShape
    | ArrayShape
    | ObjectShape
    | UnionShape
    | RefShape
)

ANY_VALUE = AnyShape()
ANY_STRING = StringShape()
ANY_OBJECT = ObjectShape(others=((ANY_STRING, ANY_VALUE),))
