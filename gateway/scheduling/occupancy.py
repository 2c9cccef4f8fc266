"""How busy is an engine, and with how many did a request share it?"""

import math

from msgspec import Struct

from engines.messages import EngineMetrics

# Above this, one more request makes an engine preempt and recompute those that it has.
FULL_KV_USAGE = 0.95


class Shared:
    """Something that divides its time equally: an engine among requests, a device among engines.

    Its clock runs at 1/n of real time while it has n users. So two readings give a user's share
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


class Prompts:
    """An engine reads prompts in turn, and each holds up every request that it has meanwhile.

    The clock advances by the tokens read, divided among those requests. So one that arrives behind
    a backlog is charged its part of that, and is not taken for a sign of a slow engine.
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

    def withdraw(self, tokens: int, up_to: int) -> None:
        """What is unread of a refused or abandoned prompt will hold up nobody."""
        self._read = max(self._read, min(up_to, self._read + tokens))


class Mark(Struct, frozen=True):
    now: float
    engine_clock: float
    device_clock: float
    prompt_clock: float
    prompt_tokens: int
    sent_tokens: int
    """Its prompt's, and those of all before it."""


class Company(Struct, frozen=True):
    """What a request had around it, on average."""

    concurrency: float
    device_share: float
    prompts: float
    """Its share of the prompts read meanwhile, which hold up everyone, as a multiple of its own."""


class Occupancy:
    def __init__(self) -> None:
        self.running = 0
        self.foreign = 0
        """Requests from the engine's other clients."""
        self.cache_full = False
        self.used_at = 0.0
        self._device = Shared()
        self._device_offset = 0.0
        """Keeps the device's clock from jumping when the engine is moved to another."""
        self._engine, self.prompts = Shared(), Prompts()
        """They run on the device's clock, since the engine has only that time to divide."""
        self._peak = 0
        self._surplus = 0

    def move_to(self, device: Shared, now: float) -> None:
        busy = self.running > 0
        self._device_offset += self._device.change(-busy, now) - device.change(busy, now)
        self._device = device
        self.observe(None, now)

    def enter(self, prompt_tokens: int, now: float) -> Mark:
        self.running += 1
        self._peak = max(self._peak, self.running)
        self.used_at = now
        device_clock = self._device.change(self.running == 1, now) + self._device_offset
        engine_clock = self._engine.change(1, device_clock)
        prompt_clock = self.prompts.advance(self.running - 1, device_clock)
        self.prompts.sent += prompt_tokens
        return Mark(now, engine_clock, device_clock, prompt_clock, prompt_tokens, self.prompts.sent)

    def leave(self, mark: Mark, now: float, *, answered: bool = True) -> Company:
        self.running -= 1
        self.used_at = now
        device_clock = self._device.change(-(self.running == 0), now) + self._device_offset
        device_seconds = device_clock - mark.device_clock
        engine_seconds = self._engine.change(-1, device_clock) - mark.engine_clock
        surely_read = mark.sent_tokens if answered else 0
        prompt_clock = self.prompts.advance(self.running + 1, device_clock, surely_read)
        if not answered:
            self.prompts.withdraw(mark.prompt_tokens, up_to=mark.sent_tokens)
        read_tokens = prompt_clock - mark.prompt_clock
        prompts = read_tokens / mark.prompt_tokens if mark.prompt_tokens else 1.0
        if engine_seconds <= 0 or now <= mark.now:
            return Company(self._engine.users + 1, 1.0, prompts)
        share = min(1.0, device_seconds / (now - mark.now))
        return Company(max(1.0, device_seconds / engine_seconds), share, prompts)

    def observe(self, metrics: EngineMetrics | None, now: float) -> None:
        """An engine's figures lag ours, so only a surplus seen twice running is someone else's."""
        surplus = max(0, metrics.running + metrics.waiting - self._peak) if metrics else 0
        foreign = min(surplus, self._surplus)
        device_clock = self._device.change(0, now) + self._device_offset
        self._engine.change(foreign - self.foreign, device_clock)
        self.foreign, self._surplus, self._peak = foreign, surplus, self.running
        self.cache_full = metrics is not None and (metrics.kv_usage or 0) >= FULL_KV_USAGE
