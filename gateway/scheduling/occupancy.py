"""How busy is an engine, and with how many did a request share it?"""

from msgspec import Struct

from engines.messages import Signals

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


class Mark(Struct, frozen=True):
    now: float
    engine_clock: float
    device_clock: float


class Company(Struct, frozen=True):
    """What a request had around it, on average."""

    concurrency: float
    device_share: float


class Occupancy:
    def __init__(self) -> None:
        self.running = 0
        self.foreign = 0
        """Requests from the engine's other clients."""
        self.cache_full = False
        self.used_at = 0.0
        self._engine = Shared()
        self._device = Shared()
        self._peak = 0
        self._surplus = 0

    def move_to(self, device: Shared, now: float) -> None:
        if self.running:
            self._device.change(-1, now)
            device.change(1, now)
        self._device = device
        self.observe(None, now)

    def enter(self, now: float) -> Mark:
        self.running += 1
        self._peak = max(self._peak, self.running)
        self.used_at = now
        return Mark(now, self._engine.change(1, now), self._device.change(self.running == 1, now))

    def leave(self, mark: Mark, now: float) -> Company:
        self.running -= 1
        self.used_at = now
        engine_seconds = self._engine.change(-1, now) - mark.engine_clock
        device_seconds = self._device.change(-(self.running == 0), now) - mark.device_clock
        if engine_seconds <= 0 or device_seconds <= 0:
            return Company(self._engine.users + 1, 1.0)
        seconds = now - mark.now
        return Company(max(1.0, seconds / engine_seconds), min(1.0, device_seconds / seconds))

    def observe(self, signals: Signals | None, now: float) -> None:
        """An engine's figures lag ours, so only a surplus seen twice running is someone else's."""
        surplus = max(0, signals.running + signals.waiting - self._peak) if signals else 0
        foreign = min(surplus, self._surplus)
        self._engine.change(foreign - self.foreign, now)
        self.foreign, self._surplus, self._peak = foreign, surplus, self.running
        self.cache_full = signals is not None and (signals.kv_usage or 0) >= FULL_KV_USAGE
