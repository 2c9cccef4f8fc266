"""How far a variant's estimate was from what it took, kept between runs.

Under WSL2 and in containers, the driver does not say what a process holds. The fall in free memory
stands in for that, and it includes whatever another program took meanwhile. So a correction is
*confirmed* only if it came from the driver or the engine. One that is not must be plausible to be
used at all, and may never keep its variant from a device: the next load, which replaces it, would
then never happen.
"""

import logging
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from engines.atomic import write_atomically
from engines.base import Loaded
from engines.fit import DeviceKind, Fit
from engines.folders import state_dir
from engines.sizing import DRIVER_BYTES, GIB, MIB
from gateway.memory.drivers import UnifiedDevice

log = logging.getLogger(__name__)

_VERSION = 2  # Version 1 has no `confirmed`.
_GROWTH_BYTES = 128 * MIB  # a margin: a GPU is measured idle, and BLAS takes more on first use
_AGREEMENT_BYTES = 256 * MIB
# llama.cpp repacks some weights for the CPU, and they then count twice, although the kernel can
# drop the mapped originals. An excess above this share of the weights is taken to be that.
_REPACKED_SHARE = 0.25
# Weights and cache are known, so an estimate can miss only the driver's part and working buffers.
_PLAUSIBLE_BYTES, _PLAUSIBLE_SHARE = 2 * GIB, 0.15
# A new driver or a better estimate can end a correction's cause, and each load renews it.
_CONFIRMED_SECONDS = 30 * 24 * 3600


@dataclass(frozen=True)
class Correction:
    error_bytes: int
    """Measured less estimated, on one device."""
    confirmed: bool


class _Stored(msgspec.Struct):
    version: int
    error_bytes: dict[str, int]
    confirmed: list[str] = []


def plausible(error_bytes: int, expected_bytes: int) -> bool:
    """True if an estimate could be so far out. Of a variant with no estimate, anything is."""
    limit = max(_PLAUSIBLE_BYTES, _PLAUSIBLE_SHARE * expected_bytes)
    return not expected_bytes or abs(error_bytes) <= limit


def seen(
    fit: Fit,
    loaded: Loaded,
    measured: Mapping[str, int],
    by_difference: Mapping[str, int],
    earlier: Mapping[str, Correction],
) -> dict[str, Correction]:
    """What a load shows, by device. `by_difference` is the fall in free memory, where it counts."""
    found = {}
    for device in fit.devices:
        name = device.name
        estimate = fit.footprint.get(name, 0) - fit.corrections.get(name, 0)
        held, buffers = by_difference.get(name, measured.get(name, 0)), loaded.buffers.get(name, 0)
        reported = buffers + DRIVER_BYTES[device.kind] if buffers else 0
        if name in by_difference and reported and not plausible(held - reported, reported):
            held = 0
        if device.kind is DeviceKind.CPU or isinstance(device, UnifiedDevice):
            estimate -= fit.deferred_bytes if device.kind is DeviceKind.CPU else 0
            # Untouched pages are not yet resident, so a low measurement is not trusted.
            error = max(held, reported or estimate) - estimate
            cache_error = (loaded.kv_bytes or fit.kv_bytes) - fit.kv_bytes
            if reported - estimate - cache_error > _REPACKED_SHARE * fit.weights_bytes:
                error = cache_error
        elif held or reported:
            error = (held + _GROWTH_BYTES if held else reported) - estimate
        elif fit.offered_bytes is not None and name in measured:
            error = 0  # A server of the user's that leaves this GPU alone.
        else:
            continue
        # Of a variant with no estimate nothing else is known, so two loads that agree are believed.
        last = earlier[name].error_bytes if name in earlier and not estimate else math.inf
        agreed = abs(error - last) <= _AGREEMENT_BYTES
        found[name] = Correction(error, confirmed=agreed or not (held and name in by_difference))
    return found


def load(identity: str) -> dict[str, Correction]:
    """By device. Empty if nothing usable is stored."""
    file = _file(identity)
    try:
        stored = msgspec.json.decode(file.read_bytes(), type=_Stored)
        recent = time.time() - file.stat().st_mtime < _CONFIRMED_SECONDS
    except (OSError, ValueError, msgspec.DecodeError):
        return {}
    errors = stored.error_bytes if 1 <= stored.version <= _VERSION else {}
    return {n: Correction(size, recent and n in stored.confirmed) for n, size in errors.items()}


def save(identity: str, corrections: Mapping[str, Correction]) -> None:
    stored = _Stored(
        _VERSION,
        {name: each.error_bytes for name, each in corrections.items()},
        [name for name, each in corrections.items() if each.confirmed],
    )
    try:
        write_atomically(_file(identity), msgspec.json.encode(stored))
    except OSError as error:
        log.warning("What was measured of memory will be forgotten at exit: %s", error)


def _file(identity: str) -> Path:
    return state_dir() / "memory" / f"{identity}.json"
