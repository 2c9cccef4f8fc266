"""The memory that a plan counts on: this machine's, or that of one which the user asks about."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from engines.fit import Device, DeviceKind
from gateway.memory.devices import HOST, usual_reserve_bytes
from gateway.scheduling.types import MemoryReading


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
