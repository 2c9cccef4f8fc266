"""The GPUs that an engine must be built for."""

from dataclasses import dataclass, field
from pathlib import Path

from engines.sizing import GIB

# Integrated graphics show 2 GiB or less, and gain nothing over the CPU.
SMALLEST_AMD_BYTES = 3 * GIB
_CARDS = Path("/sys/class/drm")


@dataclass(frozen=True)
class Nvidia:
    cuda: tuple[int, int]
    """The newest CUDA that the driver supports: 12.2 for release 535, 13.0 for 580."""
    capabilities: tuple[tuple[int, int], ...]
    """The cards' compute capabilities, each once, from the oldest."""
    best_name: str = field(default="The newest GPU here", compare=False)
    """The product's name of a card with the last of them."""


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
