"""AMD GPUs, through the files that the amdgpu driver keeps in sysfs."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from engines.fit import DeviceKind
from engines.installs.gpu import SMALLEST_AMD_BYTES
from gateway.memory.detected import DetectedDevice, Unreadable


def find(root: Path, report: Callable[[str], None]) -> list[DetectedDevice]:
    files = root.glob("sys/class/drm/card*/device/mem_info_vram_total")
    cards = sorted({file.parent.resolve() for file in files}, key=lambda card: card.name)
    # HIP's numbers count only what ROCr lets through, and engines inherit ROCr's variable.
    cards = [card for _, card in _only("ROCR_VISIBLE_DEVICES", cards)]
    gpus = []
    for index, card in _only("HIP_VISIBLE_DEVICES", cards):
        try:
            total_bytes = _bytes(card, "total")
        except Unreadable as error:
            report(str(error))
            continue
        if total_bytes >= SMALLEST_AMD_BYTES:
            gpus.append(
                DetectedDevice(
                    kind=DeviceKind.ROCM,
                    label=_text(card / "product_name") or "AMD GPU",
                    total_bytes=total_bytes,
                    free_bytes=partial(_free_bytes, card, total_bytes),
                    selector=str(index),
                    pci_address=card.name,
                )
            )
    return gpus


def _only(variable: str, cards: list[Path]) -> list[tuple[int, Path]]:
    if variable not in os.environ:
        return list(enumerate(cards))
    wanted = {entry.strip() for entry in os.environ[variable].split(",")}
    return [
        (index, card)
        for index, card in enumerate(cards)
        if wanted & {str(index), f"GPU-{_text(card / 'unique_id')}"}
    ]


def _free_bytes(card: Path, total_bytes: int) -> int:
    return total_bytes - _bytes(card, "used")


def _bytes(card: Path, figure: str) -> int:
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
