"""The CPU time and memory of a process and its descendants."""

import contextlib
import re
import sys
import time
from pathlib import Path

import psutil


def process_tree(pid: int) -> list[psutil.Process]:
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


def cpu_seconds(pid: int) -> float:
    """CPU time of every thread of the process and of its descendants."""
    total = 0.0
    for process in process_tree(pid):
        with contextlib.suppress(psutil.NoSuchProcess, OSError):
            times = process.cpu_times()
            total += times.children_user + times.children_system
            if sys.platform == "linux":
                # The id that clock_getcpuclockid(3) gives: nanoseconds, not 10 ms ticks.
                total += time.clock_gettime((~process.pid << 3) | 2)
            else:
                total += times.user + times.system
    return total


def rss_mb(pid: int) -> float:
    total = 0
    for process in process_tree(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return round(total / 1e6, 1)


def peak_mb(pid: int) -> float:
    """The most that each process has held, added up. Linux only."""
    statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in process_tree(pid))
    return sum(int(re.search(r"VmHWM:\s*(\d+)", text)[1]) for text in statuses) * 1024 / 1e6
