"""Watches running engines for death, stalls and repeated errors, and polls their own figures."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing, suppress
from time import monotonic

from engines.errors import Fault, Refused, StartFailed
from engines.messages import Generation
from engines.spec import Task
from gateway.config.schema import Config
from gateway.errors import GatewayError
from gateway.runtime.background import Tasks
from gateway.runtime.dispatcher import Dispatcher
from gateway.runtime.journal import Journal
from gateway.runtime.unit import Run, Unit
from gateway.scheduling.effects import Reason, Why
from gateway.scheduling.views import State

FAULTS_BEFORE_A_PROBE = 3
EXCUSED_TIMEOUTS = 5
SIGNALS_SECONDS = 2.0  # llama-server answers between batches, which a long prompt makes slow

_PROBE = Generation("chat", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1})


class Health:
    def __init__(
        self, dispatcher: Dispatcher, journal: Journal, tasks: Tasks, config: Callable[[], Config]
    ) -> None:
        self._dispatcher = dispatcher
        self._scheduler = dispatcher.scheduler
        self._journal = journal
        self._tasks = tasks
        self._config = config
        self._examined: set[Run] = set()

    async def await_death(self, unit: Unit, run: Run) -> None:
        self._lose(unit, run, await run.instance.wait())

    def check_stalls(self) -> None:
        timeout_seconds = self._config().limits.stall_timeout
        cause = f"It produced nothing for over {timeout_seconds:g} s (limits.stall_timeout)."
        for unit, run in self._serving():
            if run.pulse.in_doubt(timeout_seconds):
                self._doubt(unit, run)
            if not (overdue := run.pulse.overdue(timeout_seconds)):
                continue
            # A hung engine may go on showing its last figures, so they excuse only so much.
            believed = not run.pulse.overdue(EXCUSED_TIMEOUTS * timeout_seconds)
            signals = run.signals if believed else None
            busy_elsewhere = signals and signals.running > len(run.pulse.attempts)
            if monotonic() - run.pulse.last_event > timeout_seconds and not busy_elsewhere:
                self._lose(unit, run, cause)
            elif not (signals and signals.waiting):
                # The engine works, and has no queue of its own to explain the silence.
                for attempt in overdue:
                    attempt.interrupt(Fault(cause))

    def note_fault(self, unit: Unit, run: Run) -> None:
        """Errors alone prove nothing, as one bad request may be sent many times. A probe does."""
        run.faults_in_a_row += 1
        if run.faults_in_a_row >= FAULTS_BEFORE_A_PROBE:
            self._doubt(unit, run)

    async def probe(self, unit: Unit, run: Run) -> None:
        """Raise `StartFailed` unless the engine answers a tiny request. A refusal is an answer."""
        try:
            with suppress(Refused):
                async with asyncio.timeout(self._config().limits.stall_timeout):
                    await _ask(unit, run)
        except (Fault, TimeoutError) as error:
            raise StartFailed(f"It failed a test request: {str(error) or 'no answer'}") from error

    async def poll_signals(self) -> None:
        await asyncio.gather(*(self._poll(unit, run) for unit, run in self._serving()))

    async def _poll(self, unit: Unit, run: Run) -> None:
        try:
            async with asyncio.timeout(SIGNALS_SECONDS):
                run.signals = await run.instance.signals()
        except TimeoutError:
            run.signals = None
        if run.signals and unit.run is run:
            run.pulse.withheld(run.signals.withheld)
            self._dispatcher.apply(
                self._scheduler.observe_signals(unit.id, run.signals, monotonic())
            )

    def _doubt(self, unit: Unit, run: Run) -> None:
        if run not in self._examined:
            self._examined.add(run)
            self._tasks.spawn(self._examine(unit, run))

    async def _examine(self, unit: Unit, run: Run) -> None:
        """The probe is timed like any request, so it may wait behind a long prompt."""
        attempt = run.pulse.begin(prompt_tokens=1)
        try:
            with suppress(Refused):
                await attempt.wait(_ask(unit, run))
            run.faults_in_a_row = 0
        except Fault as error:
            self._lose(unit, run, f"It failed a test request: {error}")
        except GatewayError:
            pass  # the server is stopping
        finally:
            run.pulse.end(attempt)
            self._examined.discard(run)

    def _lose(self, unit: Unit, run: Run, cause: str) -> None:
        if run.ending or run.lost.is_set():
            return
        run.cause, run.aboard = cause, len(run.pulse.attempts)
        run.lost.set()
        self._journal.write(unit.changed("died", Reason(Why.FAULT, cause)))
        self._dispatcher.apply(self._scheduler.crashed(unit.id, cause, monotonic()))
        run.pulse.interrupt_all(Fault(cause))

    def _serving(self) -> list[tuple[Unit, Run]]:
        return [
            (unit, unit.run)
            for unit in self._dispatcher.units.values()
            if unit.run and self._scheduler.state(unit.id) in (State.READY, State.DRAINING)
        ]


async def _ask(unit: Unit, run: Run) -> None:
    match unit.blueprint.task:
        case Task.EMBEDDING:
            await run.instance.embed(["Hi"])
        case Task.RERANK:
            await run.instance.rerank("Hi", ["Hi"])
        case Task.CHAT:
            async with aclosing(run.instance.generate(_PROBE)) as events:
                async for _ in events:
                    pass
