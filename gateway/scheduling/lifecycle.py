"""The rules of a replica's life: its transitions, requests to start or stop it, and back-off."""

from dataclasses import dataclass, replace
from enum import Enum, IntEnum

from gateway.scheduling.types import Reason, ReplicaId, State, Why

# Doubling from a second, a broken engine costs about ten starts in its first ten minutes.
FIRST_BACKOFF_SECONDS = 1.0
MAX_BACKOFF_SECONDS = 120.0
# Staying up this long resets the count of failures.
STABLE_AFTER_SECONDS = 60.0
# Longer than a healthy engine takes to stop, or is ever inactive while it loads. With a stop and a
# start after it, that keeps another model's wait to about half a minute.
OVERDUE_SECONDS = 15.0
# How long a start may be inactive before it gives way to another, at each try in turn. A program
# that works out of sight, as under `docker run`, looks inactive too, so later tries get longer.
HANG_SECONDS = (OVERDUE_SECONDS, 45.0, 120.0)


class Transition(Enum):
    """Each value is the state that it leads to, and the states that it may come from."""

    PREPARE = State.PREPARING, {State.STOPPED}
    FINISH_PREPARING = State.STOPPED, {State.PREPARING}
    START = State.STARTING, {State.STOPPED}
    WAKE = State.WAKING, {State.ASLEEP}
    FINISH_STARTING = State.READY, {State.STARTING, State.WAKING}
    DRAIN = State.DRAINING, {State.READY}
    RESUME = State.READY, {State.DRAINING}
    SLEEP = State.FALLING_ASLEEP, {State.DRAINING}
    FINISH_SLEEPING = State.ASLEEP, {State.FALLING_ASLEEP}
    STOP = State.STOPPING, {State.DRAINING, State.ASLEEP}
    CRASH = State.STOPPING, {State.READY, State.DRAINING, State.ASLEEP}
    FINISH_STOPPING = State.STOPPED, {State.STOPPING}
    FAIL = State.STOPPED, {State.PREPARING, State.STARTING, State.WAKING, State.FALLING_ASLEEP}
    BACK_OFF = State.FAILED, {State.STOPPED}
    RECOVER = State.STOPPED, {State.FAILED}

    def __init__(self, target: State, sources: set[State]) -> None:
        self.target, self.sources = target, sources


DOWN = frozenset({State.UNAVAILABLE, State.STOPPED, State.PREPARING, State.FAILED})
"""No process, and no memory."""
STARTABLE = Transition.START.sources | Transition.WAKE.sources
COMING_UP = frozenset({State.STARTING, State.WAKING})
UP = COMING_UP | {State.READY}
GOING_DOWN = frozenset({State.DRAINING, State.STOPPING, State.FALLING_ASLEEP})
CHANGING = COMING_UP | {State.STOPPING, State.FALLING_ASLEEP}
"""Its memory use is changing. One at a time on a device: vLLM aborts a start if memory moves."""
ABORTABLE = Transition.FAIL.sources
"""An effect is under way that `Abort` can end."""


class Trigger(Enum):
    """What calls for a start. Decisions depend on the member; its value is only for display."""

    DEMAND = Reason(Why.DEMAND, "requests are waiting for it")
    SWITCH = Reason(Why.SWITCH, "faster for this load")
    SCALE = Reason(Why.SCALE, "the load has risen")
    ADMIN = Reason(Why.ADMIN, "loaded on request")
    RELOAD = Reason(Why.RETIRED, "the configuration has changed")
    PRELOAD = Reason(Why.PRELOAD, "preloaded")
    RESIDENT = Reason(Why.SCALE, "one of the copies that always run")
    RESTART = Reason(Why.FAULT, "restarting after a failure")


class Preemption(IntEnum):
    """Which replicas a start may evict. Each includes those before it."""

    NONE = 0
    IDLE = 1
    """Other models' idle replicas."""
    SAME_MODEL = 2
    """Its own model's replicas, at once."""
    AFTER_TURN = 3
    """Any replica, its own model's included, once that replica has had its turn."""
    ANY = 4
    """Any replica, at once."""


@dataclass(frozen=True)
class StartRequest:
    trigger: Trigger
    preemption: Preemption
    since: float
    load: int = 1
    """The replica should have slots for this many requests, if any settings give them."""
    min_context: int = 0
    wanted_context: int = 0
    """What the waiting requests seem to need. It is worth an eviction, but never a refusal."""
    away_from: frozenset[str] = frozenset()
    """Devices that it must not use."""
    patient: bool = False
    """Only paused answers and low priority wait for it, so it has no deadline."""
    text: str = ""
    """For display, in place of the trigger's own text."""

    @property
    def reason(self) -> Reason:
        return Reason(self.trigger.value.why, self.text or self.trigger.value.text)

    def joined_by(self, other: "StartRequest") -> "StartRequest":
        """This start, changed so that it serves those who wait for the other too."""
        hurried = self.patient and not other.patient
        return replace(
            self,
            since=other.since if hurried else self.since,
            patient=self.patient and other.patient,
            min_context=max(self.min_context, other.min_context),
            wanted_context=max(self.wanted_context, other.wanted_context),
        )


@dataclass(frozen=True)
class StopRequest:
    reason: Reason
    sleep: bool = False
    room_for: ReplicaId | None = None
    """The replica whose start needs the memory. Cancelling that start cancels this stop."""


@dataclass
class DurationEstimate:
    prior_seconds: float
    measured_seconds: float | None = None

    @property
    def seconds(self) -> float:
        return self.prior_seconds if self.measured_seconds is None else self.measured_seconds

    def observe(self, seconds: float) -> None:
        """The latest counts for half, since a first start is often far slower than the rest."""
        known = self.measured_seconds
        self.measured_seconds = seconds if known is None else (known + seconds) / 2


@dataclass
class Backoff:
    """A replica's recent failures, and when it may be started again."""

    failures: int = 0
    """In a row."""
    cause: str = ""
    retry_at: float = 0.0
    cannot_start: bool = False
    """The last failure was of a start, so waiting for the next one is unlikely to help."""
    suspect: bool = False
    """Out of service, where another can serve, until it has started and passed a probe."""
    hangs: int = 0
    """Its starts that have had to give way since it was last ready."""

    @property
    def hang_seconds(self) -> float:
        return HANG_SECONDS[self.hangs % len(HANG_SECONDS)]

    def started(self) -> None:
        self.cannot_start, self.suspect, self.hangs = False, False, 0

    def hung(self, cause: str, now: float) -> None:
        """It may only be slow, so its requests go on waiting until it has had its longest try."""
        self.failed_to_start(cause, now)
        self.hangs += 1
        self.cannot_start = self.hangs % len(HANG_SECONDS) == 0

    def failed_to_start(self, cause: str, now: float) -> None:
        self.failures += 1
        self.cause, self.cannot_start, self.suspect = cause, True, True
        self.retry_at = now + _backoff_seconds(self.failures)

    def crashed(self, cause: str, up_seconds: float, now: float) -> None:
        """A single crash may be chance, so the restart is not delayed."""
        self.failures = 1 if up_seconds >= STABLE_AFTER_SECONDS else self.failures + 1
        self.cause, self.cannot_start, self.suspect = cause, False, self.failures > 1
        self.retry_at = now + (_backoff_seconds(self.failures - 1) if self.suspect else 0.0)


def _backoff_seconds(failures: int) -> float:
    return min(MAX_BACKOFF_SECONDS, FIRST_BACKOFF_SECONDS * 2.0 ** min(failures - 1, 16))
