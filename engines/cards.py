"""The GPUs that an engine must be built for, and what to say of one that is too old for it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from engines.fit import Device
from engines.sizing import GIB

Capability: TypeAlias = tuple[int, int]

ANY = (0, 0)
PASCAL = (6, 0)
VOLTA = (7, 0)
TURING = (7, 5)
AMPERE = (8, 0)
"""The first with bfloat16, and the first that flash-attn runs on."""

_NAMES = {
    PASCAL: "Pascal, GTX 10",
    VOLTA: "Volta, V100",
    TURING: "Turing, RTX 20",
    AMPERE: "Ampere, RTX 30",
}

# Integrated graphics show 2 GiB or less, and gain nothing over the CPU.
SMALLEST_AMD_BYTES = 3 * GIB
_CARDS = Path("/sys/class/drm")


def any_before(least: Capability, devices: Iterable[Device]) -> bool:
    """A card whose capability is unknown is taken to be new enough."""
    return any(device.capability and device.capability < least for device in devices)


def too_old(card: str, capability: Capability, engine: str, least: Capability) -> str:
    return (
        f"{card} has compute capability {capability[0]}.{capability[1]}, and this build of "
        f"{engine} needs {least[0]}.{least[1]} ({_NAMES[least]}) or later. "
        "Use `engine: llamacpp` on that card."
    )


def device_problem(device: Device, engine: str, least: Capability) -> str | None:
    if device.capability is None or device.capability >= least:
        return None
    card = f"{device.name} ({device.label})" if device.label else device.name
    return too_old(card, device.capability, engine, least)


def oldest_for_torch(cuda: tuple[int, int] | None, torch: tuple[int, ...]) -> Capability:
    """CUDA 13 dropped what came before Turing, and torch 2.8 dropped Pascal from CUDA 12.8 on."""
    if cuda is None or cuda < (12, 8):
        return ANY
    return TURING if cuda >= (13, 0) else VOLTA if torch >= (2, 8) else ANY


@dataclass(frozen=True)
class Nvidia:
    cuda: tuple[int, int]
    """The newest CUDA that the driver supports: 12.2 for release 535, 13.0 for 580."""
    capabilities: tuple[tuple[int, int], ...]
    """The cards' compute capabilities, each once, from the oldest."""
    best_name: str = field(default="The newest GPU here", compare=False)
    """The product name of a card with the highest of them."""


def nvidia() -> Nvidia | None:
    """`None` with no working NVIDIA GPU."""
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            cards = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            capability, name = pynvml.nvmlDeviceGetCudaComputeCapability, pynvml.nvmlDeviceGetName
            names = {capability(card): name(card) for card in cards}
            version: int = pynvml.nvmlSystemGetCudaDriverVersion_v2()
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return None
    cuda = version // 1000, version % 1000 // 10
    return Nvidia(cuda, tuple(sorted(names)), names[max(names)]) if names else None


def cuda_version() -> tuple[int, int] | None:
    return found.cuda if (found := nvidia()) else None


def has_amd() -> bool:
    sizes = _CARDS.glob("card*/device/mem_info_vram_total")
    return any(int(size.read_text()) >= SMALLEST_AMD_BYTES for size in sizes)
