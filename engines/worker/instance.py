"""A driver as an `Instance`: a thread runs the batch, and the event loop never blocks."""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Self, TypeAlias, TypeVar

from engines.base import Instance, Loaded
from engines.errors import EngineError, Fault
from engines.messages import Delta, EngineMetrics, Finish, Generation, Tokenization, Tokens
from engines.redaction import redacted
from engines.worker.driver import Driver, GenerationJob, Step
from engines.worker.inputs import InputProcessor
from engines.worker.outputs import OutputProcessor
from engines.worker.template import CHATML, Template

log = logging.getLogger(__name__)

_NO_TEMPLATE = "The weights have no chat template, so ChatML is used. Set `chat_template`."

T = TypeVar("T")
Load: TypeAlias = Callable[[threading.Event], Driver]
"""Makes a driver. It may give up early once the event is set."""


class DriverInstance(Instance):
    """One thread loads, generates and frees, since CUDA libraries keep their state by thread.

    A second one renders and tokenises, so that a long prompt holds up no running answer.
    """

    _inputs: InputProcessor
    _cache_tokens: int

    def __init__(self) -> None:
        self._batch = BatchLoop()
        self._tokenizer_thread = ThreadPoolExecutor(1, thread_name_prefix="prompts")
        self._ready: Future[None] = Future()
        self._ended: Future[str] = Future()
        for future in (self._ready, self._ended):
            future.set_running_or_notify_cancel()  # So that a waiter who gives up cannot cancel it.

    @classmethod
    async def start(cls, load: Load, template: str | None) -> Self:
        """Raises whatever `load` does. Failed or cancelled, leaves nothing."""
        instance = cls()
        threading.Thread(
            target=instance._run, args=(load, template), name="generation", daemon=True
        ).start()
        try:
            await asyncio.wrap_future(instance._ready)
        except BaseException:
            await instance.stop()
            raise
        return instance

    async def generate(self, request: Generation) -> AsyncGenerator[Delta | Finish, None]:
        loop = asyncio.get_running_loop()
        events: asyncio.Queue[Delta | Finish | EngineError] = asyncio.Queue()

        def emit(event: Delta | Finish | EngineError) -> None:
            with suppress(RuntimeError):  # The loop has closed, so nobody is listening.
                loop.call_soon_threadsafe(events.put_nowait, event)

        output = await self._on_tokenizer_thread(self._inputs.prepare, request)
        submission = Submission(output, emit)
        self._batch.submit(submission)
        try:
            while isinstance(event := await events.get(), Delta):
                yield event
            if isinstance(event, EngineError):
                raise event
            yield event
        finally:
            submission.abandoned.set()

    async def count_tokens(self, request: Generation) -> int:
        return await self._on_tokenizer_thread(self._inputs.count, request)

    async def tokenize(self, asked: Tokenization) -> Tokens:
        return await self._on_tokenizer_thread(self._inputs.tokenize, asked)

    async def detokenize(self, ids: list[int]) -> str:
        return await self._on_tokenizer_thread(self._inputs.detokenize, ids)

    async def render(self, request: Generation) -> str:
        return await self._on_tokenizer_thread(self._inputs.render, request)

    async def control_tokens(self) -> list[str]:
        return await self._on_tokenizer_thread(self._inputs.control_tokens)

    async def metrics(self) -> EngineMetrics:
        return self._batch.metrics(self._cache_tokens)

    async def wait(self) -> str:
        return await asyncio.wrap_future(self._ended)

    async def stop(self) -> None:
        self._batch.stop()
        await self.wait()

    async def _on_tokenizer_thread(self, work: Callable[..., T], *arguments: object) -> T:
        try:
            result = self._tokenizer_thread.submit(work, *arguments)
        except RuntimeError:
            raise Fault("The engine has stopped.") from None
        return await asyncio.wrap_future(result)

    def _run(self, load: Load, source: str | None) -> None:
        cause = "it was stopped"
        try:
            template = Template(source or CHATML)
            # The tokenizer belongs to the model, so its thread must end before the model is freed.
            with closing(load(self._batch.stopping)) as driver, self._tokenizer_thread:
                self._inputs = InputProcessor(driver.vocabulary, template, driver.context)
                self._cache_tokens = driver.cache_tokens
                warnings = () if source else (_NO_TEMPLATE,)
                self.loaded = Loaded(context=driver.context, warnings=driver.warnings + warnings)
                self._ready.set_result(None)
                self._batch.run(driver)
        except BaseException as error:  # A panic in a Rust extension is not an Exception.
            cause = redacted(
                f"it failed with {type(error).__name__} and could not recover", str(error)
            )
            if self._ready.done():
                log.exception("The engine cannot go on")
            else:
                self._ready.set_exception(error)
        finally:
            self._ended.set_result(cause)


