"""The memory promised to replicas on each device, checked against what the device reports."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from engines.fit import Fit, NoFit
from gateway.scheduling.lifecycle import CHANGING
from gateway.scheduling.load import ShareClock
from gateway.scheduling.replica import ReplicaState
from gateway.scheduling.types import DeviceView, MemoryReading, ReplicaId

# A driver can take a few seconds to hand back the memory of a process that has gone.
RETURN_SECONDS = 5.0
# A desktop's own use of a GPU moves by about this much, so a smaller rise is not pressure.
NOISE_BYTES = 256 * 2**20


@dataclass
class Account:
    reading: MemoryReading
    others_bytes: int = 0
    unseen: dict[ReplicaId, int] = field(default_factory=dict)
    """What each engine holds that readings do not show, such as mapped weights."""
    returning_bytes: int = 0
    """The part of `others_bytes` that is probably a stopped engine's, until `returning_until`."""
    returning_until: float = 0.0
    settled_limit_bytes: int = 0
    """`limit_bytes` when an engine last came or went."""
    pressure_since: float = math.inf
    compute: ShareClock = field(default_factory=ShareClock)

    @property
    def total_bytes(self) -> int:
        return self.reading.total_bytes or self.reading.capacity_bytes

    @property
    def used_bytes(self) -> int:
        free = self.reading.free_bytes
        return 0 if free is None else self.total_bytes - free

    def limit_bytes(self, with_returning: bool = False) -> int:
        """The most that may be promised."""
        others = self.others_bytes - (self.returning_bytes if with_returning else 0)
        return min(self.reading.capacity_bytes, self.total_bytes - others)


class Ledger:
    def __init__(self, replicas: Collection[ReplicaState]) -> None:
        self.accounts: dict[str, Account] = {}
        self._replicas = replicas
        self._best_fits: dict[ReplicaId, Fit | NoFit] = {}

    def capacities(self) -> dict[str, int]:
        return {name: account.reading.capacity_bytes for name, account in self.accounts.items()}

    def limits(self, *, with_returning: bool) -> dict[str, int]:
        return {name: a.limit_bytes(with_returning) for name, a in self.accounts.items()}

    def promised(self) -> dict[str, int]:
        return plus_held(dict.fromkeys(self.accounts, 0), self._replicas)

    def room(self, *, with_returning: bool = False) -> dict[str, int]:
        """Bytes not spoken for, by device; negative where more is held than should be."""
        promised = self.promised()
        limits = self.limits(with_returning=with_returning)
        return {name: limit - promised[name] for name, limit in limits.items()}

    def best_fit(self, replica: ReplicaState) -> Fit | NoFit:
        """Its settings if all our engines stopped, and other programs kept their memory."""
        if (fit := self._best_fits.get(replica.id)) is None:
            fit = replica.sizer.fit_within(self.limits(with_returning=True))
            self._best_fits[replica.id] = fit
        return fit

    def view(self, name: str) -> DeviceView:
        others = self.accounts[name].others_bytes if name in self.accounts else 0
        return DeviceView(promised_bytes=self.promised().get(name, 0), others_bytes=others)

    def observe(self, readings: Mapping[str, MemoryReading], now: float) -> bool:
        """True if any limit has changed."""
        before = self.limits(with_returning=True)
        self.accounts = {
            name: self.accounts.get(name) or Account(reading) for name, reading in readings.items()
        }
        promised = self.promised()
        in_flux = {name for r in self._replicas if r.state in CHANGING for name in r.held}
        for name, account in self.accounts.items():
            account.reading = readings[name]
            others = self._others(account, promised[name])
            # Part of a changing engine's promise is not in use, and could hide another program.
            if name in in_flux:
                others = max(others, account.others_bytes)
            came_back = max(0, account.others_bytes - others)
            still_out = account.returning_bytes - came_back if now < account.returning_until else 0
            account.others_bytes, account.returning_bytes = others, max(0, still_out)

            limit = account.limit_bytes()
            pressure = promised[name] >= limit and limit < account.settled_limit_bytes - NOISE_BYTES
            account.pressure_since = min(account.pressure_since, now) if pressure else math.inf
        if moved := before != self.limits(with_returning=True):
            self._best_fits.clear()
        return moved

    def settle(self, replica: ReplicaState, before: Mapping[str, int], now: float) -> None:
        """Record a change in `held`. The reading may be stale, so `others_bytes` can only rise."""
        promised = self.promised()
        for name in (before.keys() | replica.held.keys()) & self.accounts.keys():
            account = self.accounts[name]
            account.unseen.pop(replica.id, None)
            rise = max(0, self._others(account, promised[name]) - account.others_bytes)
            account.others_bytes += rise
            freed = before.get(name, 0) - replica.held.get(name, 0)
            if freed > 0 and account.pressure_since == math.inf:
                account.returning_bytes += min(rise, freed)
                account.returning_until = now + RETURN_SECONDS
            account.settled_limit_bytes, account.pressure_since = account.limit_bytes(), math.inf
        self._best_fits.clear()

    def note_unseen(self, replica: ReplicaState, measured: Collection[str]) -> None:
        """Record what readings miss of a new engine, or other programs would seem to shrink."""
        promised = self.promised()
        exact = replica.gpus.intersection(measured)
        for name in (replica.held.keys() - exact) & self.accounts.keys():
            account = self.accounts[name]
            if account.reading.free_bytes is not None:
                shown = promised[name] - sum(account.unseen.values())
                missing = account.others_bytes + shown - account.used_bytes
                account.unseen[replica.id] = max(0, min(missing, replica.held[name]))

    @staticmethod
    def _others(account: Account, promised_bytes: int) -> int:
        if account.reading.free_bytes is None:
            return 0
        return max(0, account.used_bytes - promised_bytes + sum(account.unseen.values()))


def plus_held(sizes: Mapping[str, int], replicas: Iterable[ReplicaState]) -> dict[str, int]:
    """Add what the replicas hold on each of these devices."""
    total = dict(sizes)
    for replica in replicas:
        for name, held in replica.held.items():
            if name in total:
                total[name] += held
    return total
