"""How each variant would run, worked out as the server would, for `plan` and `check`."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace

from engines.errors import EngineError
from engines.fit import Device, DeviceKind, Fit, NoFit
from engines.headers import converted
from engines.headers.outline import lone_config, outline_of
from engines.model_info import Format
from engines.progress import Progress
from engines.sizing import format_bytes
from gateway.cluster import cluster_backend
from gateway.config.schema import Config, specs_of
from gateway.memory.devices import HOST, Devices, usual_reserve_bytes
from gateway.memory.variant import ResolvedVariant, resolve
from gateway.runtime.registry import roles
from gateway.scheduling.placement import fit_beside
from gateway.scheduling.types import MemoryReading, Role

_BOUNDLESS_BYTES = 2**50
_MOST_NAMED = 5


@dataclass(frozen=True)
class Offer:
    """The memory of one device that a plan may count on."""

    device: Device
    capacity_bytes: int
    """The most that Gearshift may use."""
    room_bytes: int
    """What it could have now, beside whatever is running."""


@dataclass(frozen=True)
class VariantPlan:
    resolved: ResolvedVariant
    now: Fit | NoFit
    alone: Fit | NoFit
    """On devices that nothing else is using."""

    @property
    def sized(self) -> Fit | NoFit:
        """As it would run now, or if it would not, with all the memory that it could want."""
        boundless = dict.fromkeys(self.resolved.devices, _BOUNDLESS_BYTES)
        return self.now if isinstance(self.now, Fit) else self.resolved.fit(boundless)

    @property
    def remarks(self) -> Iterator[str]:
        """Whole sentences: the verdict first, then all that a user should know before starting."""
        now, info = self.now, self.resolved.info
        yield now.reason
        if isinstance(now, Fit) and (rest := [c for c in now.compromises if c not in now.reason]):
            yield f"To fit: {', '.join(rest)}."
        if isinstance(now, NoFit) and isinstance(fit := self.sized, Fit) and fit.request_kv_bytes:
            size = format_bytes(fit.request_kv_bytes)
            yield f"One request of {fit.context:,} tokens would take {size} of cache."
        if info and info.unknown:
            named = ", ".join(info.unknown[:_MOST_NAMED])
            yield (
                f"The figure for its cache is a bound, since Gearshift does not understand {named}"
                f"{' and more' if info.unknown[_MOST_NAMED:] else ''}. Where the engine can fit "
                "itself to memory, it is left to."
            )
        if isinstance(self.alone, Fit) and (
            isinstance(now, NoFit) or now.pace < 0.9 * self.alone.pace
        ):
            yield f"Some memory is in use now. Without that: {self.alone.reason}"
        if not self.resolved.missing_engine:
            yield from map(self.resolved.obstacle_on, self.resolved.obstacles)
        if info and info.vision_problem:
            yield info.vision_problem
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


@dataclass(frozen=True)
class DryRun:
    offers: Mapping[str, Offer]
    problems: list[str]
    variants: list[VariantPlan]


def dry_run(
    config: Config | None, vram_bytes: Sequence[int] | None = None, ram_bytes: int | None = None
) -> DryRun:
    """Given sizes, plan for one hypothetical machine, and ignore any cluster."""
    if config and config.cluster and vram_bytes is None and ram_bytes is None:
        return asyncio.run(_on_cluster(config, config.cluster.ray_address))
    declared = config.device_memory if config else {}
    with closing(Devices(declared)) as found:
        offers = _with_sizes(_offers(found.all, found.read(), declared), vram_bytes, ram_bytes)
        problems = found.problems if vram_bytes is None else []
    if config is None:
        return DryRun(offers, problems, [])
    devices = {name: offer.device for name, offer in offers.items()}
    with ThreadPoolExecutor() as threads:
        pending = [threads.submit(resolve, spec, each, devices) for spec, each in specs_of(config)]
    variants = [_outlined(each.result()) for each in pending]
    return DryRun(offers, problems, _fit_all(config, variants, offers))


def _outlined(resolved: ResolvedVariant) -> ResolvedVariant:
    """If it has a model's config.json but no weights, it can be sized, though not started."""
    spec = resolved.spec
    if resolved.info or not (file := spec.weights and lone_config(spec.weights)):
        return resolved
    try:
        resolved.engine.validate(spec)
        info, traits = outline_of(file), resolved.engine.traits
        if "mmproj" in traits.optional and spec.mmproj != "off":
            info = replace(info, projector_bytes=info.vision_bytes)
        info = converted(info) if Format.GGUF in traits.formats else info
    except EngineError as error:
        return replace(resolved, spec_error=str(error))
    lack = f"{spec.weights} has no weights, so their size is estimated, and it cannot be served."
    return replace(resolved, info=info, spec_error=None, missing_engine=lack)


