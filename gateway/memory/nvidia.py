"""NVIDIA GPUs, through NVML."""

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import pynvml

from engines.fit import DeviceKind
from gateway.memory.detected import DetectedDevice, Unreadable

_VENDOR = "0x10de"
_DISPLAY_CLASS = "0x03"
_NEXT_STEPS = {
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "The driver was updated: restart the machine.",
    pynvml.NVML_ERROR_NO_PERMISSION: "Give this user access to /dev/nvidia*.",
    pynvml.NVML_ERROR_GPU_IS_LOST: "Look for an Xid in `dmesg`, and restart the machine.",
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: "Install the driver, or give the container the GPU.",
}


def find(
    root: Path, host: DetectedDevice, report: Callable[[str], None], stack: ExitStack
) -> list[DetectedDevice]:
    """The GPUs that CUDA would see. NVML stays open until `stack` closes."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible.strip() in ("", "-1"):
        return []
    try:
        pynvml.nvmlInit()
        stack.callback(_shut_down)
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_LIBRARY_NOT_FOUND or _on_the_bus(root):
            report(_explain("NVIDIA's driver does not answer, so its GPUs are not used", error))
        return []

    # One that fails keeps its place, since CUDA_VISIBLE_DEVICES counts it.
    gpus: list[DetectedDevice | None] = []
    for index in range(count):
        try:
            gpus.append(_detect(pynvml.nvmlDeviceGetHandleByIndex(index), index, host))
        except pynvml.NVMLError as error:
            report(_explain(f"NVIDIA GPU {index} cannot be read, so it is not used", error))
            gpus.append(None)
    if visible is not None:
        gpus = _only(visible, gpus, report)
    return [detected for detected in gpus if detected]


def _only(
    visible: str, gpus: list[DetectedDevice | None], report: Callable[[str], None]
) -> list[DetectedDevice | None]:
    """Like CUDA, take numbers and beginnings of UUIDs, as far as the first that means nothing."""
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


def _detect(handle: Any, index: int, host: DetectedDevice) -> DetectedDevice:
    def free_bytes() -> int:
        try:
            return int(pynvml.nvmlDeviceGetMemoryInfo(handle).free)
        except pynvml.NVMLError as error:
            raise Unreadable(_explain(f"NVIDIA GPU {index} no longer answers", error)) from error

    def held_bytes(pids: set[int]) -> int | None:
        # WSL2 gives no list or no sizes, and a container sees the host's process ids.
        processes = _if_supported(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or []
        return sum(p.usedGpuMemory or 0 for p in processes if p.pid in pids) or None

    try:
        total_bytes, unified = int(pynvml.nvmlDeviceGetMemoryInfo(handle).total), False
    except pynvml.NVMLError_NotSupported:  # as on a DGX Spark
        total_bytes, unified = host.total_bytes, True
    pci = _if_supported(pynvml.nvmlDeviceGetPciInfo, handle)
    return DetectedDevice(
        kind=DeviceKind.CUDA,
        label=_if_supported(pynvml.nvmlDeviceGetName, handle) or "NVIDIA GPU",
        total_bytes=total_bytes,
        free_bytes=host.free_bytes if unified else free_bytes,
        held_bytes=held_bytes,
        selector=str(index),
        capability=_if_supported(pynvml.nvmlDeviceGetCudaComputeCapability, handle),
        uuid=_if_supported(pynvml.nvmlDeviceGetUUID, handle) or "",
        pci_address=f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0" if pci else "",
        unified=unified,
    )


def _if_supported(query: Callable[[Any], Any], handle: Any) -> Any:
    try:
        return query(handle)
    except pynvml.NVMLError:
        return None


def _on_the_bus(root: Path) -> bool:
    for device in root.glob("sys/bus/pci/devices/*"):
        with suppress(OSError):
            vendor, kind = (device / "vendor").read_text(), (device / "class").read_text()
            if vendor.strip() == _VENDOR and kind.startswith(_DISPLAY_CLASS):
                return True
    return False


def _explain(what: str, error: Any) -> str:
    step = _NEXT_STEPS.get(error.value, "Check that `nvidia-smi` works.")
    return f"{what}: {error}. {step}"


def _shut_down() -> None:
    with suppress(pynvml.NVMLError):
        pynvml.nvmlShutdown()
