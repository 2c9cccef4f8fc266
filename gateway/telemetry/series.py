"""Counters and histograms as plain numbers, which become Prometheus's only when it asks.

The client library's own take a lock for every step. These are touched by the event loop alone.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from math import inf
from typing import TypeAlias

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

Labels: TypeAlias = tuple[str, ...]


class Counter(Collector):
    def __init__(self, name: str, text: str, labels: Labels) -> None:
        self._name, self._text, self._labels = name, text, labels
        self._totals: defaultdict[Labels, float] = defaultdict(float)

    def add(self, labels: Labels, amount: float = 1) -> None:
        self._totals[labels] += amount

    def expect(self, *labels: str) -> None:
        self.add(labels, 0)

    def collect(self) -> Iterator[Metric]:
        family = CounterMetricFamily(self._name, self._text, labels=self._labels)
        for labels, total in self._totals.items():
            family.add_metric([*map(str, labels)], total)
        yield family


class Histogram(Collector):
    def __init__(self, name: str, text: str, labels: Labels, bounds: Sequence[float]) -> None:
        self._name, self._text, self._labels = name, text, labels
        self._bounds = (*map(float, bounds), inf)
        self._rows: defaultdict[Labels, list[float]] = defaultdict(self._new_row)
        """The count in each bucket, and then the sum."""

    def observe(self, labels: Labels, value: float) -> None:
        row = self._rows[labels]
        row[bisect_left(self._bounds, value)] += 1
        row[-1] += value

    def expect(self, *labels: str) -> None:
        self._rows[labels][-1] += 0

    def collect(self) -> Iterator[Metric]:
        family = HistogramMetricFamily(self._name, self._text, labels=self._labels)
        bounds = [floatToGoString(bound) for bound in self._bounds]  # type: ignore[no-untyped-call]
        for labels, (*counts, total) in self._rows.items():
            buckets = list(zip(bounds, accumulate(counts), strict=True))
            family.add_metric([*map(str, labels)], buckets, total)
        yield family

    def _new_row(self) -> list[float]:
        return [0] * (len(self._bounds) + 1)
