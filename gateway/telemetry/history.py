"""The latest events, which the console shows and `/admin/events` streams."""

import time
from collections import deque
from itertools import takewhile
from typing import Any, TypeAlias

import msgspec

from gateway.runtime.events import Event, FailedOver, Paused, Resumed, Served
from gateway.telemetry.logs import describe

# About 400 kB of JSON when full. The console rebuilds its charts from these requests.
KEPT_REQUESTS = 1000
KEPT_DECISIONS = 200

_Kept: TypeAlias = tuple[int, float, Event]  # its number, and its time


class History:
    """Readers keep a cursor and have no queue, so a slow one misses events and holds no memory."""

    def __init__(self) -> None:
        self.cursor = 0
        """The number of the newest event."""
        # Kept apart, so that a burst of requests does not push out the decisions that it caused.
        self._requests: deque[_Kept] = deque(maxlen=KEPT_REQUESTS)
        self._decisions: deque[_Kept] = deque(maxlen=KEPT_DECISIONS)

    def record(self, event: Event) -> None:
        self.cursor += 1
        of_request = isinstance(event, (Served, FailedOver, Paused, Resumed))
        kept = self._requests if of_request else self._decisions
        kept.append((self.cursor, time.time(), event))

    def since(self, cursor: int) -> list[dict[str, Any]]:
        """What is still kept of the events after `cursor`, oldest first."""
        fresh = [
            kept
            for ring in (self._requests, self._decisions)
            for kept in takewhile(lambda kept: kept[0] > cursor, reversed(ring))
        ]
        return [_as_json(event, when) for _, when, event in sorted(fresh)]


def _as_json(event: Event, when: float) -> dict[str, Any]:
    level, message = describe(event)
    fields: dict[str, Any] = msgspec.to_builtins(event)
    return {"time": when, "level": level, "message": message} | fields
