"""A snapshot of the gateway: the body of `/admin/status`, and the source of every gauge."""

from msgspec import Struct

from engines.messages import Signals
from engines.spec import Feature, Task
from gateway.scheduling.inputs import Role
from gateway.scheduling.views import State


class DeviceStatus(Struct, frozen=True, kw_only=True):
    name: str
    node: str
    """Empty for the gateway's own machine."""
    label: str
    total_bytes: int
    capacity_bytes: int
    """The most that Gearshift may use."""
    free_bytes: int | None
    promised_bytes: int
    others_bytes: int


class VariantStatus(Struct, frozen=True, kw_only=True):
    """Each replica of a variant has one of these, under the same name."""

    name: str
    replica: int
    engine: str
    build: str = ""
    """Which install of the engine serves, or would."""
    role: Role
    state: State
    detail: str
    chosen: bool
    devices: list[str]
    memory_bytes: dict[str, int]
    """Promised to it now, by device."""
    spilled_bytes: int
    compromises: list[str]
    context: int | None
    slots: int | None
    features: list[Feature]
    running: int
    signals: Signals | None
    output_tokens: int
    """Streamed since the gateway started, counted as they arrive."""
    speed: dict[int, float]
    """Predicted total tokens a second, by concurrency."""
    samples: int
    start_seconds: float
    pid: int | None


class ModelStatus(Struct, frozen=True, kw_only=True):
    name: str
    aliases: list[str]
    adapters: list[str]
    task: Task
    context: int | None
    features: list[Feature]
    queued: int
    variants: list[VariantStatus]
    """Empty while its weights are first being read."""


class Status(Struct, frozen=True, kw_only=True):
    version: str
    uptime_seconds: float
    ready: bool
    problems: list[str]
    """Faults of the machine, such as a driver that does not answer."""
    devices: list[DeviceStatus]
    models: list[ModelStatus]
