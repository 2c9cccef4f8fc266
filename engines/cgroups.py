"""The limits that a container or a service manager sets, through Linux's control groups."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def control_groups(controller: str, root: Path = Path("/")) -> Iterator[Path]:
    """This process's group and all above it, since any of them may set the limit."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount = root / "sys/fs/cgroup" / (controller if controllers else "")
                group = Path(path.lstrip("/"))
                yield from (mount / part for part in (group, *group.parents))


def usable_cpus(root: Path = Path("/")) -> int:
    """How many threads can run at once, without being throttled."""
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(1, min([allowed, *_quotas(root)]))


def core_limit(root: Path = Path("/")) -> int | None:
    """The physical cores that this process may keep busy, or `None` if it may have them all."""
    cores = {
        int(file.parents[1].name.removeprefix("cpu")): file.read_text()
        for file in root.glob("sys/devices/system/cpu/cpu[0-9]*/topology/thread_siblings_list")
    }
    if sys.platform != "linux" or not cores:
        return None
    allowed = {cores.get(cpu, cpu) for cpu in os.sched_getaffinity(0)}
    limit = min(len(allowed), usable_cpus(root))
    return limit if limit < len(set(cores.values())) else None


def _quotas(root: Path) -> Iterator[int]:
    for group in control_groups("cpu", root):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            # A group without a quota has no such file, or "max" or -1 in it.
            with suppress(OSError, ValueError):
                words = " ".join((group / name).read_text() for name in files).split()
                quota, period = map(int, words)
                if quota > 0:
                    yield quota // period
