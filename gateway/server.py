"""The gateway as a process: it listens, reloads on SIGHUP, and drains on SIGTERM."""

import asyncio
import gc
import logging
import signal
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext, suppress

import uvicorn
from sse_starlette.sse import AppStatus

from engines.progress import Progress
from gateway import systemd
from gateway.api.app import create_app
from gateway.api.defaults import with_checked_defaults
from gateway.api.guards import check_bind
from gateway.api.protocol import protocol
from gateway.cluster import backend_for
from gateway.config.schema import Config
from gateway.errors import GatewayError
from gateway.listener import BACKLOG, listen, url_of
from gateway.runtime.runtime import Runtime
from gateway.runtime.tasks import Tasks
from gateway.telemetry import logs

log = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 75  # longer than nginx and the SDKs keep a connection, so they close first
ABORT_GRACE_SECONDS = 2.0  # for the errors of aborted requests to reach their clients
# The default of 700 new objects is a handful of requests in flight, which the collector would
# search again and again. Older generations are collected about as often as by default.
GC_THRESHOLDS = (10_000, 2, 2)
# After each system call, the loop waits this long for a busy thread's GIL. The default is 5 ms,
# which would pause 64 streams for over half a second while a grammar compiles.
SWITCH_SECONDS = 0.0002


class _Uvicorn(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # `GatewayServer` takes them


class GatewayServer:
    def __init__(
        self,
        config: Config,
        reread: Callable[[], Config] | None,
        progress: Progress,
        *,
        preload_best: bool,
    ) -> None:
        check_bind(config.server)
        _configure_logs(config)
        config = with_checked_defaults(config)
        self._initial_config = config
        self._reread = reread
        self._tasks = Tasks()
        backend = backend_for(config, progress)
        self._runtime = Runtime(
            config, reread=reread and self._read_again, backend=backend, preload_best=preload_best
        )
        self._runtime.events.subscribe(logs.log_event)
        self._runtime.on_reload.append(_configure_logs)
        self._http = _Uvicorn(
            uvicorn.Config(
                create_app(self._runtime),
                http=protocol(lambda: self._runtime.config),
                interface="asgi3",
                ws="none",
                lifespan="off",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                backlog=BACKLOG,
                timeout_keep_alive=KEEP_ALIVE_SECONDS,
            )
        )
        self._stop_now = asyncio.Event()

    async def run(self, on_ready: Callable[[Runtime, str], None]) -> None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._stop)
        loop.add_signal_handler(signal.SIGINT, self._stop)
        loop.add_signal_handler(signal.SIGHUP, lambda: self._tasks.spawn(self._reload()))
        settings = self._initial_config.server
        with closing(listen(settings.host, settings.port)) as listener:
            async with self._runtime:
                gc.freeze()  # what start-up made is never searched again
                gc.set_threshold(*GC_THRESHOLDS)
                sys.setswitchinterval(SWITCH_SECONDS)
                log.info("Listening on %s", url_of(listener))
                systemd.notify("READY=1")
                if seconds := systemd.watchdog_seconds():
                    self._tasks.every(seconds, lambda: systemd.notify("WATCHDOG=1"))
                self._tasks.spawn(self._when_ready(on_ready, url_of(listener)))
                await self._http.serve([listener])
        await self._tasks.cancel()

    async def _when_ready(self, then: Callable[[Runtime, str], None], url: str) -> None:
        while not self._runtime.ready:  # noqa: ASYNC110 (there is no event to wait for)
            await asyncio.sleep(0.1)
        then(self._runtime, url)

    def _stop(self) -> None:
        if self._http.should_exit:
            self._stop_now.set()
            return
        self._http.should_exit = AppStatus.should_exit = True  # the second ends /admin/events
        systemd.notify("STOPPING=1")
        self._tasks.spawn(self._drain())

    async def _drain(self) -> None:
        """uvicorn has stopped accepting, and waits for requests. This bounds the wait."""
        seconds = self._runtime.config.limits.drain_timeout
        log.info("Stopping. Requests have %g s to finish; a second signal ends them now.", seconds)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._stop_now.wait(), seconds)
        self._runtime.abort()
        await asyncio.sleep(ABORT_GRACE_SECONDS)
        self._http.force_exit = True
        for connection in list(self._http.server_state.connections):
            connection.transport.abort()

    async def _reload(self) -> None:
        if self._http.should_exit:
            return
        systemd.notify("RELOADING=1")
        with suppress(GatewayError):  # the runtime has logged it
            await self._runtime.reload()
        systemd.notify("READY=1")

    def _read_again(self) -> Config:
        """A reload cannot change the socket or the cluster, so their old settings are kept."""
        assert self._reread is not None
        old, new = self._initial_config, with_checked_defaults(self._reread())
        bound = {"host": old.server.host, "port": old.server.port}
        server = new.server.model_copy(update=bound)
        check_bind(server)
        if server != new.server or old.cluster != new.cluster:
            log.warning("A change to server.host, server.port or cluster needs a restart.")
        return new.model_copy(update={"server": server, "cluster": old.cluster})


def _configure_logs(config: Config) -> None:
    logs.configure(config.server.log_level, config.server.log_format)
