"""How much memory is there to give? What is promised, checked against what the devices say."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from engines.fit import Fit, NoFit
from gateway.scheduling.lifecycle import CHANGING
from gateway.scheduling.occupancy import Shared
from gateway.scheduling.runner import Runner
from gateway.scheduling.types import DeviceView, MemoryReading, ReplicaId

# A driver can take a few seconds to hand back the memory of a process that has gone.
RETURN_SECONDS = 5.0
# A desktop's own use of a GPU moves by about this much, and a smaller squeeze is not acted on.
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
    squeezed_since: float = math.inf
    compute: Shared = field(default_factory=Shared)

    @property
    def total_bytes(self) -> int:
        return self.reading.total_bytes or self.reading.capacity_bytes

    @property
    def used_bytes(self) -> int:
        free = self.reading.free_bytes
        return 0 if free is None else self.total_bytes - free

    def limit_bytes(self, *, hopeful: bool = False) -> int:
        """The most that may be promised."""
        others = self.others_bytes - (self.returning_bytes if hopeful else 0)
        return min(self.reading.capacity_bytes, self.total_bytes - others)


class Ledger:
    def __init__(self, runners: Collection[Runner]) -> None:
        self.accounts: dict[str, Account] = {}
        self._runners = runners
        self._prospects: dict[ReplicaId, Fit | NoFit] = {}

    def capacities(self) -> dict[str, int]:
        return {name: account.reading.capacity_bytes for name, account in self.accounts.items()}

    def limits(self, *, hopeful: bool) -> dict[str, int]:
        return {name: a.limit_bytes(hopeful=hopeful) for name, a in self.accounts.items()}

    def promised(self) -> dict[str, int]:
        promised = dict.fromkeys(self.accounts, 0)
        for runner in self._runners:
            for name, held in runner.held.items():
                if name in promised:
                    promised[name] += held
        return promised

    def room(self, *, hopeful: bool = False) -> dict[str, int]:
        """Bytes not spoken for, by device; negative where more is held than should be."""
        promised = self.promised()
        return {name: most - promised[name] for name, most in self.limits(hopeful=hopeful).items()}

    def prospect(self, runner: Runner) -> Fit | NoFit:
        """What it would get if all our engines left, and other programs stayed."""
        if (fit := self._prospects.get(runner.id)) is None:
            fit = runner.variant.fit(offer(runner, self.limits(hopeful=True)))
            self._prospects[runner.id] = fit
        return fit

    def view(self, name: str) -> DeviceView:
        account = self.accounts.get(name)
        return DeviceView(
            promised_bytes=self.promised().get(name, 0),
            others_bytes=account.others_bytes if account else 0,
        )

    def observe(self, readings: Mapping[str, MemoryReading], now: float) -> bool:
        """Returns whether any limit has moved."""
        before = self.limits(hopeful=True)
        self.accounts = {
            name: self.accounts.get(name) or Account(reading) for name, reading in readings.items()
        }
        promised = self.promised()
        in_flux = {name for r in self._runners if r.state in CHANGING for name in r.held}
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
            squeezed = promised[name] >= limit and limit < account.settled_limit_bytes - NOISE_BYTES
            account.squeezed_since = min(account.squeezed_since, now) if squeezed else math.inf
        moved = before != self.limits(hopeful=True)
        if moved:
            self._prospects.clear()
        return moved

    def settle(self, runner: Runner, before: Mapping[str, int], now: float) -> None:
        """Its holding has changed. The reading may be stale, so others' share cannot fall here."""
        promised = self.promised()
        for name in (before.keys() | runner.held.keys()) & self.accounts.keys():
            account = self.accounts[name]
            account.unseen.pop(runner.id, None)
            rise = max(0, self._others(account, promised[name]) - account.others_bytes)
            account.others_bytes += rise
            freed = before.get(name, 0) - runner.held.get(name, 0)
            if freed > 0 and account.squeezed_since == math.inf:
                account.returning_bytes += min(rise, freed)
                account.returning_until = now + RETURN_SECONDS
            account.settled_limit_bytes, account.squeezed_since = account.limit_bytes(), math.inf
        self._prospects.clear()

    def note_unseen(self, runner: Runner, measured: Collection[str]) -> None:
        """After a start, what its readings fail to show must not be taken for others leaving."""
        promised = self.promised()
        exact = runner.gpus.intersection(measured)
        for name in (runner.held.keys() - exact) & self.accounts.keys():
            account = self.accounts[name]
            if account.reading.free_bytes is not None:
                shown = promised[name] - sum(account.unseen.values())
                missing = account.others_bytes + shown - account.used_bytes
                account.unseen[runner.id] = max(0, min(missing, runner.held[name]))

    @staticmethod
    def _others(account: Account, promised_bytes: int) -> int:
        if account.reading.free_bytes is None:
            return 0
        return max(0, account.used_bytes - promised_bytes + sum(account.unseen.values()))


def offer(runner: Runner, room: Mapping[str, int]) -> dict[str, int]:
    """The part of some room that this variant may use."""
    return {name: max(0, min(free, runner.caps.get(name, free))) for name, free in room.items()}
