"""What each engine needs for a model, and the settings that make it fit. All of it is pure."""

from collections.abc import Mapping

from engines.fit import Budget, DeviceKind, Room

MIB = 2**20
GIB = 2**30

# What a process takes on a device before it allocates anything: the driver's context, kernels and
# BLAS workspace. No engine reports it, so this is a margin until a load has been measured.
DRIVER_BYTES: Mapping[DeviceKind, int] = {
    DeviceKind.CUDA: 512 * MIB,
    DeviceKind.ROCM: 512 * MIB,
    DeviceKind.METAL: 128 * MIB,
    DeviceKind.CPU: 0,
}

# Generating reads every active weight once a token, so speed follows memory bandwidth: about
# 1,000 GB/s on an RTX 4090, against 65 for two channels of DDR5.
_RAM_SLOWDOWN = 15


def pace_with(from_ram_bytes: float, read_bytes: float) -> float:
    """The share of full speed, when so much of what a token reads is in RAM."""
    return 1 / (1 + (_RAM_SLOWDOWN - 1) * from_ram_bytes / max(1, read_bytes))


def format_bytes(size: float) -> str:
    return f"{size / GIB:.1f} GiB" if abs(size) >= 1000 * MIB else f"{size / MIB:.0f} MiB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def round_up(count: int, step: int) -> int:
    return -(-count // step) * step


def on_cpu(budget: Budget) -> bool:
    return budget.compute[0].device.kind is DeviceKind.CPU


def names(rooms: tuple[Room, ...]) -> str:
    return " + ".join(room.device.name for room in rooms)


def on_offer(*rooms: Room) -> str:
    """The second half of a refusal, such as "gpu0 has 23.5 GiB"."""
    return " and ".join(f"{r.device.name} has {format_bytes(r.free_bytes)}" for r in rooms)
