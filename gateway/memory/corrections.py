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
from gateway.memory.drivers import UnifiedDevice

log = logging.getLogger(__name__)

_VERSION = 1
_GROWTH_BYTES = 128 * MIB  # a margin: a GPU is measured idle, and BLAS takes more on first use
# llama.cpp repacks some weights for the CPU, and they then count twice, although the kernel can
# drop the mapped originals. An excess above this share of the weights is taken to be that.
_REPACKED_SHARE = 0.25


class _Stored(msgspec.Struct):
    version: int
    error_bytes: dict[str, int]


def errors_seen(
    fit: Fit, applied: Mapping[str, int], loaded: Loaded, measured: Mapping[str, int]
) -> dict[str, int]:
    """Actual less estimated bytes, where a load shows them. `fit` has `applied` in it already."""
    errors = {}
    for device in fit.devices:
        estimate = fit.footprint.get(device.name, 0) - applied.get(device.name, 0)
        held, buffers = measured.get(device.name, 0), loaded.buffers.get(device.name, 0)
        reported = buffers + DRIVER_BYTES[device.kind] if buffers else 0
        if device.kind is DeviceKind.CPU or isinstance(device, UnifiedDevice):
            # Untouched pages are not yet resident, so a low measurement is not trusted.
            errors[device.name] = max(held, reported or estimate) - estimate
            cache_error = (loaded.kv_bytes or fit.kv_bytes) - fit.kv_bytes
            if reported - estimate - cache_error > _REPACKED_SHARE * fit.weights_bytes:
                errors[device.name] = cache_error
        elif held or reported:
            errors[device.name] = (held + _GROWTH_BYTES if held else reported) - estimate
    return errors


def load(identity: str) -> dict[str, int]:
    """Measured less estimated bytes, by device. Empty if nothing usable is stored."""
    try:
        stored = msgspec.json.decode(_file(identity).read_bytes(), type=_Stored)
    except (OSError, ValueError, msgspec.DecodeError):
        return {}
    return stored.error_bytes if stored.version == _VERSION else {}


def save(identity: str, error_bytes: Mapping[str, int]) -> None:
    try:
        write_atomically(_file(identity), msgspec.json.encode(_Stored(_VERSION, dict(error_bytes))))
    except OSError as error:
        log.warning("What was measured of memory will be forgotten at exit: %s", error)


def _file(identity: str) -> Path:
    return state_dir() / "memory" / f"{identity}.json"
