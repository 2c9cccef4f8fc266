"""This machine's devices: those that drivers report, with those that the user declared."""

import re
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import psutil

from engines.fit import Device, DeviceKind
from engines.sizing import MIB, format_bytes
from gateway.memory.drivers import (
    Unreadable,
    find_amd,
    find_apple,
    find_host,
    find_nvidia,
)
from gateway.scheduling.types import MemoryReading

HOST = "host"

# Left alone unless the user sets a device's `memory`: for a desktop to grow into, and in RAM for
# the gateway and the system. A small device gives up no more than a tenth.
_GPU_RESERVE_BYTES = 512 * MIB
_HOST_RESERVE_BYTES = 1024 * MIB


def node_of(name: str) -> str:
    """As `Device.node`, for a name that may belong to no known device."""
    return name.rpartition("/")[0]


def usual_reserve_bytes(device: Device) -> int:
    most = _HOST_RESERVE_BYTES if device.kind is DeviceKind.CPU else _GPU_RESERVE_BYTES
    return min(most, device.total_bytes // 10)


class Devices:
    """`read` blocks for about a millisecond. `root` is where /sys and /proc are found.

    `node` is this machine's name in a cluster, and begins the name of each of its devices.
    """

    def __init__(self, declared: Mapping[str, int], root: Path = Path("/"), node: str = "") -> None:
        # Each node applies the declarations for its own devices.
        self._declared = {n: size for n, size in declared.items() if node_of(n) == node}
        prefix = f"{node}/" if node else ""
        self._stack = ExitStack()
        self._found_problems: list[str] = []
        self._read_problems: list[str] = []
        report = self._found_problems.append

        ram = find_host(root)
        gpus = find_nvidia(root, ram, report, self._stack) + find_amd(root, report)
        gpus = sorted(gpus + find_apple(ram), key=lambda gpu: gpu.device.pci_address)
        self._detected = {f"{prefix}gpu{index}": gpu for index, gpu in enumerate(gpus)}
        self._detected[prefix + HOST] = ram
        devices = {name: replace(each.device, name=name) for name, each in self._detected.items()}
        for name, size in self._declared.items():
            if name not in devices:
                number = re.fullmatch(r"gpu(\d+)", name.removeprefix(prefix))
                if not number:
                    report(
                        f"`devices.{name}` is taken for a GPU. Names are gpu0, gpu1, ... or host."
                    )
                selector = number[1] if number else None
                devices[name] = Device(name, DeviceKind.CUDA, size, "declared", selector)
            elif size > devices[name].total_bytes * 1.1:  # a "24 GB" card shows 22 to 24 GiB
                report(
                    f"`devices.{name}.memory` is {format_bytes(size)}, but {name} has only "
                    f"{format_bytes(devices[name].total_bytes)}. Lower it, or leave it out."
                )
        order = sorted(devices, key=lambda name: (name == prefix + HOST, len(name), name))
        self.all: Mapping[str, Device] = {name: devices[name] for name in order}

    @property
    def problems(self) -> list[str]:
        """Drivers that failed, at the start or at the last reading, and what to do about each."""
        return self._found_problems + self._read_problems

    def known_as(self, entry: str) -> str | None:
        """The GPU that an entry of CUDA_VISIBLE_DEVICES means: a number, or the start of a UUID."""
        for name, device in self.all.items():
            uuid = self._detected[name].uuid if name in self._detected else ""
            if entry == device.selector or (uuid and uuid.startswith(entry)):
                return name
        return None

    def read(self) -> dict[str, MemoryReading]:
        readings, problems = {}, []
        for name, device in self.all.items():
            reserve = 0 if name in self._declared else usual_reserve_bytes(device)
            total, free = device.total_bytes - reserve, None
            capacity = min(total, self._declared.get(name, total))
            try:
                if detected := self._detected.get(name):
                    free = detected.free_bytes() - reserve  # negative if the reserve is in use
            except Unreadable as error:
                problems.append(str(error))
            readings[name] = MemoryReading(capacity, free, total)
        self._read_problems = problems
        return readings

    def usage(self, pid: int) -> dict[str, int]:
        """What a process and its descendants hold, on the devices that can tell."""
        try:
            pids = {pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))}
        except psutil.Error:
            return {}
        return {name: size for name, d in self._detected.items() if (size := d.held_bytes(pids))}

    def close(self) -> None:
        self._stack.close()
