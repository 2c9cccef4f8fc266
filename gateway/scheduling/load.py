"""Measures load: the demand on a model, and how busy each replica and its device are."""

import math
from collections import deque

from msgspec import Struct

from engines.messages import EngineMetrics
from gateway.scheduling.latency_model import FIRST_GUESS, Work
from gateway.scheduling.types import Request

# Longer than the gaps between users' requests, and well inside the 4 s in which a fall is followed.
HOLD_SECONDS = 0.75
# The typical request is an average over about this many.
TYPICAL_OF = 16
# The longest pause is remembered for about 50 requests.
PAUSE_FADING = 0.98

# Above this, one more request makes an engine preempt and recompute those that it has.
FULL_KV_USAGE = 0.95


class Demand:
    """A model's load, smoothed, and the size of its typical request."""

    def __init__(self) -> None:
        self.routable = 0
        """Requests running or waiting that could go to any variant. Side tasks are not load."""
        self.pinned = 0
        self.foreign = 0
        self.load = 0
        """The load to plan for. It rises at once with `in_flight`, and falls with a delay."""
        self.typical = FIRST_GUESS
        """Until one has been answered, its prompt is about the longest that has come."""
        self.pause_seconds = 0.0
        """How long its clients have lately been known to pause before their next request."""
        self.quiet_since = self.arrived_at = -math.inf
        self._samples = 0
        self._previous = self._held = 0
        self._peaks: deque[tuple[float, int]] = deque()

    @property
    def in_flight(self) -> int:
        return self.routable + self.pinned + self.foreign

    @property
    def is_measured(self) -> bool:
        return self._samples > 0

    def arrive(self, request: Request, now: float, last_start_at: float) -> None:
        if request.side_task:
            return
        if self.routable or self.pinned:
            paused = now - self.arrived_at
        else:
            # If an engine came up meanwhile, the client was probably waiting on that one.
            paused = now - self.quiet_since if last_start_at < self.quiet_since else 0.0
        self.pause_seconds = max(paused, self.pause_seconds * PAUSE_FADING)
        self.arrived_at = now
        if not self._samples and request.prompt_tokens > 2 * self.typical.prompt:
            self.typical = Work(request.prompt_tokens, self.typical.output)
        if request.pin is None:
            self.routable += 1
        else:
            self.pinned += 1
        # One more than before may be a client whose last request is about to be released, so
        # that counts only while it lasts.
        if (in_flight := self.in_flight) > self._held + 1 or not self._held:
            self._hold(in_flight, now)
        self.load = max(self._held, in_flight)

    def leave(self, request: Request, now: float) -> None:
        if request.side_task:
            return
        if request.pin is None:
            self.routable -= 1
        else:
            self.pinned -= 1
        self.quiet_since = now
        self.load = max(self._held, min(self.load, self.in_flight))

    def learn(self, work: Work) -> None:
        self._samples += 1
        step = 1 / min(self._samples, TYPICAL_OF)
        prompt, output, cached = self.typical.prompt, self.typical.output, self.typical.cached
        self.typical = Work(
            prompt + (work.prompt - prompt) * step,
            output + (work.output - output) * step,
            cached + (work.cached - cached) * step,
        )

    def tick(self, now: float) -> None:
        in_flight = self.in_flight
        while self._peaks and self._peaks[0][0] <= now - HOLD_SECONDS:
            self._peaks.popleft()
        self._hold(min(in_flight, max(self._previous, 1)), now)
        self._previous, self.load = in_flight, max(self._held, in_flight)

    def _hold(self, in_flight: int, now: float) -> None:
        """`_peaks` falls from left to right, so its first is the window's highest."""
        while self._peaks and self._peaks[-1][1] <= in_flight:
            self._peaks.pop()
        self._peaks.append((now, in_flight))
        self._held = self._peaks[0][1]


class ShareClock:
    """The virtual time of processor sharing: an engine among requests, or a device among engines.

    The clock runs at 1/n of real time while it has n users. So two readings give a user's share
    over any period, at a cost that does not depend on how many came and went.
    """

    __slots__ = ("_clock", "_read_at", "users")

    def __init__(self) -> None:
        self.users = 0
        self._clock = self._read_at = 0.0

    def change(self, by: int, now: float) -> float:
        """Returns the clock."""
        if self.users:
            self._clock += (now - self._read_at) / self.users
        self._read_at = now
        self.users += by
        return self._clock


