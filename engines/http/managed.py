"""A server that the gateway starts, and that only the gateway can reach."""

import asyncio
import logging
import os
import signal
import socket
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from engines.base import Launch
from engines.errors import Fault, OutOfMemory, Refused, StartFailed, Unexplained
from engines.http.client import Endpoint, HttpClient
from engines.own_trouble import fair_timeout
from engines.process import Process, device_variables, inherited_variables

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_STOP_SECONDS = 30.0  # `docker stop` gives a container ten, and then kills it.
_SOCKET_PARENT_BYTES = 70  # A socket's whole path must fit in 104 bytes on macOS, 108 on Linux.


@dataclass
class ManagedServer:
    client: HttpClient
    process: Process
    ask_to_stop: Callable[[], Awaitable[None]] | None = None

    @property
    def pid(self) -> int | None:
        return self.process.pid

    async def wait(self) -> str:
        return await self.process.wait()

    async def stop(self) -> None:
        try:
            await self.client.close()
            ask, self.ask_to_stop = self.ask_to_stop, None
            if ask:
                await ask()
        finally:
            await self.process.stop()


@asynccontextmanager
async def launched(
    launch: Launch,
    argv: Sequence[str],
    *,
    env: Mapping[str, str] | None = None,
    api_key: str | None = None,
    ready_path: str = "models",
) -> AsyncIterator[ManagedServer]:
    """Run `argv`, with `{socket}` or `{port}` filled in, and enter once `ready_path` gives 200.

    The server stays up after the block, unless the block fails. Its environment is the gateway's
    without secrets, then the choice of devices, then `env`, then the variant's own.
    """
    server = await _spawn(launch, argv, {**(env or {}), **launch.spec.env}, api_key)
    try:
        await _until_ready(server, launch, ready_path)
        yield server
    except BaseException as error:
        await server.stop()
        if isinstance(error, Fault | Refused):
            raise StartFailed(f"{error} See {launch.log_file}.") from error
        raise
    server.process.output.begin_serving()


async def _spawn(
    launch: Launch, argv: Sequence[str], env: Mapping[str, str], api_key: str | None
) -> ManagedServer:
    if any("{socket}" in text for text in (*argv, *env.values())):
        folder = _private_folder()
        endpoint = Endpoint("http://localhost/v1", folder / "engine.sock", api_key)
        blank = ("{socket}", str(endpoint.socket))
    else:
        folder, port = None, _free_port()
        endpoint = Endpoint(f"http://127.0.0.1:{port}/v1", None, api_key)
        blank = ("{port}", str(port))
    variables = (
        inherited_variables(launch.withheld)
        | device_variables(launch.fit.devices)
        | {name: value.replace(*blank) for name, value in env.items()}
    )
    argv = [word.replace(*blank) for word in argv]
    process = await Process.spawn(argv, env=variables, log_file=launch.log_file, folder=folder)
    stop = [w.replace(*blank).replace("{pid}", str(process.pid)) for w in launch.spec.stop_command]
    ask_to_stop = partial(_run_stop_command, stop, variables) if stop else None
    return ManagedServer(HttpClient(endpoint), process, ask_to_stop)


async def _run_stop_command(argv: Sequence[str], env: Mapping[str, str]) -> None:
    """Whatever comes of it, the server's own process is ended next."""
    try:
        process = await Process.spawn(argv, env=env, log_file=Path(os.devnull))
    except StartFailed as error:
        log.warning("A `stop_command` failed. %s", error)
        return
    try:
        ending = await asyncio.wait_for(process.wait(), _STOP_SECONDS)
        if process.status:
            log.warning("A `stop_command` failed: %s", ending)
    except TimeoutError:
        log.warning("A `stop_command` had not ended after %g s.", _STOP_SECONDS)
    finally:
        await process.stop()


async def _until_ready(server: ManagedServer, launch: Launch, path: str) -> None:
    process, last = server.process, "no answer"
    try:
        async with fair_timeout(launch.timeout_seconds):
            while not process.ended:
                with suppress(Fault):
                    status, _ = await server.client.get(path)
                    if status == 200:
                        return
                    if status in (401, 403):
                        raise StartFailed(
                            f"{process.name} answers {status}: it wants a key. Give it as the "
                            "variant's `api_key`, or start the server without one."
                        )
                    last = f"status {status}"
                await asyncio.sleep(_POLL_SECONDS)
    except TimeoutError:
        raise StartFailed(
            f"{process.name} was not ready after {launch.timeout_seconds:g} s ({last} from "
            f"{server.client.address}). See {launch.log_file}, or raise limits.start_timeout."
        ) from None
    message = f"{(await process.wait()).rstrip('.')}. Its log is {launch.log_file}."
    # A SIGKILL that we did not send is how the kernel ends a process when RAM runs out.
    if process.status == -signal.SIGKILL or process.output.ran_out_of_memory():
        raise OutOfMemory(message)
    silent = (process.status or 0) > 0 and not process.output.errors()
    raise (Unexplained if silent else StartFailed)(message)


def _private_folder() -> Path:
    """A new folder of mode 0700."""
    try:
        parent = tempfile.gettempdir()
        if len(os.fsencode(parent)) > _SOCKET_PARENT_BYTES:
            parent = "/tmp"
        return Path(tempfile.mkdtemp(prefix="gearshift-", dir=parent))
    except OSError as error:
        raise StartFailed(
            f"Cannot make a folder for a socket: {error}. Free some space, or set TMPDIR."
        ) from error


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
