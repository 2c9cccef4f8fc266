"""Where to download a variant's weights, which is decided before where it runs."""

from collections.abc import Mapping

from engines.fit import Fit
from gateway.memory.variant import ResolvedVariant
from gateway.scheduling.types import MemoryReading


def likely_nodes(
    resolved: ResolvedVariant, replica: int, readings: Mapping[str, MemoryReading]
) -> set[str]:
    """Those of the best place for the first copy, of the next best for the second, and so on.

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
