"""All of one gateway's metrics, in Prometheus's text format."""

from collections.abc import Callable

from prometheus_client import (
    CollectorRegistry,
    ProcessCollector,
    generate_latest,
)

from gateway.runtime.status import Status
from gateway.telemetry.counters import Counters
from gateway.telemetry.gauges import Gauges

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class Metrics:
    def __init__(self, status: Callable[[], Status]) -> None:
        self._status = status
        self._registry = CollectorRegistry()
        self._registry.register(Gauges(status))
        ProcessCollector(namespace="gearshift", registry=self._registry)
        self.counters = Counters(self._registry)

    def scrape(self) -> bytes:
        self.counters.expect(self._status())
        return generate_latest(self._registry)
