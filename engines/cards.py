"""NVIDIA's generations, and what to say of a card that is too old for an engine's build."""

from collections.abc import Iterable
from typing import TypeAlias

from engines.fit import Device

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
