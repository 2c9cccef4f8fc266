"""Finds devices and reads their memory: RAM, then NVIDIA's, AMD's and Apple's GPUs."""

import os
import platform
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import pynvml

from engines.cards import SMALLEST_AMD_BYTES
from engines.cgroups import control_groups
from engines.fit import Device, DeviceKind

# By cgroup version: the files that limit, the file that counts, and the page cache in memory.stat.
_CGROUP_V2 = (("memory.max", "memory.high"), "memory.current", ("inactive_file", "active_file"))
_CGROUP_V1 = (
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    ("total_inactive_file", "total_active_file"),
)

_NVIDIA_VENDOR = "0x10de"
_DISPLAY_CLASS = "0x03"
_NVML_NEXT_STEPS = {
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "The driver was updated: restart the machine.",
    pynvml.NVML_ERROR_NO_PERMISSION: "Give this user access to /dev/nvidia*.",
    pynvml.NVML_ERROR_GPU_IS_LOST: "Look for an Xid in `dmesg`, and restart the machine.",
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: "Install the driver, or give the container the GPU.",
}

# Metal's `recommendedMaxWorkingSetSize` is two thirds of RAM up to here, and three quarters above.
_SMALL_MAC_BYTES = 32 * 2**30


class Unreadable(Exception):
    """A driver failed. The message names the cause and the next step."""


class UnifiedDevice(Device):
    """A GPU that has no memory of its own: what it holds is taken from its host too."""


@dataclass(frozen=True)
class DetectedDevice:
    """A device as its driver reports it. The functions raise `Unreadable`."""

    device: Device
    """With no name yet: GPUs are numbered once every driver has been asked."""
    free_bytes: Callable[[], int]
    held_bytes: Callable[[set[int]], int | None] = lambda pids: None
    """What these processes hold of it, or `None` where the driver cannot tell."""
    uuid: str = ""


def find_host(root: Path) -> DetectedDevice:
    """RAM, within the limits of any control group: a container's, or a service's."""
    groups = list(control_groups("memory", root))

    def free_bytes() -> int:
        rooms = [limit - used for limit, used in _limits(groups)]
        return max(0, min([psutil.virtual_memory().available, *rooms]))

    total_bytes = min([psutil.virtual_memory().total, *(limit for limit, _ in _limits(groups))])
    return DetectedDevice(Device("", DeviceKind.CPU, total_bytes, "RAM"), free_bytes, _held_bytes)


def _limits(groups: list[Path]) -> Iterator[tuple[int, int]]:
    """Each limit, with what counts against it and could not be reclaimed."""
    for group in groups:
        for limit_files, usage_file, cache_keys in (_CGROUP_V2, _CGROUP_V1):
            for limit_file in limit_files:
                # A group without a limit has no such file, or the word "max" in it.
                with suppress(OSError, ValueError):
                    limit = int((group / limit_file).read_text())
                    words = (group / "memory.stat").read_text().split()
                    stat = dict(zip(words[::2], words[1::2], strict=True))
                    cache = sum(int(stat.get(key, 0)) for key in cache_keys)
                    yield limit, max(0, int((group / usage_file).read_text()) - cache)


def _held_bytes(pids: set[int]) -> int | None:
    total = 0
    for pid in pids:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            # The proportional size counts once what an engine's processes share.
            if sys.platform == "linux":
                total += process.memory_full_info().pss
            else:
                total += process.memory_info().rss
    return total or None


