"""This machine's RAM, within the limits of any control group: a container's, or a service's."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from engines.cgroups import control_groups
from engines.fit import DeviceKind
from gateway.memory.detected import DetectedDevice

# By version: the files that limit, the file that counts, and the page cache in memory.stat.
_V2 = (("memory.max", "memory.high"), "memory.current", ("inactive_file", "active_file"))
_V1 = (
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    ("total_inactive_file", "total_active_file"),
)


def find(root: Path) -> DetectedDevice:
    groups = list(control_groups("memory", root))

    def free_bytes() -> int:
        rooms = [limit - used for limit, used in _limits(groups)]
        return max(0, min([psutil.virtual_memory().available, *rooms]))

    return DetectedDevice(
        kind=DeviceKind.CPU,
        label="RAM",
        total_bytes=min([psutil.virtual_memory().total, *(limit for limit, _ in _limits(groups))]),
        free_bytes=free_bytes,
        held_bytes=_held_bytes,
    )


def _limits(groups: list[Path]) -> Iterator[tuple[int, int]]:
    """Each limit, with what counts against it and could not be reclaimed."""
    for group in groups:
        for limit_files, usage_file, cache_keys in (_V2, _V1):
            for limit_file in limit_files:
                # A group without a limit has no such file, or the word "max" in it.
                with suppress(OSError, ValueError):
                    limit = int((group / limit_file).read_text())
                    words = (group / "memory.stat").read_text().split()
                    stat = dict(zip(words[::2], words[1::2], strict=True))
                    cache = sum(int(stat.get(key, 0)) for key in cache_keys)
                    yield limit, max(0, int((group / usage_file).read_text()) - cache)


def _held_bytes(pids: set[int]) -> int | None:
    total = 0
    for pid in pids:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            # The proportional size counts once what an engine's processes share.
            if sys.platform == "linux":
                total += process.memory_full_info().pss
            else:
                total += process.memory_info().rss
    return total or None
