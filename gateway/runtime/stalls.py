"""Tells an engine that has stalled from one that is slow, by the progress that it shows.

There is no timer per token. Each request notes when it began to wait, and a periodic check compares
the silence with how long the work in hand could take. An engine that counts its steps need only be
given time for one, however long the prompt. Any other gets time for all that it has to read.
"""

import asyncio
from collections.abc import Awaitable
from math import inf
from time import monotonic
from typing import TypeVar

from engines.errors import Refused
from engines.messages import EngineMetrics
from engines.own_trouble import own_work

T = TypeVar("T")

SHORT_PROMPT_TOKENS = 256  # read within any sensible timeout, and too few to time a speed by
STEP_TOKENS = 4096  # twice the batch of llama.cpp and ExLlama, and of vLLM on most cards
ATTENTION_TOKENS = 16_384  # a prompt of this length takes twice as long a token as a short one
SLOWEST_SPEED = 2.0  # tokens of a prompt a second: a 70B model that runs wholly on the CPU
SLOWEST_GPU_SPEED = 50.0  # the same model on an integrated GPU
MARGIN = 4  # lengths are only estimates, and the machine may have other work
MEDIA_SECONDS = 600.0  # a small model on a CPU cuts one image into tiles that take 150 s


class Watch:
    """Times one request's waits for an engine. Inside `with`, a wait can be interrupted."""

    def __init__(self, detector: "StallDetector", prompt_tokens: int, media: bool) -> None:
        self._detector = detector
        self.prompt_tokens, self.media = prompt_tokens, media
        self.reading_prompt = True
        self.began = monotonic()
        self.waiting_since: float | None = None
        """`None` while the request waits for its client, not for the engine."""
        self._task: asyncio.Task[object] | None = None
        self._error: Exception | None = None

    def __enter__(self) -> None:
        self._task, self.waiting_since = asyncio.current_task(), monotonic()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        task, self._task, self.waiting_since = self._task, None, None
        if isinstance(error, Refused):
            self.reading_prompt = False
            self.heard()
        elif self._error and kind is asyncio.CancelledError and task and task.uncancel() == 0:
            raise self._error from None

    def listen(self) -> None:
        """The client has taken the engine's latest event, so the wait for the next begins."""
        if self._detector.aborted:
            raise self._detector.aborted
        self._detector.last_event = self.waiting_since = monotonic()

    def heard(self) -> None:
        self._detector.last_event, self.waiting_since = monotonic(), None

    async def wait(self, engine: Awaitable[T]) -> T:
        """Await the engine, in a way that can be interrupted."""
        with self:
            answer = await engine
        self.heard()
        return answer

    def excuse(self, seconds: float, now: float) -> None:
        """Take out of the wait what the gateway has lost, or all if it waits for the gateway."""
        if self.waiting_since is not None:
            ours = self._task in own_work
            self.waiting_since = now if ours else min(now, self.waiting_since + seconds)

    def interrupt(self, error: Exception) -> None:
        """Raise `error` from the wait in progress, if there is one."""
        if self._task and self.waiting_since is not None and self._error is None:
            self._error = error
            self._task.cancel()


