"""What the scheduler is told: the variants, the requests, and what became of them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum, StrEnum
from typing import Any, TypeAlias

from msgspec import Struct

from engines.fit import Fit, NoFit
from engines.spec import Feature

VariantId: TypeAlias = int
RequestId: TypeAlias = int

Fitter: TypeAlias = Callable[[Mapping[str, int]], Fit | NoFit]
"""From the bytes on offer, by device name, to the best settings within them. Pure.

It picks among the devices offered, and never uses one that is left out.
"""


class Role(StrEnum):
    AUTO = "auto"
    FALLBACK = "fallback"
    PINNED = "pinned"


class Priority(IntEnum):
    HIGH = 0
    NORMAL = 1
    LOW = 2


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_queued: int = 1024
    max_queued_bytes: int = 256 * 2**20
    max_wait_seconds: float = 300.0


@dataclass(frozen=True, kw_only=True)
class Prior:
    """What is believed of a variant before it is measured."""

    speed: Mapping[int, float] = field(default_factory=dict)
    """Total tokens a second by concurrency. Empty if nothing is known."""
    prompt_speed: float | None = None
    stated: bool = False
    """The user gave `speed` for this hardware. Otherwise it only ranks the engines."""
    start_seconds: float = 10.0


@dataclass(frozen=True, kw_only=True)
class Variant:
    """One engine process that could run. The replicas of a variant share `model` and `name`."""

    id: VariantId
    model: str
    name: str
    fit: Fitter
    replica: int = 0
    role: Role = Role.AUTO
    features: frozenset[Feature] = frozenset()
    adapters: frozenset[str] = frozenset()
    prior: Prior = Prior()
    profile: Mapping[str, Any] | None = None
    """What `Scheduler.profile` gave in an earlier run."""
    preload: bool = False
    resident: bool = False
    """One of the `replicas.min` copies, kept running whatever the load."""
    idle_seconds: float | None = 900.0
    unavailable: str | None = None
    """Why it cannot run, and how to mend that."""


class Request(Struct, frozen=True, kw_only=True):
    id: RequestId
    model: str
    prompt_tokens: int
    """An estimate: good for predictions and preferences, never grounds for a refusal."""
    max_tokens: int | None = None
    min_context: int = 0
    """Known for certain, because an engine has counted the prompt and refused it."""
    needs: frozenset[Feature] = frozenset()
    adapter: str | None = None
    pin: str | None = None
    avoid: frozenset[VariantId] = frozenset()
    """Variants that have failed it. They are used again only if no other can serve."""
    retry: bool = False
    """It was admitted before, so it goes to the front and no queue limit applies."""
    conversation: int | None = None
    side_task: bool = False
    priority: Priority = Priority.NORMAL
    client: str = ""
    size_bytes: int = 0


class Sample(Struct, frozen=True, kw_only=True):
    """How an answer went. Times count from its dispatch."""

    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    first_token_seconds: float
    total_seconds: float


@dataclass(frozen=True)
class Reading:
    """A device's memory, now."""

    capacity_bytes: int
    """The most that Gearshift may use."""
    free_bytes: int | None
    """What could be allocated now, less any reserve. `None` if it cannot be read."""
    total_bytes: int | None = None
    """What `free_bytes` would be with the device empty. Above capacity if the user capped it."""
