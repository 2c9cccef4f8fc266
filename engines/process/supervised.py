"""One engine process, as the gateway holds it. `warden.py` is the other end."""

import asyncio
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from engines import activity
from engines.errors import Shortage, StartFailed
from engines.fit import Device, DeviceKind
from engines.own_trouble import despite_shortage
from engines.process.output import Output

_WARDEN = Path(__file__).with_name("warden.py")
_WARDEN_NEEDS = ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "LANG", "LC_ALL", "LC_CTYPE")
_FINAL_OUTPUT_SECONDS = 0.25  # It is in the pipe already, but a child may hold that open.
_DRAIN_SECONDS = 2.0  # On macOS, a process that left the group may hold it for ever.

# Credentials, and what systemd meant for the gateway alone. A variant's `env` can pass any on.
_PRIVATE = re.compile(
    r"(^|_)((API)?KEYS?|TOKEN|SECRET|PASSWORD)(_|$)|^(NOTIFY_SOCKET$|WATCHDOG_|LISTEN_)", re.I
)
_NO_STATISTICS = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
}


class Process:
    """A program in a process group of its own, which ends with its children and with us."""

    pid: int | None = None
    status: int | None = None
    """Once it has ended: its exit status, or minus the signal that ended it."""

    def __init__(self, argv: Sequence[str], log_file: Path, folder: Path | None) -> None:
        self.name = Path(argv[0]).name
        self.output = Output(log_file)
        self._folder = folder
        self._error: str | None = None
        self._running, self._ended = asyncio.Event(), asyncio.Event()
        self._lifeline, theirs = socket.socketpair()
        self._lifeline.setblocking(False)
        with theirs:
            try:
                self._warden = subprocess.Popen(
                    [sys.executable, "-I", "-S", str(_WARDEN)],
                    stdin=theirs.fileno(),
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    env={name: os.environ[name] for name in _WARDEN_NEEDS if name in os.environ},
                    start_new_session=True,  # Ctrl-C is for the gateway, which drains first.
                )
            except OSError:
                self._lifeline.close()
                raise
        self._drain = threading.Thread(
            target=self.output.drain, args=[self._warden.stdout], name=self.name, daemon=True
        )
        self._drain.start()
        self._watch = asyncio.create_task(self._follow())

    @classmethod
    async def spawn(
        cls,
        argv: Sequence[str],
        *,
        env: Mapping[str, str],
        log_file: Path,
        folder: Path | None = None,
    ) -> Self:
        """Run `argv` in exactly `env`, or raise `StartFailed`. `folder` is deleted when it ends."""

        async def begin() -> Self:
            return cls(argv, log_file, folder)

        try:
            process: Self = await despite_shortage(begin)
        except (OSError, Shortage) as error:
            if folder:
                shutil.rmtree(folder, ignore_errors=True)
            cause = f"{error.strerror}." if isinstance(error, OSError) else error
            raise StartFailed(f"Cannot run {argv[0]}: {cause}") from error
        command = {"argv": list(argv), "env": dict(env), "folder": folder and str(folder)}
        try:
            with suppress(OSError):  # A warden that is dead already is reported below.
                line = json.dumps(command).encode() + b"\n"
                await asyncio.get_running_loop().sock_sendall(process._lifeline, line)
            await process._running.wait()
            if process.pid is None:
                cause = process._error or process.output.cause()
                raise StartFailed(f"Cannot run {argv[0]}: {cause}. Check its name and permissions.")
        except BaseException:
            await process.stop()
            raise
        activity.current().watch(process.pid, lambda: process.output.lines)
        return process

    @property
    def ended(self) -> bool:
        return self._ended.is_set()

    async def wait(self) -> str:
        """Return how it ended. Its children may take until `stop` returns."""
        await self._ended.wait()
        await asyncio.wait([self._watch], timeout=_FINAL_OUTPUT_SECONDS)
        if self.status is None:
            return f"{self.name} was ended, because its supervising process died"
        if self.status < 0:
            ending = f"{self.name} was ended by signal {-self.status}"
            ending += f" ({signal.strsignal(-self.status)})"
        else:
            ending = f"{self.name} exited with status {self.status}"
        cause = self.output.cause()
        return f"{ending}: {cause}" if cause else ending

    async def stop(self) -> None:
        """SIGTERM, then SIGKILL. Runs to its end even if the caller is cancelled."""
        with suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)
        await asyncio.shield(self._watch)

    async def _follow(self) -> None:
        loop = asyncio.get_running_loop()
        unread = b""
        with self._lifeline, suppress(ConnectionError):
            while data := await loop.sock_recv(self._lifeline, 4096):
                *lines, unread = (unread + data).split(b"\n")
                for line in lines:
                    self._handle(json.loads(line))
        await _until(lambda: self._warden.poll() is not None)
        if self._warden.returncode != 0:
            self._clear_up()
        deadline = loop.time() + _DRAIN_SECONDS
        await _until(lambda: not self._drain.is_alive() or loop.time() > deadline)
        self._running.set()
        self._ended.set()

    def _handle(self, report: dict[str, Any]) -> None:
        self._error, self.status = report.get("error"), report.get("status")
        if "pid" in report:
            self.pid = report["pid"]
            self._running.set()
        if "status" in report:
            self._ended.set()

    def _clear_up(self) -> None:
        """Do the work of a warden that was itself killed."""
        if self.pid is not None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)


async def _until(condition: Callable[[], bool]) -> None:
    """Poll for something imminent. Waiting in a thread could queue behind downloads."""
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.005)


def inherited_variables(withheld: Collection[str] = ()) -> dict[str, str]:
    """The gateway's environment without its secrets, and without the variables named."""
    variables = {
        name: value
        for name, value in os.environ.items()
        if name not in withheld and not _PRIVATE.search(name)
    }
    # Python buffers what it writes to a pipe, and a killed engine's last words would be lost.
    return variables | _NO_STATISTICS | {"PYTHONUNBUFFERED": "1"}


def device_variables(devices: Sequence[Device]) -> dict[str, str]:
    """What confines an engine to these devices, and numbers them in this order."""
    if not devices:
        return {}
    if all(device.kind is DeviceKind.CPU for device in devices):
        return {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    variables = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    selectors = [device.selector for device in devices if device.selector is not None]
    # A declared device not named `gpuN` has no selector; across nodes, Ray hands out the GPUs.
    if len(selectors) == len(devices) and len({device.node for device in devices}) == 1:
        vendor = "HIP" if devices[0].kind is DeviceKind.ROCM else "CUDA"
        variables[f"{vendor}_VISIBLE_DEVICES"] = ",".join(selectors)
    return variables