class StallDetector:
    """The requests on one engine, and when it last made progress."""

    def __init__(self) -> None:
        self.watches: set[Watch] = set()
        self.last_event = 0.0
        """When it last sent anything, or was seen to have taken a step."""
        self.aborted: Exception | None = None
        self.slowest_speed = SLOWEST_SPEED
        """What is assumed until a long prompt has been timed."""
        self._held_up_until = 0.0
        """When it was last known to be doing something that holds up every answer."""
        self._first_unanswered = 0.0
        self._abandoned: tuple[float, Watch] | None = None
        """When a client last left its prompt unread. The engine may be reading on."""
        self._withheld_tokens = 0
        self._steps: float | None = None
        self._observed_at = 0.0
        self._longest_step_seconds = 0.0
        self._long_speed = self._short_speed = inf

    @property
    def counts_steps(self) -> bool:
        return self._steps is not None

    def begin(self, prompt_tokens: int, *, media: bool = False) -> Watch:
        self.watches.add(watch := Watch(self, prompt_tokens, media))
        return watch

    def end(self, watch: Watch) -> None:
        if self._first_unanswered <= self.last_event < watch.began:
            self._first_unanswered = watch.began
        if watch.reading_prompt and _is_long(watch):
            self._abandoned = monotonic(), watch
        watch.reading_prompt = False
        self.watches.discard(watch)

    def interrupt_all(self, error: Exception) -> None:
        for watch in self.watches:
            watch.interrupt(error)

    def abort(self, error: Exception) -> None:
        """Interrupt every request: now if it waits for the engine, or else when it next does."""
        self.aborted = error
        self.interrupt_all(error)

    def prompt_read(self, watch: Watch) -> None:
        """A long prompt holds up the other requests, so their timeouts restart after it."""
        if watch.reading_prompt and _is_long(watch):
            self._held_up_until = monotonic()
        watch.reading_prompt = False

    def prompt_timed(self, tokens: int, seconds: float) -> None:
        if tokens >= SHORT_PROMPT_TOKENS and seconds > 0:
            self._long_speed = min(_work(tokens) / seconds, self._long_speed)
        elif tokens > 0 and seconds > 0:
            self._short_speed = min(tokens / seconds, self._short_speed)

    def observe(self, metrics: EngineMetrics) -> None:
        """Take the engine's own counts. Answering is not progress, but a change in them is."""
        now, sent_nothing = monotonic(), self.last_event <= self._observed_at
        if metrics.withheld > self._withheld_tokens:
            self._withheld_tokens = metrics.withheld
            self.last_event = self._held_up_until = now
        if metrics.steps is not None:
            if self._steps not in (None, metrics.steps):
                longest = self._longest_step_seconds if sent_nothing else 0.0
                self._longest_step_seconds = max(longest, self.silent_seconds())
                self.last_event = now
                if sent_nothing and metrics.running + metrics.waiting <= len(self.watches):
                    self._held_up_until = now  # The step was for a request of ours.
            self._steps = metrics.steps
        self._observed_at = now

    def excuse(self, seconds: float) -> None:
        """Take time that the gateway has lost out of every wait. Call it before each check."""
        now = monotonic()
        for watch in self.watches:
            watch.excuse(seconds, now)
        if seconds:
            self.last_event = self.last_event and min(now, self.last_event + seconds)
            self._held_up_until = min(now, self._held_up_until + seconds)
            self._first_unanswered = min(now, self._first_unanswered + seconds)
            if self._abandoned:
                self._abandoned = self._abandoned[0] + seconds, self._abandoned[1]

    def silent_seconds(self) -> float:
        """How long it has had a request waiting, and has shown no progress."""
        now = monotonic()
        since = min((w.waiting_since for w in self.watches if w.waiting_since), default=now)
        return now - max(since, self.last_event)

    def needs_probe(self, timeout_seconds: float) -> bool:
        """True if it has long been silent, but each client left before it was overdue."""
        return self.last_event < self._first_unanswered < monotonic() - timeout_seconds

    def has_stalled(self, timeout_seconds: float) -> bool:
        if (silent_seconds := self.silent_seconds()) <= timeout_seconds:
            return False
        if self.counts_steps:
            return silent_seconds > timeout_seconds + self._step_seconds()
        return bool(self.overdue(timeout_seconds))

    def overdue(self, timeout_seconds: float) -> list[Watch]:
        """A prompt can hold up every answer, so each timeout is extended for unread prompts."""
        unread = self._unread()
        tokens = sum(_work(max(0, each.prompt_tokens - SHORT_PROMPT_TOKENS)) for each in unread)
        seconds = tokens / self._speed() + MEDIA_SECONDS * any(each.media for each in unread)
        if self.counts_steps:
            seconds = max(seconds, self._step_seconds())
        cutoff = monotonic() - timeout_seconds - seconds
        if self._held_up_until > cutoff:
            return []
        return [w for w in self.watches if w.waiting_since and w.waiting_since < cutoff]

    def _step_seconds(self) -> float:
        """How long its next step could take. Steps slow down as a prompt is read, but gradually."""
        if not (unread := self._unread()):
            return 0.0
        tokens = sum(each.prompt_tokens for each in unread)
        if any(each.media for each in unread):  # llama.cpp reads all of a prompt's images in one.
            return MEDIA_SECONDS + tokens / self.slowest_speed
        return max(min(tokens, STEP_TOKENS) / self._speed(), MARGIN * self._longest_step_seconds)

    def _unread(self) -> list[Watch]:
        unread = [watch for watch in self.watches if watch.reading_prompt]
        if self._abandoned and self._abandoned[0] > self.last_event:
            unread.append(self._abandoned[1])
        return unread

    def _speed(self) -> float:
        """The least to expect. Overheads make a short prompt seem slow, so it needs no margin."""
        if self._long_speed < inf:
            return self._long_speed / MARGIN
        return max(self.slowest_speed, self._short_speed if self._short_speed < inf else 0.0)


def _is_long(watch: Watch) -> bool:
    return watch.media or watch.prompt_tokens > SHORT_PROMPT_TOKENS


def _work(tokens: int) -> float:
    """What reading a prompt takes, in the tokens of a short one."""
    return tokens * (1 + tokens / ATTENTION_TOKENS)
