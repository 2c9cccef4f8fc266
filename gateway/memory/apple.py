"""The GPU of Apple silicon, which may wire down part of the machine's RAM."""

import platform
import subprocess

from engines.fit import DeviceKind
from gateway.memory.detected import DetectedDevice

# Metal's `recommendedMaxWorkingSetSize` is two thirds of RAM up to here, and three quarters above.
_SMALL_MACHINE_BYTES = 32 * 2**30


def find(host: DetectedDevice) -> list[DetectedDevice]:
    if (platform.system(), platform.machine()) != ("Darwin", "arm64"):
        return []
    ram = host.total_bytes
    usual = ram * 2 // 3 if ram <= _SMALL_MACHINE_BYTES else ram * 3 // 4
    raised_mib = _sysctl("iogpu.wired_limit_mb")
    limit = (int(raised_mib) * 2**20 if raised_mib.isdecimal() else 0) or usual
    return [
        DetectedDevice(
            kind=DeviceKind.METAL,
            label=_sysctl("machdep.cpu.brand_string") or "Apple GPU",
            total_bytes=limit,
            free_bytes=lambda: min(limit, host.free_bytes()),
            unified=True,
        )
    ]


def _sysctl(name: str) -> str:
    try:
        command = ["sysctl", "-n", name]
        return subprocess.run(command, capture_output=True, text=True, timeout=5).stdout.strip()
    except (OSError, subprocess.TimeoutExpired):
        return ""