@dataclass(frozen=True)
class Submission:
    """A request in the batch loop. Unless it is abandoned, it ends with a `Finish` or an error."""

    output: OutputProcessor
    emit: Callable[[Delta | Finish | EngineError], object]
    abandoned: threading.Event = field(default_factory=threading.Event)


class BatchLoop:
    """`run` belongs to the generating thread; the other methods are for any thread."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting: deque[Submission] = deque()
        self._running: dict[GenerationJob, Submission] = {}
        self._withheld_tokens = self._steps = 0
        self.stopping = threading.Event()

    def submit(self, submission: Submission) -> None:
        with self._changed:
            if self.stopping.is_set():
                raise Fault("The engine has stopped.")
            self._waiting.append(submission)
            self._changed.notify()

    def stop(self) -> None:
        with self._changed:
            self.stopping.set()
            self._changed.notify()

    def metrics(self, cache_tokens: int) -> EngineMetrics:
        with self._changed:
            outputs = [submission.output for submission in self._running.values()]
            waiting = sum(not submission.abandoned.is_set() for submission in self._waiting)
        held = sum(len(output.job.prompt) + output.tokens for output in outputs)
        return EngineMetrics(
            len(outputs), waiting, min(held / cache_tokens, 1.0), self._withheld_tokens, self._steps
        )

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
            for submission in (*self._running.values(), *self._waiting):
                submission.emit(Fault("The engine stopped before the answer was whole."))
            with self._changed:
                self._running.clear()
                self._waiting.clear()

    def _await_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._running or self._waiting or self.stopping.is_set())
        return not self.stopping.is_set()

    def _drop_abandoned(self, driver: Driver) -> None:
        for job in [
            job for job, submission in self._running.items() if submission.abandoned.is_set()
        ]:
            driver.remove(job)
            self._release(job)

    def _admit(self, driver: Driver) -> None:
        while self._waiting and len(self._running) < driver.slots:
            with self._changed:
                submission = self._waiting.popleft()
                if submission.abandoned.is_set():
                    continue
                self._running[job := submission.output.job] = submission
            try:
                driver.add(job)
            except Exception as error:
                log.exception("A job could not begin")
                self._release(job).emit(Fault(f"The engine could not begin: {error!r}"))

    def _step(self, driver: Driver) -> None:
        try:
            steps = driver.step()
        except Exception as error:
            # The batch is one computation, so no job in it can be trusted. Waiting jobs go on.
            log.exception("A step failed")
            for job in list(self._running):
                self._release(job).emit(Fault(f"The engine failed: {error!r}"))
            driver.reset()
            return
        self._steps += 1
        for step in steps:
            if step.job in self._running:
                self._report(driver, step)

    def _report(self, driver: Driver, step: Step) -> None:
        submission = self._running[step.job]
        events: list[Delta | Finish | EngineError] = []
        try:
            events.extend(submission.output.read(step))
        except EngineError as error:
            events.append(error)
        except Exception as error:
            log.exception("An answer could not be read")
            events.append(Fault(f"The engine could not read its own answer: {error!r}"))
        if not events:  # The parser holds back a value until it knows its type.
            self._withheld_tokens += len(step.tokens)
        elif not isinstance(events[-1], Delta):
            # Free the slot first: the caller may send its next request at once.
            driver.remove(step.job)
            self._release(step.job)
        for event in events:
            submission.emit(event)

    def _release(self, job: GenerationJob) -> Submission:
        with self._changed:
            return self._running.pop(job)
