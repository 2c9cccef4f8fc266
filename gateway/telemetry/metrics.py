"""A gateway's Prometheus metrics: counters and histograms fed by events, beside the gauges.

Counts are kept as plain numbers until a scrape, because the client library's own types take a
lock for every update. Only the event loop touches these.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from math import inf
from typing import TypeAlias

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from gateway.errors import Code
from gateway.runtime.events import Changed, Event, FailedOver, Served, Shifted
from gateway.runtime.status import Status
from gateway.scheduling.types import Why
from gateway.telemetry.gauges import Gauges

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Labels: TypeAlias = tuple[str, ...]

# From a cached prompt on a fast card to the default `limits.max_wait`.
_LATENCY_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)
# From 500 tokens a second to a large model that has spilled to RAM.
_TOKEN_SECONDS = (0.002, 0.004, 0.006, 0.008, 0.012, 0.018, 0.025, 0.04, 0.06, 0.1, 0.25, 0.5, 2)
# From a wake to the default `limits.start_timeout`.
_START_SECONDS = (0.5, 1, 2, 5, 10, 20, 40, 60, 120, 300, 600)
_RATIOS = (0.25, 0.5, 0.67, 0.8, 0.9, 1, 1.1, 1.25, 1.5, 2, 4)

_VARIANT = ("model", "variant", "engine")

# What can end a request before it reaches a variant, through no fault of its own.
_UNSERVED = (Code.QUEUE_FULL, Code.QUEUE_TIMEOUT, Code.INSUFFICIENT_MEMORY, Code.ENGINE_UNAVAILABLE)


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


class Metrics:
    """Labels come from the configuration and from enums, never from a client's text."""

    def __init__(self, status: Callable[[], Status]) -> None:
        self._status = status
        self._registry = registry = CollectorRegistry()
        registry.register(Gauges(status))
        ProcessCollector(namespace="gearshift", registry=registry)
        self._of_variants: list[Counter | Histogram] = []
        """The series whose only labels are the variant's."""

        def register(series: Counter | Histogram, more: tuple[str, ...]) -> None:
            registry.register(series)
            if not more:
                self._of_variants.append(series)

        def counter(name: str, text: str, *more: str) -> Counter:
            register(series := Counter(f"gearshift_{name}", text, _VARIANT + more), more)
            return series

        def histogram(name: str, text: str, *more: str, buckets: tuple[float, ...]) -> Histogram:
            register(series := Histogram(f"gearshift_{name}", text, _VARIANT + more, buckets), more)
            return series

        self._requests = counter("requests", "Requests that have ended.", "outcome")
        self._decisions = counter("routing_decisions", "Requests by why they went there.", "reason")
        self._prompt = counter("prompt_tokens", "Prompt tokens, cached ones included.")
        self._cached = counter("cached_tokens", "Prompt tokens found in the engine's cache.")
        self._output = counter("output_tokens", "Tokens generated.")
        self._tools_dropped = counter("tools_dropped", "Requests served without their tools.")
        self._wait = histogram(
            "queue_wait_seconds", "Time spent waiting for a slot.", buckets=_LATENCY_SECONDS
        )
        self._first_token = histogram(
            "time_to_first_token_seconds", "From arrival, wait included.", buckets=_LATENCY_SECONDS
        )
        self._between_tokens = histogram(
            "time_between_tokens_seconds", "The mean of each answer.", buckets=_TOKEN_SECONDS
        )
        self._duration = histogram(
            "request_duration_seconds", "From arrival to a whole answer.", buckets=_LATENCY_SECONDS
        )
        self._predicted = counter("predicted_seconds", "Time that answers were predicted to take.")
        self._actual = counter("actual_seconds", "Time that those same answers took.")
        self._ratio = histogram("prediction_ratio", "Actual over predicted time.", buckets=_RATIOS)
        self._starts = counter("starts", "Starts and wakes begun.")
        self._start_duration = histogram(
            "start_duration_seconds", "Time to become ready.", "kind", buckets=_START_SECONDS
        )
        self._stops = counter("stops", "Stops and sleeps, by why.", "reason")
        self._evictions = counter("evictions", "Stops and sleeps that were to free memory.")
        self._failures = counter("engine_failures", "Failed starts, deaths and stalls.")
        self._failovers = counter("failovers", "Requests it failed that were resent.", "kind")
        text = "Times that a model's requests moved to the variant."
        self._switches = Counter("gearshift_switches", text, ("model", "variant"))
        registry.register(self._switches)

    def scrape(self) -> bytes:
        self._start_at_zero(self._status())
        return generate_latest(self._registry)

    def _start_at_zero(self, status: Status) -> None:
        """Prometheus's `increase()` misses the first count of a series that had no zero."""
        for model in status.models:
            for code in _UNSERVED:
                self._requests.expect(model.name, "", "", code)
            for variant in model.variants:
                labels = (model.name, variant.name, variant.engine)
                for series in self._of_variants:
                    series.expect(*labels)
                for outcome in ("ok", "cancelled", Code.ENGINE_UNAVAILABLE):
                    self._requests.expect(*labels, outcome)
                for kind in ("retried", "continued"):
                    self._failovers.expect(*labels, kind)
                self._start_duration.expect(*labels, "start")
                self._switches.expect(model.name, variant.name)

    def count(self, event: Event) -> None:
        match event:
            case Served():
                self._served(event)
            case Changed():
                self._changed(event)
            case Shifted():
                self._switches.add((event.model, event.target))
            case FailedOver():
                kind = "continued" if event.continued else "retried"
                self._failovers.add((event.model, event.variant, event.engine, kind))

    def _served(self, served: Served) -> None:
        labels = (served.model, served.variant, served.engine)
        self._requests.add((*labels, served.outcome))
        if served.variant or served.wait_seconds:
            self._wait.observe(labels, served.wait_seconds)
        if not served.variant:
            return
        if served.reason:
            self._decisions.add((*labels, served.reason.why))
        self._prompt.add(labels, served.prompt_tokens)
        self._output.add(labels, served.output_tokens)
        if served.cached_tokens:
            self._cached.add(labels, served.cached_tokens)
        if served.tools_dropped:
            self._tools_dropped.add(labels)
        if served.first_token_seconds is not None:
            self._first_token.observe(labels, served.first_token_seconds)
        if served.outcome != "ok":
            return
        self._duration.observe(labels, served.total_seconds)
        if served.first_token_seconds is not None and served.output_tokens > 1:
            writing_seconds = served.total_seconds - served.first_token_seconds
            self._between_tokens.observe(labels, writing_seconds / (served.output_tokens - 1))
        if served.predicted_seconds:
            actual_seconds = max(served.total_seconds - served.wait_seconds, 0)
            self._predicted.add(labels, served.predicted_seconds)
            self._actual.add(labels, actual_seconds)
            self._ratio.observe(labels, actual_seconds / served.predicted_seconds)

    def _changed(self, change: Changed) -> None:
        labels = (change.model, change.variant, change.engine)
        match change.what:
            case "starting" | "waking":
                self._starts.add(labels)
            case "started" | "woke" if change.seconds is not None:
                kind = "start" if change.what == "started" else "wake"
                self._start_duration.observe((*labels, kind), change.seconds)
            case "stopped" | "slept":
                self._stops.add((*labels, change.reason.why))
                if change.reason.why in (Why.EVICTED, Why.MEMORY):
                    self._evictions.add(labels)
            case "failed" | "died":
                self._failures.add(labels)
