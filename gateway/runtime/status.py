"""A snapshot of the gateway: the body of `/admin/status`, and the source of every gauge."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from enum import StrEnum
from typing import TYPE_CHECKING

from msgspec import Struct

from engines.fit import Device
from engines.messages import EngineMetrics
from engines.spec import Feature, Task
from gateway.library.details import ModelDetails, details_of
from gateway.scheduling.types import MemoryReading, Role, State

if TYPE_CHECKING:  # `gearshift ps` imports this module, and should not load the whole runtime
    from gateway.config.schema import ModelConfig
    from gateway.library.scan import LibraryModel
    from gateway.runtime.library import LiveLibrary
    from gateway.runtime.registry import ModelEntry, ModelRegistry
    from gateway.runtime.replica import Replica
    from gateway.scheduling.scheduler import Scheduler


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
    failure: str = ""
    """Why it keeps failing, until it has started again."""
    wanted: bool = False
    """Its start waits for its files or for memory."""
    chosen: bool
    devices: list[str]
    memory_bytes: dict[str, int]
    """Promised to it now, by device."""
    footprint_bytes: dict[str, int] | None = None
    """What it runs with, else what it would take of empty devices. `None` if it does not fit."""
    spilled_bytes: int
    compromises: list[str]
    context: int | None
    slots: int | None
    features: list[Feature]
    running: int
    signals: EngineMetrics | None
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
    presets: list[str] = []
    task: Task
    context: int | None
    features: list[Feature]
    queued: int
    paused: int = 0
    """Of those queued, the answers that have begun and wait to go on."""
    variants: list[VariantStatus]
    """Empty while its weights are first being read, when the next two are `None`."""
    fits: bool | None = None
    """Some variant whose engine is installed would fit, if nothing else were loaded."""
    details: ModelDetails | None = None
    saved_seconds: float | None = None
    """An estimate of how much longer its requests would have taken on `best_single` alone."""
    best_single: str | None = None


class PullState(StrEnum):
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"


class PullStatus(Struct, frozen=True, kw_only=True):
    name: str
    weights: list[str]
    """Empty for an update of all the model's forms."""
    state: PullState = PullState.RUNNING
    step: str
    done_bytes: int = 0
    total_bytes: int | None = None
    """Of this step, if it has a size."""
    error: str = ""


class QuotaStatus(Struct, frozen=True, kw_only=True):
    tokens: int
    period: str
    """As configured, such as `day`."""
    used_tokens: int
    renews_at: float | None
    """Unix seconds, or `None` until the key's next use begins a period."""


class KeyStatus(Struct, frozen=True, kw_only=True):
    """The API keys of one name. The counts are of all time, restarts included."""

    name: str
    running: int
    requests: dict[str, int]
    """By outcome."""
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    quotas: list[QuotaStatus]
    """One for each key of this name that has a budget of `tokens`."""


class Status(Struct, frozen=True, kw_only=True):
    version: str
    uptime_seconds: float
    ready: bool
    problems: list[str]
    """Faults of the machine, such as a driver that does not answer; and reloads rolled back."""
    devices: list[DeviceStatus]
    models: list[ModelStatus]
    keys: list[KeyStatus] = []
    pulls: list[PullStatus] = []
    unreadable: list[str] = []
    """What is in the library and cannot be served, with the cause."""


def device_statuses(
    devices: Mapping[str, Device], readings: Mapping[str, MemoryReading], scheduler: Scheduler
) -> list[DeviceStatus]:
    statuses = []
    for name, reading in readings.items():
        device, view = devices[name], scheduler.device_view(name)
        reserve_bytes = device.total_bytes - (reading.total_bytes or device.total_bytes)
        free_bytes = reading.free_bytes
        statuses.append(
            DeviceStatus(
                name=name,
                node=device.node,
                label=device.label,
                total_bytes=device.total_bytes,
                capacity_bytes=reading.capacity_bytes,
                free_bytes=None if free_bytes is None else free_bytes + reserve_bytes,
                promised_bytes=view.promised_bytes,
                others_bytes=view.others_bytes,
            )
        )
    return statuses


class ModelStatuses:
    """Most of a library is at rest, so a model's status is kept until something changes it."""

    def __init__(self, scheduler: Scheduler, registry: ModelRegistry, library: LiveLibrary) -> None:
        self._scheduler, self._registry, self._library = scheduler, registry, library
        self._kept: dict[str, tuple[object, ModelStatus]] = {}

    def __iter__(self) -> Iterator[ModelStatus]:
        """Each is made when it is asked for, so the caller may await between them."""
        before, after = self._kept, {}
        for name, config in self._registry.config.models.items():
            entry, found = self._registry.entries.get(name), self._library.models.get(name)
            mark = self._scheduler.rest_mark(name)
            basis, kept = (config, entry, mark, found), before.get(name)
            if not (mark and kept and kept[0] == basis):
                kept = basis, model_status(name, config, entry, found, self._scheduler)
            after[name] = kept
            yield kept[1]
        self._kept = after


def model_status(
    name: str,
    config: ModelConfig,
    entry: ModelEntry | None,
    found: LibraryModel | None,
    scheduler: Scheduler,
) -> ModelStatus:
    replicas = entry.replicas if entry else ()
    variants = [_variant_status(replica, scheduler) for replica in replicas]
    contexts = [scheduler.max_context(replica.id) or replica.spec.context for replica in replicas]
    usable = (each for each in variants if each.state is not State.UNAVAILABLE)
    saving = scheduler.saving(name)
    return ModelStatus(
        name=name,
        aliases=list(config.aliases),
        adapters=config.adapters,
        presets=list(config.presets),
        task=entry.task if entry else config.task or Task.CHAT,
        context=max(filter(None, contexts), default=None),
        features=sorted(entry.features) if entry else [],
        queued=scheduler.queued(name) if entry else 0,
        paused=scheduler.queued_paused(name) if entry else 0,
        variants=variants,
        saved_seconds=saving.seconds if saving else None,
        best_single=saving.variant if saving else None,
        fits=any(each.footprint_bytes is not None for each in usable) if entry else None,
        details=details_of(found, (r.resolved for r in replicas)) if entry else None,
    )


def _variant_status(replica: Replica, scheduler: Scheduler) -> VariantStatus:
    view, run = scheduler.view(replica.id), replica.run
    fit = view.fit
    return VariantStatus(
        name=replica.spec.variant,
        replica=replica.index,
        engine=replica.spec.engine,
        build=replica.build,
        role=replica.role,
        state=view.state,
        detail=view.detail,
        failure=scheduler.failure(replica.id),
        wanted=scheduler.is_wanted(replica.id),
        chosen=view.chosen,
        devices=[device.name for device in fit.devices] if fit else [],
        memory_bytes=dict(view.held),
        footprint_bytes=dict(fit.footprint) if fit else None,
        spilled_bytes=run.spilled_bytes if run else 0,
        compromises=list(run.compromises if run else fit.compromises if fit else ()),
        context=scheduler.context(replica.id) or replica.spec.context,
        slots=fit.slots if fit else None,
        features=sorted(replica.resolved.features),
        running=view.running,
        signals=run.metrics if run else None,
        output_tokens=replica.output_tokens,
        speed=dict(view.speed),
        samples=view.samples,
        start_seconds=view.start_seconds,
        pid=run.instance.pid if run else None,
    )
