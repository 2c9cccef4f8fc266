"""The memory on offer to a variant, and the settings that make it fit there."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

# A server that finds a GPU too full fails, or spills and is then measured too low. So one of
# unknown size gets all of it, but for what a desktop takes. RAM can page until it is measured.
_GPU_SHARE, _RAM_SHARE = 0.95, 0.5


class DeviceKind(StrEnum):
    CUDA = "cuda"
    ROCM = "rocm"
    METAL = "metal"
    CPU = "cpu"


@dataclass(frozen=True)
class Device:
    """A pool of memory and compute: `gpu0`, `host`, or on another node `NODE/gpu0`."""

    name: str
    kind: DeviceKind
    total_bytes: int
    """What the hardware has, whatever cap the user set."""
    label: str = ""
    """The product's name, such as "NVIDIA GeForce RTX 4090"."""
    selector: str | None = None
    """What picks it out in `CUDA_VISIBLE_DEVICES` or `HIP_VISIBLE_DEVICES`."""
    capability: tuple[int, int] | None = None
    """An NVIDIA card's compute capability, such as (8, 9), if its driver says."""
    pci_address: str = ""

    @property
    def node(self) -> str:
        """The machine that has it; empty for this one."""
        return self.name.rpartition("/")[0]


@dataclass(frozen=True)
class Room:
    device: Device
    free_bytes: int


@dataclass(frozen=True)
class Budget:
    """Where a variant is to run. Without a GPU, `compute` holds `host` alone."""

    compute: tuple[Room, ...]
    host: Room


@dataclass(frozen=True, kw_only=True)
class Fit:
    """Settings that a variant can start with, and what they are expected to cost."""

    devices: tuple[Device, ...]
    """Where it computes. Empty for a server that runs elsewhere."""
    footprint: Mapping[str, int]
    """Bytes by device name, host RAM included."""
    context: int | None
    """Tokens per request; `None` if only the server knows."""
    slots: int
    weights_bytes: int = 0
    kv_bytes: int = 0
    request_kv_bytes: int = 0
    """The cache that the engine needs to serve one request of `context` tokens."""
    deferred_bytes: int = 0
    """The part of its RAM that it takes only as requests come, so that a load does not show it."""
    corrections: Mapping[str, int] = field(default_factory=dict)
    """The part of `footprint` that comes from earlier measurements, and not from the estimate."""
    spilled_bytes: int = 0
    """Weights that a GPU should hold, and that are left in RAM."""
    pace: float = 1.0
    """Expected speed, as a share of what it would be with nothing spilled."""
    compromises: tuple[str, ...] = ()
    """What was given up to fit, such as "context lowered to 8,192"."""
    reason: str = ""
    options: Mapping[str, int | float | str] = field(default_factory=dict)
    """The engine's own settings, from its `fit` to its `start`."""
    offered_bytes: int | None = None
    """Set if its size is not known until it has been measured: the memory that it may take."""

    def is_as_roomy_as(self, other: "Fit") -> bool:
        """False if its size is unknown, and it is left too little of the room that `other` has."""
        if self.offered_bytes is None:
            return True
        if other.offered_bytes is None:
            return self.offered_bytes >= sum(other.footprint[each.name] for each in other.devices)
        in_ram = self.devices[0].kind is DeviceKind.CPU
        return self.offered_bytes >= other.offered_bytes * (_RAM_SHARE if in_ram else _GPU_SHARE)


@dataclass(frozen=True)
class NoFit:
    reason: str
    """A sentence with the numbers: what it needs, and what there is."""
    no_device: bool = False
    """No device is of a kind that it could run on, so more memory would not help."""
