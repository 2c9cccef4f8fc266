"""The runtime's events, which feed the log, the metrics and the console."""

from collections.abc import Callable
from typing import Literal, TypeAlias

from msgspec import Struct

from gateway.errors import Code
from gateway.scheduling.types import Reason

Change: TypeAlias = Literal[
    "starting", "started", "waking", "woke", "slept", "stopped", "failed", "died"
]

_TURNED_AWAY = (Code.INVALID_REQUEST, Code.CONTEXT_LENGTH_EXCEEDED, Code.INSUFFICIENT_QUOTA)


class Served(Struct, frozen=True, kw_only=True, tag="request"):
    """A request has ended. The variant's fields are empty if it never reached one."""

    id: str
    trace_id: str = ""
    """From its `traceparent` header."""
    model: str
    variant: str = ""
    engine: str = ""
    reason: Reason | None = None
    outcome: str
    """`ok`, `cancelled`, or an error's code."""
    cause: str = ""
    """The error's message, unless the request was at fault: that message may quote a prompt."""
    client: str = ""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    wait_seconds: float = 0.0
    first_token_seconds: float | None = None
    """From arrival, as is `total_seconds`."""
    total_seconds: float = 0.0
    predicted_seconds: float | None = None
    """From dispatch, so to be compared with `total_seconds - wait_seconds`."""
    tools_dropped: bool = False

    @property
    def ran(self) -> bool:
        """True if an engine worked on it. A prompt that is turned away costs a key nothing."""
        answered = self.output_tokens or self.first_token_seconds is not None
        return bool(answered or (self.variant and self.outcome not in _TURNED_AWAY))


class Changed(Struct, frozen=True, kw_only=True, tag="variant"):
    """A replica's engine has changed state."""

    model: str
    variant: str
    engine: str
    what: Change
    reason: Reason
    seconds: float | None = None
    """How long it took."""


class Shifted(Struct, frozen=True, kw_only=True, tag="shift"):
    """A model's requests now go to another variant."""

    model: str
    source: str
    target: str
    reason: Reason


class FailedOver(Struct, frozen=True, kw_only=True, tag="failover"):
    """A variant failed a request, which is being sent again."""

    id: str
    model: str
    variant: str
    engine: str
    continued: bool
    """Part of the answer had been sent, and the rest will follow on from it."""
    cause: str


class Paused(Struct, frozen=True, kw_only=True, tag="pause"):
    """An answer was taken off its engine by choice, and waits for another slot."""

    id: str
    model: str
    variant: str
    engine: str
    reason: Reason
    output_tokens: int
    """Those that it keeps. 0 if it had written none, or will begin again."""


class Resumed(Struct, frozen=True, kw_only=True, tag="resume"):
    """A paused answer goes on. It has moved if `variant` is not `source`."""

    id: str
    model: str
    variant: str
    engine: str
    source: str
    seconds: float
    """Since the pause."""


class Notice(Struct, frozen=True, kw_only=True, tag="notice"):
    """Something that the operator should know: a spill, a reload, a failing driver."""

    level: Literal["info", "warning"]
    message: str


Event: TypeAlias = Served | Changed | Shifted | FailedOver | Paused | Resumed | Notice
Subscriber: TypeAlias = Callable[[Event], None]


class EventBus:
    """Subscribers run on the event loop, in a request's path: they must not block or raise."""

    def __init__(self) -> None:
        self._subscribers: list[Subscriber] = []

    def publish(self, event: Event) -> None:
        for subscriber in self._subscribers:
            subscriber(event)

    def info(self, message: str) -> None:
        self.publish(Notice(level="info", message=message))

    def warn(self, message: str) -> None:
        self.publish(Notice(level="warning", message=message))

    def subscribe(self, subscriber: Subscriber) -> None:
        self._subscribers.append(subscriber)
