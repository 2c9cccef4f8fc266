"""Gathers the scheduler's views and the runtime's own facts into a status."""

from collections.abc import Mapping

from engines.spec import Task
from gateway.config.schema import ModelConfig
from gateway.runtime.lineup import Lineup
from gateway.runtime.machines import Machines
from gateway.runtime.status import DeviceStatus, ModelStatus, VariantStatus
from gateway.runtime.unit import Unit
from gateway.scheduling.inputs import Reading
from gateway.scheduling.scheduler import Scheduler


def device_statuses(
    machines: Machines, readings: Mapping[str, Reading], scheduler: Scheduler
) -> list[DeviceStatus]:
    statuses = []
    for name, reading in readings.items():
        device, view = machines.devices[name], scheduler.device_view(name)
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


def model_status(
    name: str, config: ModelConfig, lineup: Lineup | None, scheduler: Scheduler
) -> ModelStatus:
    variants = [_variant_status(unit, scheduler) for unit in lineup.units] if lineup else []
    return ModelStatus(
        name=name,
        aliases=list(config.aliases),
        adapters=config.adapters,
        task=lineup.task if lineup else config.task or Task.CHAT,
        context=max((each.context for each in variants if each.context), default=None),
        features=sorted(lineup.features) if lineup else [],
        queued=scheduler.queued(name) if lineup else 0,
        variants=variants,
    )


def _variant_status(unit: Unit, scheduler: Scheduler) -> VariantStatus:
    view, run = scheduler.view(unit.id), unit.run
    fit = view.fit
    return VariantStatus(
        name=unit.spec.variant,
        replica=unit.replica,
        engine=unit.spec.engine,
        build=unit.build,
        role=unit.role,
        state=view.state,
        detail=view.detail,
        chosen=view.chosen,
        devices=[device.name for device in fit.devices] if fit else [],
        memory_bytes=dict(view.held),
        spilled_bytes=run.spilled_bytes if run else 0,
        compromises=list(run.compromises if run else fit.compromises if fit else ()),
        context=unit.context or (fit.context if fit else None),
        slots=fit.slots if fit else None,
        features=sorted(unit.blueprint.features),
        running=view.running,
        signals=run.signals if run else None,
        output_tokens=unit.output_tokens,
        speed=dict(view.speed),
        samples=view.samples,
        start_seconds=view.start_seconds,
        pid=run.instance.pid if run else None,
    )
