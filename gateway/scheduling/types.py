"""What the scheduler is told, the effects that it asks for, and the views that it gives."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum, StrEnum
from typing import Any, TypeAlias

from msgspec import Struct

from engines.fit import Fit, NoFit
from engines.spec import Feature
from gateway.errors import GatewayError

ReplicaId: TypeAlias = int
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
class QueueLimits:
    max_queued: int = 1024
    max_queued_bytes: int = 256 * 2**20
    max_wait_seconds: float = 300.0


@dataclass(frozen=True, kw_only=True)
class Prior:
    """What is assumed of a variant before it is measured."""

    speed: Mapping[int, float] = field(default_factory=dict)
    """Total tokens a second by concurrency. Empty if nothing is known."""
    prompt_speed: float | None = None
    stated: bool = False
    """The user gave `speed` for this hardware. Otherwise it only ranks the engines."""
    start_seconds: float = 10.0


@dataclass(frozen=True, kw_only=True)
class ReplicaSpec:
    """One engine process that could run. `name` is its variant's, which all its copies share."""

    id: ReplicaId
    model: str
    name: str
    fit: Fitter
    index: int = 0
    role: Role = Role.AUTO
    features: frozenset[Feature] = frozenset()
    feature_problems: Mapping[Feature, str] = field(default_factory=dict)
    """Why a feature is lacking, where that is known."""
    adapters: frozenset[str] = frozenset()
    encoder: bool = False
    saves_prompts: bool = False
    """Its prompt cache is saved when it stops, and restored when it starts again."""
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
    wants: frozenset[Feature] = frozenset()
    """It goes without these sooner than go to a fallback."""
    adapter: str | None = None
    pin: str | None = None
    avoid: frozenset[ReplicaId] = frozenset()
    """Replicas that have failed it. They are used again only if no other can serve."""
    retry: bool = False
    """It was admitted before, so it goes to the front and no queue limit applies."""
    pausable: bool = False
    """As far as is known now, its answer could be stopped part way and continued."""
    begins_again: bool = False
    """After a pause, what it had written must be written again."""
    seeded: bool = False
    """After a pause, it waits for the variant that it had."""
    resumed: bool = False
    """It has been paused, so it waits for as long as it takes."""
    conversation: int | None = None
    prefixes: tuple[tuple[int, int], ...] = ()
    """Hashes of its prompt's long prefixes, each with its length in tokens."""
    side_task: bool = False
    priority: Priority = Priority.NORMAL
    client: str = ""
    size_bytes: int = 0


class Sample(Struct, frozen=True, kw_only=True):
    """The size and timing of a finished answer. Times count from its dispatch."""

    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    first_token_seconds: float
    total_seconds: float


@dataclass(frozen=True)
class MemoryReading:
    """A device's memory, now."""

    capacity_bytes: int
    """The most that Gearshift may use."""
    free_bytes: int | None
    """What could be allocated now, less any reserve. `None` if it cannot be read."""
    total_bytes: int | None = None
    """What `free_bytes` would be with the device empty. Above capacity if the user capped it."""


class Why(StrEnum):
    """The kind of a reason. It labels metrics, so the set is small. It decides nothing."""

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
    BACKFILL = "backfill"
    # Why an answer is paused, besides the reasons for a shift or a stop.
    PRIORITY = "priority"
    # Why a replica starts or stops.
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
    """The request holds a slot on this replica, until `release`."""

    request: RequestId
    replica: ReplicaId
    reason: Reason
    predicted_seconds: float | None = None


class Reject(Struct, frozen=True):
    """The request is refused, and needs no `release`."""

    request: RequestId
    error: GatewayError


class Pause(Struct, frozen=True):
    """Take the request off its engine. Answer `paused`, unless it has ended or cannot go on."""

    request: RequestId
    reason: Reason


class Prepare(Struct, frozen=True):
    """Fetch what the replica needs, holding no device. Answer `prepared` or `failed`."""

    replica: ReplicaId


class Start(Struct, frozen=True):
    """Answer `started` or `failed`."""

    replica: ReplicaId
    fit: Fit
    reason: Reason
    probe: bool = False
    """It has been failing: it counts as started only once it has answered a test request."""


class Stop(Struct, frozen=True):
    """Answer `stopped`, once the process is gone and its memory has had time to return."""

    replica: ReplicaId
    reason: Reason
    may_return: bool = False
    """It is healthy and still configured, so its prompt cache is worth saving."""


class Sleep(Struct, frozen=True):
    """Answer `slept` or `failed`."""

    replica: ReplicaId
    reason: Reason


class Wake(Struct, frozen=True):
    """Answer `started` or `failed`."""

    replica: ReplicaId
    reason: Reason


class Abort(Struct, frozen=True):
    """End the prepare, start, sleep or wake that is under way. That effect is answered as usual."""

    replica: ReplicaId
    reason: Reason


class Shift(Struct, frozen=True):
    """A notification only: a model's requests now go to another variant."""

    source: ReplicaId
    target: ReplicaId
    reason: Reason


class Forget(Struct, frozen=True):
    """A retired replica has drained and stopped, and is known no more unless it is added again."""

    replica: ReplicaId


Effect: TypeAlias = (
    Dispatch | Reject | Pause | Prepare | Start | Stop | Sleep | Wake | Abort | Shift | Forget
)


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
class ReplicaView:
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
