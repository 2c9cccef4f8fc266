"""The generating thread's loop: it admits jobs, steps the driver, and answers every ticket."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from engines.errors import EngineError, Fault
from engines.messages import Delta, EngineMetrics, Finish
from engines.worker.answer import Answer
from engines.worker.driver import Driver, Job, Step

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Ticket:
    """Unless it is abandoned, its last delivery is a `Finish` or an error."""

    answer: Answer
    deliver: Callable[[Delta | Finish | EngineError], object]
    abandoned: threading.Event = field(default_factory=threading.Event)


class Runner:
    """`run` belongs to the generating thread; the other methods are for any thread."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting: deque[Ticket] = deque()
        self._running: dict[Job, Ticket] = {}
        self.stopping = threading.Event()

    def submit(self, ticket: Ticket) -> None:
        with self._changed:
            if self.stopping.is_set():
                raise Fault("The engine has stopped.")
            self._waiting.append(ticket)
            self._changed.notify()

    def stop(self) -> None:
        with self._changed:
            self.stopping.set()
            self._changed.notify()

    def metrics(self, cache_tokens: int) -> EngineMetrics:
        with self._changed:
            answers = [ticket.answer for ticket in self._running.values()]
            waiting = sum(not ticket.abandoned.is_set() for ticket in self._waiting)
        held = sum(len(answer.job.prompt) + answer.tokens for answer in answers)
        return EngineMetrics(len(answers), waiting, min(held / cache_tokens, 1.0))

    def run(self, driver: Driver) -> None:
        """Serve until stopped. Raises only if the driver is past recovery."""
        try:
            while self._await_work():
                self._drop_abandoned(driver)
                self._admit(driver)
                if self._running:
                    self._step(driver)
        finally:
            self.stop()
            for ticket in (*self._running.values(), *self._waiting):
                ticket.deliver(Fault("The engine stopped before the answer was whole."))
            with self._changed:
                self._running.clear()
                self._waiting.clear()

    def _await_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._running or self._waiting or self.stopping.is_set())
        return not self.stopping.is_set()

    def _drop_abandoned(self, driver: Driver) -> None:
        for job in [job for job, ticket in self._running.items() if ticket.abandoned.is_set()]:
            driver.remove(job)
            self._release(job)

    def _admit(self, driver: Driver) -> None:
        while self._waiting and len(self._running) < driver.slots:
            with self._changed:
                ticket = self._waiting.popleft()
                if ticket.abandoned.is_set():
                    continue
                self._running[job := ticket.answer.job] = ticket
            try:
                driver.add(job)
            except Exception as error:
                log.exception("A job could not begin")
                self._release(job).deliver(Fault(f"The engine could not begin: {error!r}"))

    def _step(self, driver: Driver) -> None:
        try:
            steps = driver.step()
        except Exception as error:
            # The batch is one computation, so no job in it can be trusted. Those that wait can.
            log.exception("A step failed")
            for job in list(self._running):
                self._release(job).deliver(Fault(f"The engine failed: {error!r}"))
            driver.reset()
            return
        for step in steps:
            if step.job in self._running:
                self._report(driver, step)

    def _report(self, driver: Driver, step: Step) -> None:
        ticket = self._running[step.job]
        events: list[Delta | Finish | EngineError] = []
        try:
            events.extend(ticket.answer.read(step))
        except EngineError as error:
            events.append(error)
        except Exception as error:
            log.exception("An answer could not be read")
            events.append(Fault(f"The engine could not read its own answer: {error!r}"))
        if events and not isinstance(events[-1], Delta):
            # The slot is free before anyone hears that the answer is over.
            driver.remove(step.job)
            self._release(step.job)
        for event in events:
            ticket.deliver(event)

    def _release(self, job: Job) -> Ticket:
        with self._changed:
            return self._running.pop(job)
