"""Makes the tuned build with the CPU time that nothing else wants, in a process of its own."""

import os
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psutil

from engines.errors import Unavailable
from engines.installs import native
from engines.progress import Progress


def build() -> None:
    """Blocks, and raises `Unavailable`. The build ends with this process, and resumes next time."""
    with subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        start_new_session=True,
    ) as child:
        assert child.stdout is not None
        complaint = child.stdout.read().strip()
        if status := child.wait():
            raise Unavailable(complaint or f"The build ended with status {status}.")


def _give_way() -> None:
    """The compilers inherit all of this."""
    # A sandbox may forbid any of these. Where Linux shares the CPU out by session, a process's own
    # priority counts only within its session, and engines have theirs.
    for file, value in (("autogroup", "19"), ("oom_score_adj", "1000")):
        with suppress(OSError):
            Path("/proc/self", file).write_text(value)
    os.nice(19)
    if sys.platform == "linux":
        with suppress(OSError, psutil.Error):
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
            psutil.Process().ionice(psutil.IOPRIO_CLASS_IDLE)


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    _give_way()
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        native.build(Progress())
    except Unavailable as error:
        sys.exit(str(error))
