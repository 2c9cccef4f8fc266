"""What the scheduler asks for. The runtime carries each out, and reports back how it went."""

from dataclasses import dataclass
from enum import StrEnum
from typing import TypeAlias

from msgspec import Struct

from engines.fit import Fit
from gateway.errors import GatewayError
from gateway.scheduling.inputs import RequestId, VariantId


class Why(StrEnum):
    """The kind of a reason. It labels metrics, so the set is small and fixed."""

    # Why a request went where it did.
    PINNED = "pinned"
    ONLY = "only"
    FASTEST = "fastest"
    LOADED = "loaded"
    AFFINITY = "affinity"
    OVERFLOW = "overflow"
    EXPLORE = "explore"
    SIDE_TASK = "side_task"
    FALLBACK = "fallback"
    FAILOVER = "failover"
    # Why a variant starts or stops.
    PRELOAD = "preload"
    DEMAND = "demand"
    SWITCH = "switch"
    SCALE = "scale"
    EVICTED = "evicted"
    MEMORY = "memory"
    IDLE = "idle"
    ADMIN = "admin"
    FAULT = "fault"
    RETIRED = "retired"


class Reason(Struct, frozen=True):
    why: Why
    text: str
    """For people, such as "fastest for 8 requests at once"."""


class Dispatch(Struct, frozen=True):
    """The request holds a slot on this variant, until `release`."""

    request: RequestId
    variant: VariantId
    reason: Reason
    predicted_seconds: float | None = None


class Reject(Struct, frozen=True):
    """The request is forgotten."""

    request: RequestId
    error: GatewayError


@dataclass(frozen=True)
class Prepare:
    """Fetch what the variant needs, holding no device. Answer `prepared` or `failed`."""

    variant: VariantId


@dataclass(frozen=True)
class Start:
    """Answer `started` or `failed`."""

    variant: VariantId
    fit: Fit
    reason: Reason
    probe: bool = False
    """It has been failing: it counts as started only once it has answered a test request."""


@dataclass(frozen=True)
class Stop:
    """Answer `stopped`, once the process is gone and its memory has had time to return."""

    variant: VariantId
    reason: Reason


@dataclass(frozen=True)
class Sleep:
    """Answer `slept` or `failed`."""

    variant: VariantId
    reason: Reason


@dataclass(frozen=True)
class Wake:
    """Answer `started` or `failed`."""

    variant: VariantId
    reason: Reason


@dataclass(frozen=True)
class Shift:
    """News, with nothing to do: a model's requests now go to another variant."""

    source: VariantId
    target: VariantId
    reason: Reason


@dataclass(frozen=True)
class Forget:
    """A retired variant has drained and stopped, and its id will not be named again."""

    variant: VariantId


Effect: TypeAlias = Dispatch | Reject | Prepare | Start | Stop | Sleep | Wake | Shift | Forget
