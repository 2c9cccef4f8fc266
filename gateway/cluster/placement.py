"""What a node is called, and which nodes a replica is likely to be placed on. Needs no Ray."""

import itertools
import re
from collections.abc import Collection, Mapping

from engines.fit import Fit
from gateway.memory.variant import ResolvedVariant
from gateway.scheduling.types import MemoryReading

_RESERVED = "local"  # what `ps` and the metrics call the gateway's own machine


def name_for(preferred: str, in_use: Collection[str]) -> str:
    """The first free one of NAME, NAME-2, ..., so a node that returns gets its old name back."""
    stem = re.sub(r"[^a-z0-9._-]+", "-", preferred.lower()).strip("-") or "node"
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in in_use and name != _RESERVED)


def likely_nodes(
    resolved: ResolvedVariant, replica: int, readings: Mapping[str, MemoryReading]
) -> set[str]:
    """Where to download weights: the best place for replica 0, the next best for 1, and so on.

    A wrong guess costs only time, since a start fetches what is missing.
    """
    empty = {name: reading.capacity_bytes for name, reading in readings.items()}
    free = {
        name: size if (left := readings[name].free_bytes) is None else min(size, left)
        for name, size in empty.items()
    }
    nodes: set[str] = set()
    for _ in range(replica + 1):
        fit = resolved.fit(free)
        if not isinstance(fit, Fit) or fit.spilled_bytes:
            fit = resolved.fit(empty)
        if not isinstance(fit, Fit):
            break
        nodes = {device.node for device in fit.devices} or {""}
        for device in fit.devices:
            del free[device.name], empty[device.name]
    return nodes
