"""How each variant would run, worked out as the server would, for `plan` and `check`."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace

from engines.fit import Device, DeviceKind, Fit, NoFit
from engines.progress import Progress
from engines.sizing import format_bytes
from gateway.cluster import cluster_backend
from gateway.config.schema import Config, specs_of
from gateway.memory.devices import HOST, Devices, usual_reserve_bytes
from gateway.memory.variant import ResolvedVariant, resolve
from gateway.runtime.registry import roles
from gateway.scheduling.placement import fit_beside
from gateway.scheduling.types import MemoryReading, Role


@dataclass(frozen=True)
class Offer:
    device: Device
    capacity_bytes: int
    """The most that Gearshift may use."""
    room_bytes: int
    """What it could have now, beside whatever is running."""


def offers_of(
    devices: Mapping[str, Device],
    readings: Mapping[str, MemoryReading],
    declared: Mapping[str, int],
) -> dict[str, Offer]:
    offers = {}
    for name, reading in readings.items():
        device, capacity, free = devices[name], reading.capacity_bytes, reading.free_bytes
        if (size := declared.get(name, 0)) > device.total_bytes:
            # The configuration is for a larger machine, of which this one's load says nothing.
            offers[name] = Offer(Device(name, device.kind, size, "declared"), size, size)
        else:
            offers[name] = Offer(
                device, capacity, capacity if free is None else max(0, min(capacity, free))
            )
    return offers


def supposing(
    offers: Mapping[str, Offer], vram_bytes: Sequence[int] | None, ram_bytes: int | None
) -> dict[str, Offer]:
    """With empty cards in place of the real ones, or other RAM, as they would be detected."""
    gpus = {name: offer for name, offer in offers.items() if name != HOST}
    if vram_bytes is not None:
        cards = enumerate(size for size in vram_bytes if size)
        gpus = {f"gpu{i}": _supposed(f"gpu{i}", DeviceKind.CUDA, size) for i, size in cards}
    host = offers[HOST] if ram_bytes is None else _supposed(HOST, DeviceKind.CPU, ram_bytes)
    return gpus | {HOST: host}


def _supposed(name: str, kind: DeviceKind, size: int) -> Offer:
    device = Device(name, kind, size, "supposed")
    capacity = size - usual_reserve_bytes(device)
    return Offer(device, capacity, capacity)


@dataclass(frozen=True)
class Survey:
    offers: Mapping[str, Offer]
    problems: list[str]
    variants: Sequence[ResolvedVariant]


def survey_of(
    config: Config | None, vram_bytes: Sequence[int] | None = None, ram_bytes: int | None = None
) -> Survey:
    """Given sizes, it is of one supposed machine, whatever cluster there is."""
    if config and config.cluster and vram_bytes is None and ram_bytes is None:
        return asyncio.run(_of_cluster(config, config.cluster.ray_address))
    declared = config.device_memory if config else {}
    with closing(Devices(declared)) as found:
        offers = supposing(offers_of(found.all, found.read(), declared), vram_bytes, ram_bytes)
        problems = found.problems if vram_bytes is None else []
    devices = {name: offer.device for name, offer in offers.items()}
    with ThreadPoolExecutor() as readers:
        pairs = specs_of(config) if config else ()
        drawing = [readers.submit(resolve, spec, variant, devices) for spec, variant in pairs]
        return Survey(offers, problems, [each.result() for each in drawing])


async def _of_cluster(config: Config, ray_address: str) -> Survey:
    backend = cluster_backend(ray_address, None, Progress())
    try:
        await backend.open(config)
        offers = offers_of(backend.devices, await backend.read_all(), config.device_memory)
        # In use for now, perhaps by the very gateway that this plan is for.
        offers |= {n: replace(offers[n], room_bytes=0) for n in backend.taken & offers.keys()}
        variants = await asyncio.gather(*(backend.resolve(*pair) for pair in specs_of(config)))
        return Survey(offers, backend.problems, variants)
    finally:
        await backend.close()


@dataclass(frozen=True)
class Planned:
    resolved: ResolvedVariant
    now: Fit | NoFit
    alone: Fit | NoFit
    """On devices that nothing else is using."""

    @property
    def remarks(self) -> Iterator[str]:
        """Whole sentences: the verdict first, then all that a user should know before starting."""
        now, info = self.now, self.resolved.info
        yield now.reason
        if isinstance(now, Fit) and (rest := [c for c in now.compromises if c not in now.reason]):
            yield f"To fit: {', '.join(rest)}."
        if isinstance(self.alone, Fit) and _is_worse(now, self.alone):
            yield f"Some memory is in use now. Without that: {self.alone.reason}"
        if not self.resolved.missing_engine:
            yield from map(self.resolved.obstacle_on, self.resolved.obstacles)
        if info and (self.resolved.spec.context or 0) > info.trained_context:
            yield (
                f"`context` is above the {info.trained_context:,} tokens that it was trained on, "
                "which an engine may refuse or lower."
            )
        if info and info.converted and isinstance(now, Fit):
            yield (
                f"Its safetensors are converted once to {info.precision}, which takes "
                f"{format_bytes(info.weights_bytes)} of disk."
            )


def plan_variants(config: Config, survey: Survey) -> list[Planned]:
    offers, variants = survey.offers, survey.variants
    room = {name: offer.room_bytes for name, offer in offers.items()}
    capacity = {name: offer.capacity_bytes for name, offer in offers.items()}

    planned = []
    for name, model in config.models.items():
        family = [resolved for resolved in variants if resolved.spec.model == name]
        switched_among = [
            resolved
            for resolved, role in zip(family, roles(model, family), strict=True)
            if role is Role.AUTO and not resolved.spec_error
        ]
        for resolved in family:
            siblings = [other.fit for other in switched_among if other is not resolved]
            now = fit_beside(resolved.fit, room, siblings)
            planned.append(Planned(resolved, now, fit_beside(resolved.fit, capacity, siblings)))
    return planned


def _is_worse(now: Fit | NoFit, alone: Fit) -> bool:
    return isinstance(now, NoFit) or now.pace < 0.9 * alone.pace
