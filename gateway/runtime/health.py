"""Watches running engines for crashes, stalls and repeated errors, and polls their metrics."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from time import monotonic
from typing import Any, TypeAlias

import psutil

from engines.errors import Fault, Outage, Shortage, StartFailed
from engines.fit import DeviceKind
from engines.own_trouble import Pulse, fair_timeout
from gateway.config.schema import Config
from gateway.errors import GatewayError
from gateway.runtime.dispatcher import Dispatcher
from gateway.runtime.events import EventBus
from gateway.runtime.replica import EngineRun, Replica
from gateway.runtime.stalls import SLOWEST_GPU_SPEED
from gateway.runtime.tasks import Tasks, in_thread
from gateway.scheduling.types import Reason, State, Why

Check: TypeAlias = Callable[[Replica, EngineRun], Coroutine[Any, Any, None]]

FAULTS_BEFORE_A_PROBE = 3
TRUSTED_TIMEOUTS = 5
LOOKS = 4  # A timeout in quarters: one of silence, and three in which to look for signs of life.
SHORTEST_LOOK = 0.5  # seconds; the kernel counts CPU time in hundredths
BUSY_CORES = 0.05  # An idle engine uses less in answering polls.


class HealthMonitor:
    def __init__(
        self, dispatcher: Dispatcher, events: EventBus, tasks: Tasks, config: Callable[[], Config]
    ) -> None:
        self._dispatcher = dispatcher
        self._scheduler = dispatcher.scheduler
        self._events = events
        self._tasks = tasks
        self._config = config
        self._under_way: set[tuple[Check, EngineRun]] = set()
        self._pulse = Pulse()

    async def watch_exit(self, replica: Replica, run: EngineRun) -> None:
        self._mark_lost(replica, run, await run.instance.wait())

    def check_stalls(self) -> None:
        timeout_seconds = self._config().limits.stall_timeout
        cause = f"It made no progress for over {timeout_seconds:g} s (limits.stall_timeout)."
        lost_seconds = self._pulse.lost_seconds()
        for replica, run in self._serving():
            stalls = run.stalls
            stalls.excuse(lost_seconds)
            if stalls.needs_probe(timeout_seconds):
                self._suspect(replica, run)
            if not stalls.watches:
                continue
            if _is_wholly_on_gpus(replica, run):
                stalls.slowest_speed = SLOWEST_GPU_SPEED
            if stalls.silent_seconds() > timeout_seconds / LOOKS:
                self._once(self._examine, replica, run)
            # A hung engine may keep reporting its last metrics, so they are trusted only so long.
            trusted = not stalls.overdue(TRUSTED_TIMEOUTS * timeout_seconds)
            metrics = run.metrics if trusted else None
            busy_elsewhere = metrics and metrics.running > len(stalls.watches)
            if stalls.has_stalled(timeout_seconds) and (stalls.counts_steps or not busy_elsewhere):
                self._mark_lost(replica, run, cause)
            elif not (metrics and metrics.waiting):
                # The engine works, and has no queue of its own to explain the silence.
                for watch in stalls.overdue(timeout_seconds):
                    watch.interrupt(Outage(cause))

    def note_fault(self, replica: Replica, run: EngineRun) -> None:
        """Repeated errors may come from one bad request, so they only trigger a probe."""
        run.faults_in_a_row += 1
        if run.faults_in_a_row >= FAULTS_BEFORE_A_PROBE:
            self._suspect(replica, run)

    async def probe(self, replica: Replica, run: EngineRun) -> None:
        """Raise `StartFailed` unless the engine answers a tiny request. A refusal counts."""
        try:
            async with fair_timeout(self._config().limits.stall_timeout):
                await run.instance.try_out(replica.resolved.task)
        except (Fault, TimeoutError) as error:
            raise StartFailed(f"It failed a test request: {str(error) or 'no answer'}") from error

    def poll_metrics(self) -> None:
        for replica, run in self._serving():
            if not self._once(self._poll, replica, run):
                run.metrics = None  # The last figures are stale, and the next are still awaited.

    async def _poll(self, replica: Replica, run: EngineRun) -> None:
        """Some builds of llama-server answer only between steps, so the answer is waited for."""
        run.metrics = await run.instance.metrics()
        if run.metrics and replica.run is run and self._is_serving(replica):
            run.stalls.observe(run.metrics)
            self._dispatcher.apply(
                self._scheduler.observe_metrics(replica.id, run.metrics, monotonic())
            )

    async def _examine(self, replica: Replica, run: EngineRun) -> None:
        """A prompt excuses a silence only while the engine shows signs of life."""
        timeout_seconds, since = self._config().limits.stall_timeout, run.stalls.last_event
        for _ in range(LOOKS - 1):
            alive = await _shows_life(replica, run, max(timeout_seconds / LOOKS, SHORTEST_LOOK))
            if alive or run.stalls.last_event != since or not run.stalls.silent_seconds():
                return
        cause = f"It showed no sign of life for {timeout_seconds:g} s (limits.stall_timeout)."
        self._mark_lost(replica, run, cause)

    def _suspect(self, replica: Replica, run: EngineRun) -> None:
        self._once(self._probe_suspect, replica, run)

    def _once(self, check: Check, replica: Replica, run: EngineRun) -> bool:
        """Begin a check in the background. False if this engine's last one has not ended."""
        if (key := (check, run)) in self._under_way:
            return False
        self._under_way.add(key)
        task = self._tasks.spawn(check(replica, run))
        task.add_done_callback(lambda _: self._under_way.discard(key))
        return True

    async def _probe_suspect(self, replica: Replica, run: EngineRun) -> None:
        """The probe is timed like any request, so it may wait behind a long prompt."""
        watch = run.stalls.begin(prompt_tokens=1)
        try:
            await watch.wait(run.instance.try_out(replica.resolved.task))
            run.faults_in_a_row = 0
        except (Shortage, GatewayError):
            pass  # The gateway could not ask, or is stopping.
        except Fault as error:
            self._mark_lost(replica, run, f"It failed a test request: {error.for_log}")
        finally:
            run.stalls.end(watch)

    def _mark_lost(self, replica: Replica, run: EngineRun, cause: str) -> None:
        if run.ending or run.lost.is_set():
            return
        run.cause, run.running_at_loss = cause, len(run.stalls.watches)
        run.lost.set()
        self._events.publish(replica.changed("died", Reason(Why.FAULT, cause)))
        self._dispatcher.apply(self._scheduler.crashed(replica.id, cause, monotonic()))
        run.stalls.interrupt_all(Outage(cause))

    def _is_serving(self, replica: Replica) -> bool:
        return self._scheduler.state(replica.id) in (State.READY, State.DRAINING)

    def _serving(self) -> list[tuple[Replica, EngineRun]]:
        return [
            (replica, replica.run)
            for replica in self._dispatcher.replicas.values()
            if replica.run and self._is_serving(replica)
        ]


