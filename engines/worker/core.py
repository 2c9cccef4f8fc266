"""A driver as an `Instance`. Nothing here blocks the event loop."""

import asyncio
import logging
import threading
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Self, TypeAlias, TypeVar

from engines.base import Instance, Loaded
from engines.errors import EngineError, Fault
from engines.messages import Delta, EngineMetrics, Finish, Generation
from engines.worker.driver import Driver
from engines.worker.prompt import Prompter
from engines.worker.runner import Runner, Ticket
from engines.worker.template import CHATML, Template

log = logging.getLogger(__name__)

_NO_TEMPLATE = "The weights have no chat template, so ChatML is used. Set `chat_template`."

T = TypeVar("T")
Load: TypeAlias = Callable[[threading.Event], Driver]
"""Makes a driver. It may give up early once the event is set."""


class Core(Instance):
    """One thread loads, generates and frees, since CUDA libraries keep their state by thread.

    A second one renders and tokenises, so that a long prompt holds up no running answer.
    """

    _prompter: Prompter
    _cache_tokens: int

    def __init__(self) -> None:
        self._runner = Runner()
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="prompts")
        self._ready: Future[None] = Future()
        self._ended: Future[str] = Future()
        for future in (self._ready, self._ended):
            future.set_running_or_notify_cancel()  # So that a waiter who gives up cannot cancel it.

    @classmethod
    async def start(cls, load: Load, template: str | None) -> Self:
        """Raises whatever `load` does. Failed or cancelled, leaves nothing."""
        core = cls()
        threading.Thread(
            target=core._live, args=(load, template), name="generation", daemon=True
        ).start()
        try:
            await asyncio.wrap_future(core._ready)
        except BaseException:
            await core.stop()
            raise
        return core

    async def generate(self, request: Generation) -> AsyncGenerator[Delta | Finish, None]:
        loop = asyncio.get_running_loop()
        events: asyncio.Queue[Delta | Finish | EngineError] = asyncio.Queue()

        def deliver(event: Delta | Finish | EngineError) -> None:
            with suppress(RuntimeError):  # The loop has closed, so nobody is listening.
                loop.call_soon_threadsafe(events.put_nowait, event)

        ticket = Ticket(await self._read(self._prompter.prepare, request), deliver)
        self._runner.submit(ticket)
        try:
            while isinstance(event := await events.get(), Delta):
                yield event
            if isinstance(event, EngineError):
                raise event
            yield event
        finally:
            ticket.abandoned.set()

    async def count_tokens(self, request: Generation) -> int:
        return await self._read(self._prompter.count, request)

    async def metrics(self) -> EngineMetrics:
        return self._runner.metrics(self._cache_tokens)

    async def wait(self) -> str:
        return await asyncio.wrap_future(self._ended)

    async def stop(self) -> None:
        self._runner.stop()
        await self.wait()

    async def _read(self, work: Callable[[Generation], T], request: Generation) -> T:
        try:
            result = self._reader.submit(work, request)
        except RuntimeError:
            raise Fault("The engine has stopped.") from None
        return await asyncio.wrap_future(result)

    def _live(self, load: Load, source: str | None) -> None:
        cause = "it was stopped"
        try:
            template = Template(source or CHATML)
            # The reader uses the model's tokenizer, so it must end before the model is freed.
            with closing(load(self._runner.stopping)) as driver, self._reader:
                self._prompter = Prompter(driver.vocabulary, template, driver.context)
                self._cache_tokens = driver.cache_tokens
                warnings = () if source else (_NO_TEMPLATE,)
                self.loaded = Loaded(context=driver.context, warnings=driver.warnings + warnings)
                self._ready.set_result(None)
                self._runner.run(driver)
        except BaseException as error:  # A panic in a Rust extension is not an Exception.
            cause = f"it failed and could not recover: {error!r}"
            if self._ready.done():
                log.exception("The engine cannot go on")
            else:
                self._ready.set_exception(error)
        finally:
            self._ended.set_result(cause)
