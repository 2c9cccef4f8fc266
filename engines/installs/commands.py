"""Finds programs, and runs an installer or compiler so that it cannot outlive this process."""

import logging
import os
import shutil
import signal
import subprocess
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from engines import activity
from engines.errors import EngineError

log = logging.getLogger(__name__)

# Enough for the end of a traceback, or for a compiler's or resolver's complaint.
_KEPT_LINES = 15
# Ninja's compilers are in groups of their own, and it needs a moment after SIGTERM to end them.
_GRACE_SECONDS = 2
# Leads the process group. Its input closes when this process ends, even by SIGKILL.
_TETHER = f"trap '' TERM; read _; kill -s TERM 0; sleep {_GRACE_SECONDS}; kill -s KILL 0"


class CommandFailed(EngineError):
    """The message is the end of the command's output."""


def run(
    command: Sequence[str | Path],
    *,
    env: Mapping[str, str] | None = None,
    consume: Callable[[str], bool] = lambda _: False,
) -> str:
    """Run to the end with `env` added, and return the last of the output. Blocks.

    `consume` sees each line as it comes, and returns True to leave it out of the output.
    """
    log.debug("Running %s", command)
    last_lines: deque[str] = deque(maxlen=_KEPT_LINES)
    with started(command, {**os.environ, **(env or {})}) as child:
        assert child.stdout is not None
        for line in filter(None, map(str.rstrip, child.stdout)):
            if not consume(line):
                log.debug("%s", line)
                last_lines.append(line)
        status = child.wait()
    if status < 0:
        hint = ", as when memory runs out" if status == -signal.SIGKILL else ""
        last_lines.append(f"It was ended by signal {-status}{hint}.")
    output = "\n".join(last_lines)
    if status:
        raise CommandFailed(output or f"It ended with status {status}, and said nothing.")
    return output


@contextmanager
def started(
    command: Sequence[str | Path], env: Mapping[str, str]
) -> Iterator[subprocess.Popen[str]]:
    """A process that ends with the block, or with this one. All that it prints is in `stdout`."""
    with _process_group() as group:
        try:
            child = subprocess.Popen(
                command,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                process_group=group,
            )
        except OSError as error:
            raise CommandFailed(f"{command[0]} cannot be run: {error.strerror}.") from error
        work = activity.current()
        work.watch(child.pid)
        with child:
            try:
                with work.ended_by(partial(_kill_group, group)):
                    yield child
            finally:
                child.terminate()
                with suppress(subprocess.TimeoutExpired):
                    child.wait(_GRACE_SECONDS)
                child.kill()


@contextmanager
def _process_group() -> Iterator[int]:
    with subprocess.Popen(
        ["/bin/sh", "-c", _TETHER],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        process_group=0,
    ) as tether:
        try:
            yield tether.pid
        finally:
            _kill_group(tether.pid)


def _kill_group(group: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)


def which(name: str) -> Path | None:
    """By its path, or on PATH. A link is not resolved: a Python would leave its environment."""
    found = shutil.which(Path(name).expanduser())
    return Path(found).absolute() if found else None
