"""A gateway's Prometheus metrics: counters and histograms fed by events, beside the gauges."""

from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from gateway.errors import Code
from gateway.runtime.events import Changed, Event, FailedOver, Paused, Resumed, Served, Shifted
from gateway.runtime.status import KeyStatus, Status
from gateway.scheduling.types import Why
from gateway.telemetry.gauges import gauges, shown_in_full
from gateway.telemetry.series import Counter, Histogram, Labels, family, sample

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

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


# The values of a further label that are there, at zero, before any has been counted.
_USUAL = {
    "requests": ("ok", "cancelled", Code.ENGINE_UNAVAILABLE),
    "failovers": ("retried", "continued"),
    "pauses": (Why.PRIORITY,),
    "start_duration_seconds": ("start",),
}
_USUAL_FOR_KEYS = ("ok", "cancelled", Code.RATE_LIMIT_EXCEEDED, Code.INSUFFICIENT_QUOTA)
_KEY_TOKENS = {
    "prompt_tokens": "Prompt tokens that the key has used, cached ones included.",
    "cached_tokens": "Those of them that were found in an engine's cache.",
    "output_tokens": "Tokens generated for the key.",
}


class Metrics:
    """Labels come from the configuration and from enums, never from a client's text."""

    def __init__(self) -> None:
        self._process = CollectorRegistry()
        ProcessCollector(namespace="gearshift", registry=self._process)
        self._series: dict[Counter | Histogram, list[Labels]] = {}
        """Each with the further labels of the rows that a variant has from the start."""

        def register(series: Counter | Histogram, name: str, more: Labels) -> None:
            self._series[series] = [(each,) for each in _USUAL.get(name, ())] if more else [()]

        def counter(name: str, text: str, *more: str) -> Counter:
            register(series := Counter(name, text, _VARIANT + more), name, more)
            return series

        def histogram(name: str, text: str, *more: str, buckets: tuple[float, ...]) -> Histogram:
            register(series := Histogram(name, text, _VARIANT + more, buckets), name, more)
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
        self._pauses = counter("pauses", "Answers that gave up their slot, by why.", "reason")
        self._moves = counter("moves", "Paused answers that it took over from another variant.")
        text = "Times that a model's requests moved to the variant."
        self._switches = Counter("switches", text, ("model", "variant"))

    def scrape(self, status: Status, *, for_prometheus: bool = False) -> Iterator[str]:
        """One metric at a time, so that the caller can let streams run between them."""
        yield from gauges(status)
        in_full = shown_in_full(status)
        variants = [
            (model.name, variant.name, variant.engine)
            for model in status.models
            for variant in model.variants
            if in_full(variant)
        ]
        for series, usual in self._series.items():
            expected = [labels + more for labels in variants for more in usual]
            if series is self._requests:
                expected += [(model, "", "", code) for model, *_ in variants for code in _UNSERVED]
            yield series.render(expected, for_prometheus=for_prometheus)
        yield self._switches.render((each[:2] for each in variants), for_prometheus=for_prometheus)
        yield from _key_counters(status.keys)
        yield generate_latest(self._process).decode()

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
            case Paused():
                self._pauses.add((event.model, event.variant, event.engine, event.reason.why))
            case Resumed() if event.source != event.variant:
                self._moves.add((event.model, event.variant, event.engine))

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


def _key_counters(keys: Sequence[KeyStatus]) -> Iterator[str]:
    """The runtime keeps these, since they outlast it."""
    name, text = "key_requests_total", "Requests with the key that have ended, or been refused."
    lines = (
        sample(name, ("key", "outcome"), (key.name, outcome), count)
        for key in keys
        for outcome, count in (dict.fromkeys(_USUAL_FOR_KEYS, 0) | key.requests).items()
    )
    yield family(name, "counter", text, lines)
    for kind, text in _KEY_TOKENS.items():
        name = f"key_{kind}_total"
        lines = (sample(name, ("key",), (key.name,), getattr(key, kind)) for key in keys)
        yield family(name, "counter", text, lines)
