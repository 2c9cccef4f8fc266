"""What will a variant make of its model's traffic? Its speed, under one choice of settings."""

import math
from functools import cached_property

from engines.fit import DeviceKind, Fit
from gateway.scheduling.formula import Work
from gateway.scheduling.slowdown import BANDS
from gateway.scheduling.speed import Speed

# Published reports put weights in RAM at 10 to 30 times slower than on a GPU.
CPU_PACE = 0.05
# More requests at once are refused only if they cost this share of the best total speed; a smaller
# loss is a fair price for answering at once. Two always run, so a long answer blocks nobody.
TOLERATED_LOSS = 0.1
LEAST_LIMIT = 2
# Samples needed before a measured loss is believed.
LIMIT_EVIDENCE = 4.0
# A limit keeps what lies above it from being measured again. So after this many rounds of requests
# it is lifted for about one, which is inside the 3% allowed for exploring.
LIMIT_ROUNDS = 64
# Latencies are divided by, and a server that reports no usage makes the typical request empty.
LEAST_SECONDS = 1e-6


def pace_of(fit: Fit) -> float:
    """Expected speed, as a share of what a GPU with room for everything would give."""
    on_cpu = bool(fit.devices) and fit.devices[0].kind is DeviceKind.CPU
    return max(fit.pace, 1e-3) * (CPU_PACE if on_cpu else 1.0)


class Forecast:
    """Remembers its answers, so make a new one when the speed or the typical request changes."""

    def __init__(self, speed: Speed, typical: Work, slots: int, pace: float) -> None:
        self.speed, self.typical, self.slots, self.pace = speed, typical, slots, pace
        self._latencies: dict[int, float] = {}
        self._limit: int | None = None

    def seconds(self, work: Work, concurrency: int) -> float:
        return self.speed.seconds(work, concurrency) / self.pace

    def first_token_seconds(self, work: Work) -> float:
        return self.speed.first_token_seconds(work, 1) / self.pace

    @cached_property
    def reading_speed(self) -> float:
        """Prompt tokens a second."""
        _, base, growth, *_ = self.speed.terms(1)
        seconds_each = base + growth * self.typical.prompt / 2
        return self.pace / seconds_each if seconds_each else math.inf

    def latency(self, concurrency: int) -> float:
        """Seconds for a typical request, with this many running."""
        if (seconds := self._latencies.get(concurrency)) is None:
            seconds = max(LEAST_SECONDS, self.seconds(self.typical, concurrency))
            self._latencies[concurrency] = seconds
        return seconds

    def delay(self, load: int) -> float:
        """Seconds for a typical request, waiting included, with this many running or waiting."""
        running = self.admitted(load)
        return self.latency(running) * load / running

    def doubt(self, load: int) -> float:
        """The standard deviation of `delay`, as a share of it."""
        return self.speed.doubt(self.admitted(load))

    def admitted(self, load: int) -> int:
        """How many of them run at once."""
        if load <= LEAST_LIMIT:
            return min(load, self.slots)
        if self._limit is None:
            self._limit = self._useful_concurrency()
        return min(load, self._limit)

    def _useful_concurrency(self) -> int:
        speed = self.speed
        steps = [*(band for band in BANDS if band < self.slots), self.slots]
        if speed.variation.spread:
            # A lone user's rate tells of what that user asked for, and not of what a crowd costs.
            steps = [n for n in steps if n >= LEAST_LIMIT]
        stated_up_to = max(speed.prior.speed, default=0) if speed.prior.stated else 0
        known = [
            n
            for n in steps
            if speed.samples_since(n) < LIMIT_ROUNDS * n
            and (n <= stated_up_to or speed.evidence(n) >= LIMIT_EVIDENCE)
        ]
        rates = {n: n / self.latency(n) for n in known}
        floor = max(rates.values(), default=0.0) * (1 - TOLERATED_LOSS)
        useful = max((n for n, rate in rates.items() if rate >= floor), default=None)
        if useful is None or useful == known[-1]:
            return self.slots
        return max(useful, min(LEAST_LIMIT, self.slots))