async def _shows_life(replica: Replica, run: EngineRun, seconds: float) -> bool:
    """Watch it for this long. Life is not progress: a thread that waits for a stuck GPU spins."""
    try:
        before, look = await _cpu_seconds(run), asyncio.get_running_loop().time() + seconds
        answers = False
        with suppress(TimeoutError):
            async with fair_timeout(seconds):
                # Its HTTP server has threads of its own, and answers for an engine that is stuck.
                must_compute = run.stalls.counts_steps and _is_wholly_on_the_cpu(replica, run)
                answers = not must_compute and await run.instance.answers()
        await asyncio.sleep(look - asyncio.get_running_loop().time())
        return answers or abs(await _cpu_seconds(run) - before) >= BUSY_CORES * seconds
    except (OSError, MemoryError, RuntimeError, Shortage):
        return True  # The gateway lacks a file, memory or a thread with which to look.


async def _cpu_seconds(run: EngineRun) -> float:
    """What its processes have used, if they are on this machine."""

    def of_tree(pid: int) -> float:
        seconds = 0.0
        with suppress(psutil.Error):
            root = psutil.Process(pid)
            for process in (root, *root.children(recursive=True)):
                with suppress(psutil.Error):
                    seconds += sum(process.cpu_times()[:4])  # with its children that have ended
        return seconds

    pid = _local_pid(run)
    return await in_thread(of_tree, pid) if pid else 0.0


def _local_pid(run: EngineRun) -> int | None:
    return None if any(device.node for device in run.fit.devices) else run.instance.pid


def _device_kinds(replica: Replica, run: EngineRun) -> set[DeviceKind]:
    """Where it computes. That is not known of a `command`, which may only start a container."""
    placed_by_us = replica.resolved.engine.traits.formats
    return {device.kind for device in run.fit.devices} if placed_by_us else set()


def _is_wholly_on_the_cpu(replica: Replica, run: EngineRun) -> bool:
    return _device_kinds(replica, run) == {DeviceKind.CPU} and _local_pid(run) is not None


def _is_wholly_on_gpus(replica: Replica, run: EngineRun) -> bool:
    kinds = _device_kinds(replica, run)
    return bool(kinds) and DeviceKind.CPU not in kinds and not run.spilled_bytes
