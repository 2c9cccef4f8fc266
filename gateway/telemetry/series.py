"""Counters and histograms as plain numbers, and Prometheus's text format for them.

The client library takes a lock for every update, and makes several objects for every line of a
scrape, during which no token moves. Only the event loop touches these.
"""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import accumulate
from typing import Generic, TypeAlias, TypeVar

Labels: TypeAlias = tuple[str, ...]
Row = TypeVar("Row")

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


def family(name: str, kind: str, text: str, lines: Iterable[str]) -> str:
    return f"# HELP gearshift_{name} {text}\n# TYPE gearshift_{name} {kind}\n{''.join(lines)}"


def sample(name: str, names: Labels, labels: Labels, value: float) -> str:
    pairs = f"{{{_pairs(names, labels)}}}" if names else ""
    return f"gearshift_{name}{pairs} {float(value)}\n"


@cache  # The configuration bounds their number.
def _pairs(names: Labels, labels: Labels) -> str:
    pairs = sorted(zip(names, labels, strict=True))
    return ",".join([f'{name}="{label.translate(_ESCAPES)}"' for name, label in pairs])


class Cumulative(ABC, Generic[Row]):
    """A metric that only grows. It has a row for each set of labels that has been counted."""

    def __init__(self, name: str, text: str, names: Labels) -> None:
        self._name, self._text, self._names = name, text, names
        self._rows: defaultdict[Labels, Row] = defaultdict(self._zero)
        self._stored: set[Labels] | None = None
        """The rows that Prometheus got last time."""

    def render(self, expected: Iterable[Labels], *, for_prometheus: bool) -> str:
        """Rows that are `expected` are there before they have been counted.

        `rate()` and `increase()` miss all that a series has counted by its first sample. So
        Prometheus gets a zero for a new row, and the count at its next scrape.
        """
        rows = dict.fromkeys(expected, self._zero()) | self._rows
        if for_prometheus:
            if self._stored is not None:
                rows |= dict.fromkeys(rows.keys() - self._stored, self._zero())
            self._stored = set(rows)
        return self._format(rows)

    @abstractmethod
    def _zero(self) -> Row: ...

    @abstractmethod
    def _format(self, rows: Mapping[Labels, Row]) -> str: ...


class Counter(Cumulative[float]):
    def add(self, labels: Labels, amount: float = 1) -> None:
        self._rows[labels] += amount

    def _zero(self) -> float:
        return 0

    def _format(self, rows: Mapping[Labels, float]) -> str:
        name = f"{self._name}_total"
        lines = (sample(name, self._names, labels, total) for labels, total in rows.items())
        return family(name, "counter", self._text, lines)


class Histogram(Cumulative[list[float]]):
    """A row has the count in each bucket, and then the sum."""

    def __init__(self, name: str, text: str, names: Labels, bounds: Sequence[float]) -> None:
        super().__init__(name, text, names)
        self._bounds = tuple(map(float, bounds))
        self._bucket_labels = [f'le="{bound}"' for bound in (*self._bounds, "+Inf")]

    def observe(self, labels: Labels, value: float) -> None:
        row = self._rows[labels]
        row[bisect_left(self._bounds, value)] += 1
        row[-1] += value

    def _zero(self) -> list[float]:
        return [0] * (len(self._bounds) + 2)

    def _format(self, rows: Mapping[Labels, list[float]]) -> str:
        lines = []
        for labels, (*counts, total) in rows.items():
            bucket = f"gearshift_{self._name}_bucket{{{_pairs(self._names, labels)}"
            buckets = zip(self._bucket_labels, accumulate(counts), strict=True)
            lines += [f"{bucket},{bound}}} {count}\n" for bound, count in buckets]
            lines.append(sample(f"{self._name}_count", self._names, labels, sum(counts)))
            lines.append(sample(f"{self._name}_sum", self._names, labels, total))
        return family(self._name, "histogram", self._text, lines)