class PrefillClock:
    """An engine reads prompts in turn, and each prompt delays all of its running requests.

    The clock advances by the tokens read, divided among those requests. So one that arrives behind
    a backlog is charged its part of that, and does not make the engine look slow.
    """

    __slots__ = ("_clock", "_read", "_read_at", "sent", "tokens_per_second")

    def __init__(self) -> None:
        self.tokens_per_second = math.inf
        """A prediction, since the scheduler does not hear when a prompt has been read."""
        self.sent = 0
        self._read = self._clock = self._read_at = 0.0

    def advance(self, running: int, now: float, surely_read: int = 0) -> float:
        """Returns the clock."""
        if self._read < self.sent:
            lately = (now - self._read_at) * self.tokens_per_second if now > self._read_at else 0
            read = min(self.sent, max(surely_read, self._read + lately))
            self._clock += (read - self._read) / max(1, running)
            self._read = read
        self._read_at = now
        return self._clock

    def charge(self, tokens_each: float) -> None:
        """A prompt was not cached after all, so it held up the running requests for longer."""
        self._clock += max(0.0, tokens_each)

    def withdraw(self, tokens: int, up_to: int) -> None:
        """Skip the unread part of a refused or abandoned prompt, since it delays nobody."""
        self._read = max(self._read, min(up_to, self._read + tokens))


class ClockMark(Struct, frozen=True):
    """The clocks' values when a request was dispatched."""

    now: float
    engine_clock: float
    device_clock: float
    prefill_clock: float
    prompt_tokens: int
    sent_tokens: int
    """The tokens of its prompt and of all earlier prompts."""


class BatchStats(Struct, frozen=True):
    """The conditions that a request ran under, averaged over its time."""

    concurrency: float
    device_share: float
    prefill_ratio: float
    """Its share of all the prompt tokens read meanwhile, as a multiple of its own prompt."""


class Occupancy:
    def __init__(self) -> None:
        self.running = 0
        self.foreign = 0
        """Requests from the engine's other clients."""
        self.cache_full = False
        self.limit = math.inf
        """How many requests should run at once, if that is fewer than it has slots for."""
        self.overdue = 0
        """How many may start beyond the limit, because none has started for so long."""
        self.used_at = self.entered_at = 0.0
        self._device = ShareClock()
        self._device_offset = 0.0
        """Keeps the device's clock from jumping when the engine is moved to another."""
        self._engine, self.prefill = ShareClock(), PrefillClock()
        """They run on the device's clock, since the engine has only that time to divide."""
        self._peak = 0
        self._surplus = 0

    @property
    def in_flight(self) -> int:
        return self.running + self.foreign

    def move_to(self, device: ShareClock, now: float) -> None:
        busy = self.running > 0
        self._device_offset += self._device.change(-busy, now) - device.change(busy, now)
        self._device = device
        self.observe(None, now)

    def enter(self, prompt_tokens: int, now: float) -> ClockMark:
        self.running += 1
        self._peak = max(self._peak, self.running)
        self.used_at = self.entered_at = now
        self.overdue = max(0, self.overdue - 1)
        device_clock = self._device.change(self.running == 1, now) + self._device_offset
        engine_clock = self._engine.change(1, device_clock)
        prefill_clock = self.prefill.advance(self.running - 1, device_clock)
        self.prefill.sent += prompt_tokens
        return ClockMark(
            now, engine_clock, device_clock, prefill_clock, prompt_tokens, self.prefill.sent
        )

    def leave(self, mark: ClockMark, now: float, read_tokens: int | None) -> BatchStats:
        """`read_tokens` is what the engine read of its prompt, or `None` if it got no answer."""
        answered = read_tokens is not None
        self.running -= 1
        self.used_at = now
        device_clock = self._device.change(-(self.running == 0), now) + self._device_offset
        device_seconds = device_clock - mark.device_clock
        engine_seconds = self._engine.change(-1, device_clock) - mark.engine_clock
        surely_read = mark.sent_tokens if answered else 0
        prefill_clock = self.prefill.advance(self.running + 1, device_clock, surely_read)
        if not answered:
            self.prefill.withdraw(mark.prompt_tokens, up_to=mark.sent_tokens)
        # The clock counted its own prompt by an estimate, which the engine has now corrected.
        own_share = min(1.0, engine_seconds / device_seconds) if device_seconds > 0 else 1.0
        error = (read_tokens or 0) - mark.prompt_tokens
        self.prefill.charge(error * own_share)
        share_tokens = max(0.0, prefill_clock - mark.prefill_clock + own_share * error)
        prefill_ratio = share_tokens / read_tokens if read_tokens and read_tokens > 0 else 1.0
        if engine_seconds <= 0 or now <= mark.now:
            return BatchStats(self._engine.users + 1, 1.0, prefill_ratio)
        share = min(1.0, device_seconds / (now - mark.now))
        return BatchStats(max(1.0, device_seconds / engine_seconds), share, prefill_ratio)

    def observe(self, metrics: EngineMetrics | None, now: float) -> None:
        """An engine's figures lag ours, so only a surplus seen twice running is someone else's."""
        surplus = max(0, metrics.running + metrics.waiting - self._peak) if metrics else 0
        foreign = min(surplus, self._surplus)
        device_clock = self._device.change(0, now) + self._device_offset
        self._engine.change(foreign - self.foreign, device_clock)
        self.foreign, self._surplus, self._peak = foreign, surplus, self.running
        self.cache_full = metrics is not None and (metrics.kv_usage or 0) >= FULL_KV_USAGE
