"""How much is asked of a model? Its load, steadied, and the size of its typical request."""

import math
from collections import deque

from gateway.scheduling.formula import FIRST_GUESS, Work
from gateway.scheduling.types import Request, Sample

# Longer than the gaps in a crowd's requests, and well inside the 4 s in which a fall is followed.
HOLD_SECONDS = 0.75
# Requests this close together were sent together, and more of them may be on their way.
RUSH_SECONDS = 0.05
# This many make a rush worth expecting again: more than a client that asks two or three things.
LEAST_RUSH = 4
# The typical request is an average over about this many.
TYPICAL_OF = 16
# The longest pause is remembered for about 50 requests.
PAUSE_FADING = 0.98


class Demand:
    def __init__(self) -> None:
        self.routable = 0
        """Requests running or waiting that could go to any variant. Side tasks are not load."""
        self.pinned = 0
        self.foreign = 0
        self.level = 0
        """The load to plan for. It rises with the real load, and falls after it."""
        self.rushing = False
        """Requests sent together have raised the level since the last tick."""
        self.typical = FIRST_GUESS
        self.pause_seconds = 0.0
        """How long its clients have lately been known to pause before their next request."""
        self.quiet_since = self._arrived_at = -math.inf
        self._samples = 0
        self._paired = self._pair_led_rush = False
        self._previous = self._held = 0
        self._peaks: deque[tuple[float, int]] = deque()

    @property
    def load(self) -> int:
        return self.routable + self.pinned + self.foreign

    @property
    def expects_rush(self) -> bool:
        """A second request has come since the last tick, and the last one to do so led a rush."""
        return self._paired and self._pair_led_rush

    def arrive(self, request: Request, now: float, last_start_at: float) -> None:
        if request.side_task:
            return
        if self.routable or self.pinned:
            paused = now - self._arrived_at
        else:
            # If an engine came up meanwhile, the client was probably waiting on that one.
            paused = now - self.quiet_since if last_start_at < self.quiet_since else 0.0
        self.pause_seconds = max(paused, self.pause_seconds * PAUSE_FADING)
        self.rushing |= now - self._arrived_at < RUSH_SECONDS and self.load >= self.level
        self._paired |= self.load == self.level == 1
        self._arrived_at = now
        if request.pin is None:
            self.routable += 1
        else:
            self.pinned += 1
        # One more than before may be a client whose last request is about to be released, so
        # that counts only while it lasts.
        if (load := self.load) > self._held + 1 or not self._held:
            self._hold(load, now)
        self.level = max(self._held, load)

    def leave(self, request: Request, now: float) -> None:
        if request.side_task:
            return
        if request.pin is None:
            self.routable -= 1
        else:
            self.pinned -= 1
        self.quiet_since = now
        self.level = max(self._held, min(self.level, self.load))

    def learn(self, sample: Sample) -> None:
        self._samples += 1
        step = 1 / min(self._samples, TYPICAL_OF)
        prompt, output, cached = self.typical.prompt, self.typical.output, self.typical.cached
        self.typical = Work(
            prompt + (sample.prompt_tokens - prompt) * step,
            output + (sample.output_tokens - output) * step,
            cached + (min(sample.cached_tokens, sample.prompt_tokens) - cached) * step,
        )

    def tick(self, now: float) -> None:
        load = self.load
        if self._paired:
            self._pair_led_rush = self.rushing and load >= LEAST_RUSH
        self.rushing = self._paired = False
        while self._peaks and self._peaks[0][0] <= now - HOLD_SECONDS:
            self._peaks.popleft()
        self._hold(min(load, max(self._previous, 1)), now)
        self._previous, self.level = load, max(self._held, load)

    def _hold(self, load: int, now: float) -> None:
        """`_peaks` falls from left to right, so its first is the window's highest."""
        while self._peaks and self._peaks[-1][1] <= load:
            self._peaks.pop()
        self._peaks.append((now, load))
        self._held = self._peaks[0][1]
