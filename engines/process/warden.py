"""The parent of one engine. It ends the engine and its descendants when the gateway goes.

A gateway that gets SIGKILL runs no code, but the kernel closes its sockets. So the warden's
standard input is a socket to the gateway, and the engine is stopped when that closes.

It runs as a script, without site-packages, and so imports only the standard library.
It reads one JSON line, `{argv, env, folder}`, and writes `{pid}` or `{error}`, then `{status}`.
"""

import ctypes
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

GRACE_SECONDS = 3.0  # Engines are drained before they are stopped; this is only to tidy up.
KILL_SECONDS = 60.0  # A process that is stuck in a driver may never die.
LIFELINE = 0
PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36  # <linux/prctl.h>


def main() -> None:
    line = sys.stdin.readline()
    if not line.endswith("\n"):
        return
    command = json.loads(line)
    try:
        report(status=supervise(command["argv"], command["env"]))
    except (OSError, ValueError) as error:
        report(error=getattr(error, "strerror", None) or str(error))
    finally:
        if command["folder"]:
            shutil.rmtree(command["folder"], ignore_errors=True)


def supervise(argv: list[str], env: dict[str, str]) -> int:
    signals = signal_pipe(signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
    # Orphans come to the warden, so that even one that left the process group can be found.
    prctl(PR_SET_CHILD_SUBREAPER, 1)
    engine = subprocess.Popen(
        argv,
        env=env,
        stdin=subprocess.DEVNULL,
        process_group=0,
        preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGKILL),
    )
    report(pid=engine.pid)
    while engine.returncode is None:
        ready, _, _ = select.select([LIFELINE, signals], [], [])
        if LIFELINE in ready or set(os.read(signals, 512)) != {signal.SIGCHLD}:
            break
        reap(engine)
    else:
        report(status=engine.returncode)  # At once, so that its requests can go elsewhere.
    # Even orphans are asked first: vLLM's would leave their shared memory behind.
    ask_to_end(engine)
    signal_group(engine.pid, signal.SIGKILL)
    deadline = time.monotonic() + KILL_SECONDS
    while reap(engine) and time.monotonic() < deadline:
        for child in children():
            with suppress(ProcessLookupError, PermissionError):
                os.kill(child, signal.SIGKILL)
        time.sleep(0.01)
    return -signal.SIGKILL if engine.returncode is None else engine.returncode


def ask_to_end(engine: "subprocess.Popen[bytes]") -> None:
    signal_group(engine.pid, signal.SIGTERM)
    deadline = time.monotonic() + GRACE_SECONDS
    while signal_group(engine.pid, 0) and time.monotonic() < deadline:
        time.sleep(0.01)
        reap(engine)


def reap(engine: "subprocess.Popen[bytes]") -> bool:
    """Collect the children that have ended, and say whether any are left."""
    while True:
        try:
            pid, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return False
        if pid == 0:
            return True
        if pid == engine.pid:
            engine.returncode = os.waitstatus_to_exitcode(status)


def children() -> list[int]:
    """Empty without /proc, where there are no adopted orphans either."""
    found = []
    for stat in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):
            parent = (stat / "stat").read_bytes().rpartition(b")")[2].split()[1]
            if int(parent) == os.getpid():
                found.append(int(stat.name))
    return found


def signal_group(group: int, number: int) -> bool:
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):  # macOS gives the second for a group of zombies
        return False
    return True


def signal_pipe(*numbers: int) -> int:
    """A descriptor from which the number of each of these signals can be read as it arrives."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    for number in numbers:
        signal.signal(number, lambda *_: None)
    return reading


def prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def report(**facts: object) -> None:
    with suppress(OSError):  # The gateway may be dead.
        os.write(LIFELINE, json.dumps(facts).encode() + b"\n")


if __name__ == "__main__":
    main()
