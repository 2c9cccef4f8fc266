"""How far a variant's estimate was from what it took, kept between runs."""

import logging
from collections.abc import Mapping
from pathlib import Path

import msgspec

from engines.atomic import write_atomically
from engines.base import Loaded
from engines.fit import DeviceKind, Fit
from engines.folders import state_dir
from engines.sizing import DRIVER_BYTES, MIB

log = logging.getLogger(__name__)

_VERSION = 1
_GROWTH_BYTES = 128 * MIB  # a margin: a GPU is measured idle, and BLAS takes more on first use


class _Stored(msgspec.Struct):
    version: int
    error_bytes: dict[str, int]


def footprint_seen(fit: Fit, loaded: Loaded, measured: Mapping[str, int]) -> dict[str, int]:
    """What a load shows of the footprint, on those of its devices where it shows anything."""
    seen = {}
    for device in fit.devices:
        held, buffers = measured.get(device.name, 0), loaded.buffers.get(device.name, 0)
        if device.kind is DeviceKind.CPU:
            # Pages not yet touched are not yet held, so holding little proves nothing.
            seen[device.name] = max(held, buffers or fit.footprint.get(device.name, 0))
        elif held:
            seen[device.name] = held + _GROWTH_BYTES
        elif buffers:
            seen[device.name] = buffers + DRIVER_BYTES[device.kind]
    return seen


def recall(identity: str) -> dict[str, int]:
    """Measured less estimated bytes, by device. Empty if nothing usable is stored."""
    try:
        stored = msgspec.json.decode(_file(identity).read_bytes(), type=_Stored)
    except (OSError, ValueError, msgspec.DecodeError):
        return {}
    return stored.error_bytes if stored.version == _VERSION else {}


def remember(identity: str, error_bytes: Mapping[str, int]) -> None:
    try:
        write_atomically(_file(identity), msgspec.json.encode(_Stored(_VERSION, dict(error_bytes))))
    except OSError as error:
        log.warning("What was measured of memory will be forgotten at exit: %s", error)


def _file(identity: str) -> Path:
    return state_dir() / "memory" / f"{identity}.json"