def find_nvidia(
    root: Path, host: DetectedDevice, report: Callable[[str], None], stack: ExitStack
) -> list[DetectedDevice]:
    """The GPUs that CUDA would see. NVML stays open until `stack` closes."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible.strip() in ("", "-1"):
        return []
    try:
        pynvml.nvmlInit()
        stack.callback(_close_nvml)
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_LIBRARY_NOT_FOUND or _on_the_bus(root):
            report(
                _explain_nvml("NVIDIA's driver does not answer, so its GPUs are not used", error)
            )
        return []

    # One that fails keeps its place, since CUDA_VISIBLE_DEVICES counts it.
    gpus: list[DetectedDevice | None] = []
    for index in range(count):
        try:
            gpus.append(_nvidia_gpu(pynvml.nvmlDeviceGetHandleByIndex(index), index, host))
        except pynvml.NVMLError as error:
            report(_explain_nvml(f"NVIDIA GPU {index} cannot be read, so it is not used", error))
            gpus.append(None)
    if visible is not None:
        gpus = _visible_nvidia(visible, gpus, report)
    return [detected for detected in gpus if detected]


def _visible_nvidia(
    visible: str, gpus: list[DetectedDevice | None], report: Callable[[str], None]
) -> list[DetectedDevice | None]:
    """Like CUDA, take numbers and beginnings of UUIDs, up to the first that is invalid."""
    chosen = set()
    for entry in map(str.strip, visible.strip(", ").split(",")):
        if entry.isdecimal():
            matches = [int(entry)] if int(entry) < len(gpus) else []
        else:
            matches = [i for i, p in enumerate(gpus) if p and p.uuid.startswith(entry)]
        if len(matches) != 1:
            report(
                f"CUDA_VISIBLE_DEVICES has {entry!r}, which is not one whole GPU of the "
                f"{len(gpus)} here, so the list ends there. `nvidia-smi -L` shows them."
            )
            break
        chosen.add(matches[0])
    return [gpus[index] for index in sorted(chosen)]


def _nvidia_gpu(handle: Any, index: int, host: DetectedDevice) -> DetectedDevice:
    def free_bytes() -> int:
        try:
            return int(pynvml.nvmlDeviceGetMemoryInfo(handle).free)
        except pynvml.NVMLError as error:
            raise Unreadable(
                _explain_nvml(f"NVIDIA GPU {index} no longer answers", error)
            ) from error

    def held_bytes(pids: set[int]) -> int | None:
        # WSL2 gives no list or no sizes, and a container sees the host's process ids.
        processes = _if_supported(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or []
        return sum(p.usedGpuMemory or 0 for p in processes if p.pid in pids) or None

    try:
        total_bytes, unified = int(pynvml.nvmlDeviceGetMemoryInfo(handle).total), False
    except pynvml.NVMLError_NotSupported:  # as on a DGX Spark
        total_bytes, unified = host.device.total_bytes, True
    pci = _if_supported(pynvml.nvmlDeviceGetPciInfo, handle)
    device = (UnifiedDevice if unified else Device)(
        name="",
        kind=DeviceKind.CUDA,
        total_bytes=total_bytes,
        label=_if_supported(pynvml.nvmlDeviceGetName, handle) or "NVIDIA GPU",
        selector=str(index),  # not its UUID, which many releases of vLLM cannot take
        capability=_if_supported(pynvml.nvmlDeviceGetCudaComputeCapability, handle),
        pci_address=f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0" if pci else "",
    )
    uuid = _if_supported(pynvml.nvmlDeviceGetUUID, handle) or ""
    return DetectedDevice(device, host.free_bytes if unified else free_bytes, held_bytes, uuid)


def _if_supported(query: Callable[[Any], Any], handle: Any) -> Any:
    try:
        return query(handle)
    except pynvml.NVMLError:
        return None


def _on_the_bus(root: Path) -> bool:
    for device in root.glob("sys/bus/pci/devices/*"):
        with suppress(OSError):
            vendor, kind = (device / "vendor").read_text(), (device / "class").read_text()
            if vendor.strip() == _NVIDIA_VENDOR and kind.startswith(_DISPLAY_CLASS):
                return True
    return False


def _explain_nvml(what: str, error: Any) -> str:
    step = _NVML_NEXT_STEPS.get(error.value, "Check that `nvidia-smi` works.")
    return f"{what}: {error}. {step}"


def _close_nvml() -> None:
    with suppress(pynvml.NVMLError):
        pynvml.nvmlShutdown()


def find_amd(root: Path, report: Callable[[str], None]) -> list[DetectedDevice]:
    """The GPUs that HIP would see, from the amdgpu driver's files in sysfs."""
    files = root.glob("sys/class/drm/card*/device/mem_info_vram_total")
    cards = sorted({file.parent.resolve() for file in files}, key=lambda card: card.name)
    # HIP's numbers count only what ROCr lets through, and engines inherit ROCr's variable.
    cards = [card for _, card in _visible_amd("ROCR_VISIBLE_DEVICES", cards)]
    gpus = []
    for index, card in _visible_amd("HIP_VISIBLE_DEVICES", cards):
        try:
            total_bytes = _amd_bytes(card, "total")
        except Unreadable as error:
            report(str(error))
            continue
        if total_bytes >= SMALLEST_AMD_BYTES:
            label = _text(card / "product_name") or "AMD GPU"
            gpu = Device("", DeviceKind.ROCM, total_bytes, label, str(index), pci_address=card.name)
            gpus.append(DetectedDevice(gpu, partial(_amd_free_bytes, card, total_bytes)))
    return gpus


def _visible_amd(variable: str, cards: list[Path]) -> list[tuple[int, Path]]:
    if variable not in os.environ:
        return list(enumerate(cards))
    wanted = {entry.strip() for entry in os.environ[variable].split(",")}
    return [
        (index, card)
        for index, card in enumerate(cards)
        if wanted & {str(index), f"GPU-{_text(card / 'unique_id')}"}
    ]


def _amd_free_bytes(card: Path, total_bytes: int) -> int:
    return total_bytes - _amd_bytes(card, "used")


def _amd_bytes(card: Path, figure: str) -> int:
    try:
        return int((card / f"mem_info_vram_{figure}").read_text())
    except (OSError, ValueError) as error:
        raise Unreadable(
            f"The AMD GPU at {card.name} cannot be read: {error}. Look for amdgpu in `dmesg`."
        ) from error


def _text(file: Path) -> str:
    try:
        return file.read_text().strip()
    except OSError:
        return ""


def find_apple(host: DetectedDevice) -> list[DetectedDevice]:
    """The GPU of Apple silicon, which may wire down part of the machine's RAM."""
    if (platform.system(), platform.machine()) != ("Darwin", "arm64"):
        return []
    ram = host.device.total_bytes
    usual = ram * 2 // 3 if ram <= _SMALL_MAC_BYTES else ram * 3 // 4
    raised_mib = _sysctl("iogpu.wired_limit_mb")
    limit = (int(raised_mib) * 2**20 if raised_mib.isdecimal() else 0) or usual
    label = _sysctl("machdep.cpu.brand_string") or "Apple GPU"
    gpu = UnifiedDevice("", DeviceKind.METAL, limit, label)
    return [DetectedDevice(gpu, lambda: min(limit, host.free_bytes()))]


def _sysctl(name: str) -> str:
    try:
        command = ["sysctl", "-n", name]
        return subprocess.run(command, capture_output=True, text=True, timeout=5).stdout.strip()
    except (OSError, subprocess.TimeoutExpired):
        return ""