async def _on_cluster(config: Config, ray_address: str) -> DryRun:
    backend = cluster_backend(ray_address, None, Progress())
    try:
        await backend.open(config)
        offers = _offers(backend.devices, await backend.read_all(), config.device_memory)
        # Other Ray jobs hold these for now, perhaps the gateway that this plan is for.
        offers |= {n: replace(offers[n], room_bytes=0) for n in backend.taken & offers.keys()}
        variants = await asyncio.gather(*(backend.resolve(*pair) for pair in specs_of(config)))
        return DryRun(offers, backend.problems, _fit_all(config, variants, offers))
    finally:
        await backend.close()


def _fit_all(
    config: Config, variants: Sequence[ResolvedVariant], offers: Mapping[str, Offer]
) -> list[VariantPlan]:
    room = {name: offer.room_bytes for name, offer in offers.items()}
    capacity = {name: offer.capacity_bytes for name, offer in offers.items()}

    planned = []
    for name, model in config.models.items():
        family = [resolved for resolved in variants if resolved.spec.model == name]
        automatic = [
            resolved
            for resolved, role in zip(family, roles(model, family), strict=True)
            if role is Role.AUTO and not resolved.spec_error
        ]
        for resolved in family:
            siblings = [other.fit for other in automatic if other is not resolved]
            now = fit_beside(resolved.fit, room, siblings)
            planned.append(VariantPlan(resolved, now, fit_beside(resolved.fit, capacity, siblings)))
    return planned


def _offers(
    devices: Mapping[str, Device],
    readings: Mapping[str, MemoryReading],
    declared: Mapping[str, int],
) -> dict[str, Offer]:
    offers = {}
    for name, reading in readings.items():
        device, capacity, free = devices[name], reading.capacity_bytes, reading.free_bytes
        if (size := declared.get(name, 0)) > device.total_bytes:
            # The configuration is for a larger machine, so this one's free memory is ignored.
            offers[name] = Offer(Device(name, device.kind, size, "declared"), size, size)
        else:
            room = capacity if free is None else max(0, min(capacity, free))
            offers[name] = Offer(device, capacity, room)
    return offers


def _with_sizes(
    offers: Mapping[str, Offer], vram_bytes: Sequence[int] | None, ram_bytes: int | None
) -> dict[str, Offer]:
    """Replace the real cards, or the RAM, with empty ones of the given sizes."""
    gpus = {name: offer for name, offer in offers.items() if name != HOST}
    if vram_bytes is not None:
        cards = enumerate(size for size in vram_bytes if size)
        gpus = {f"gpu{i}": _empty_device(f"gpu{i}", DeviceKind.CUDA, size) for i, size in cards}
    host = offers[HOST] if ram_bytes is None else _empty_device(HOST, DeviceKind.CPU, ram_bytes)
    return gpus | {HOST: host}


def _empty_device(name: str, kind: DeviceKind, size: int) -> Offer:
    device = Device(name, kind, size, "supposed")
    capacity = size - usual_reserve_bytes(device)
    return Offer(device, capacity, capacity)
