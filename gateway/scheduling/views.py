"""What the scheduler shows of its state."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

from engines.fit import Fit


class State(StrEnum):
    UNAVAILABLE = "unavailable"
    STOPPED = "stopped"
    PREPARING = "preparing"
    STARTING = "starting"
    READY = "ready"
    DRAINING = "draining"
    STOPPING = "stopping"
    FALLING_ASLEEP = "falling_asleep"
    ASLEEP = "asleep"
    WAKING = "waking"
    FAILED = "failed"


@dataclass(frozen=True, kw_only=True)
class VariantView:
    state: State
    detail: str
    """Why it is in that state."""
    fit: Fit | None
    """What it runs with, else what it would get with the devices to itself."""
    held: Mapping[str, int]
    """Bytes promised to it, by device."""
    running: int
    chosen: bool
    """New requests for its model go here."""
    speed: Mapping[int, float]
    """Predicted total tokens a second, by concurrency."""
    samples: int
    """How many measured answers stand behind `speed`."""
    start_seconds: float


@dataclass(frozen=True, kw_only=True)
class DeviceView:
    promised_bytes: int
    others_bytes: int
    """In use by programs that Gearshift did not start."""
