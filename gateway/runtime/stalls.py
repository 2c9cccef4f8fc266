"""Tells an engine that has hung from one that is reading a long prompt.

There is no timer per token. Each attempt notes when it began to wait, and a periodic check
interrupts those that have waited too long.
"""

import asyncio
from collections.abc import Awaitable
from time import monotonic
from typing import TypeVar

from engines.errors import Refused

T = TypeVar("T")

SHORT_PROMPT_TOKENS = 256  # read within any sensible timeout, and too few to time a speed by
UNMEASURED_PROMPT_SPEED = 2.0  # tokens a second: a 70B model that runs wholly on the CPU
PROMPT_SPEED_MARGIN = 4  # attention slows as a prompt grows, and lengths are only estimates


class Attempt:
    """One request on one engine. Inside `with`, a wait for the engine can be interrupted."""

    def __init__(self, pulse: "Pulse", prompt_tokens: int) -> None:
        self._pulse = pulse
        self.prompt_tokens = prompt_tokens
        self.reading_prompt = True
        self.began = monotonic()
        self.waiting_since: float | None = None
        """`None` while it is the client, not the engine, that has to move next."""
        self._task: asyncio.Task[object] | None = None
        self._error: Exception | None = None

    def __enter__(self) -> None:
        self._task, self.waiting_since = asyncio.current_task(), monotonic()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        task, self._task, self.waiting_since = self._task, None, None
        if isinstance(error, Refused):
            self.heard()
        elif self._error and kind is asyncio.CancelledError and task and task.uncancel() == 0:
            raise self._error from None

    def listen(self) -> None:
        """The client has caught up, and the engine has to move next."""
        if self._pulse.aborted:
            raise self._pulse.aborted
        self.waiting_since = monotonic()

    def heard(self, *, listening: bool = False) -> None:
        self._pulse.last_event = now = monotonic()
        self.waiting_since = now if listening else None

    async def wait(self, engine: Awaitable[T]) -> T:
        """Await the engine, in a way that can be interrupted."""
        with self:
            answer = await engine
        self.heard()
        return answer

    def interrupt(self, error: Exception) -> None:
        """Raise `error` from the wait in progress, if there is one."""
        if self._task and self.waiting_since is not None and self._error is None:
            self._error = error
            self._task.cancel()


class Pulse:
    """The attempts on one engine, and when it last showed life."""

    def __init__(self) -> None:
        self.attempts: set[Attempt] = set()
        self.last_event = 0.0
        self.aborted: Exception | None = None
        self._last_prompt_read = 0.0
        self._first_unanswered = 0.0
        self._withheld_tokens = 0
        self._prompt_speed: float | None = None

    def begin(self, prompt_tokens: int) -> Attempt:
        self.attempts.add(attempt := Attempt(self, prompt_tokens))
        return attempt

    def end(self, attempt: Attempt) -> None:
        if self._first_unanswered <= self.last_event < attempt.began:
            self._first_unanswered = attempt.began
        self.prompt_read(attempt)
        self.attempts.discard(attempt)

    def interrupt_all(self, error: Exception) -> None:
        for attempt in self.attempts:
            attempt.interrupt(error)

    def abort(self, error: Exception) -> None:
        """Interrupt them all, and those that wait for their clients as soon as they are back."""
        self.aborted = error
        self.interrupt_all(error)

    def prompt_read(self, attempt: Attempt) -> None:
        """The others were held up by a long prompt, so their clocks start afresh."""
        if attempt.reading_prompt and attempt.prompt_tokens > SHORT_PROMPT_TOKENS:
            self._last_prompt_read = monotonic()
        attempt.reading_prompt = False

    def withheld(self, tokens: int) -> None:
        """The engine's count of what it wrote while holding requests back. A rise shows life."""
        if tokens > self._withheld_tokens:
            self._withheld_tokens = tokens
            self.last_event = self._last_prompt_read = monotonic()

    def prompt_timed(self, tokens: int, seconds: float) -> None:
        if tokens >= SHORT_PROMPT_TOKENS and seconds > 0:
            self._prompt_speed = min(tokens / seconds, self._prompt_speed or float("inf"))

    def in_doubt(self, timeout_seconds: float) -> bool:
        """It has long been silent, but its clients give up before any of them is overdue."""
        return self.last_event < self._first_unanswered < monotonic() - timeout_seconds

    def overdue(self, timeout_seconds: float) -> list[Attempt]:
        """Any prompt may hold up every answer, so all get the time that the prompts could take."""
        unread = sum(
            max(0, attempt.prompt_tokens - SHORT_PROMPT_TOKENS)
            for attempt in self.attempts
            if attempt.reading_prompt
        )
        speed = self._prompt_speed
        seconds = (
            unread * PROMPT_SPEED_MARGIN / speed if speed else unread / UNMEASURED_PROMPT_SPEED
        )
        cutoff = monotonic() - timeout_seconds - seconds
        if self._last_prompt_read > cutoff:
            return []
        return [a for a in self.attempts if a.waiting_since and a.waiting_since < cutoff]
