"""Chooses the gear of each device group, and how many requests it runs at once.

Engines on one device share it, so splitting the load between them adds nothing. One of them, the
gear, takes all of it. The group's policy says which, and is chosen again as its traffic changes.
"""

import math
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import islice

from gateway.scheduling.exploration import Optimism
from gateway.scheduling.policy import (
    CACHE_MARGIN,
    FOLLOW_THE_LOAD,
    SHIFT_MARGIN,
    Gears,
    best_limit,
    leader,
)
from gateway.scheduling.replay import REACTION_SECONDS, Gear, Record, Speeds, Traffic
from gateway.scheduling.replica import ReplicaState
from gateway.scheduling.types import Reason, Role, Shift, State, Why

# A replay covers this many requests, or this many rounds at a high load, up to a bound on its cost.
WINDOW, WINDOW_ROUNDS, MAX_WINDOW = 400, 4, 640
# It is repeated once this share of them or of their time is new, and takes under 1% of a core.
# A model with one replica has only its batch limit to choose, and the second share will do.
NEW_SHARE, LONE_REPLICA_SHARE = 0.08, 0.3
RECORDS_PER_SECOND = 50
# The replay has this much more traffic. An engine that only just keeps up is a risk.
HEADROOM = 1.1
# When no two requests have met for this long, a lone one gets the engine that is fastest for it.
LONE_SECONDS = 30.0
# So it does once one client has had this many answers in a row to itself, with no pause.
LONE_ANSWERS = 2

EXPLORE = Reason(Why.EXPLORE, "checking whether this variant is faster")
LEADER = Reason(Why.FASTEST, "fastest for the recent traffic")


def fastest(load: int) -> Reason:
    requests = "one request at a time" if load == 1 else f"{load} requests at once"
    return Reason(Why.FASTEST, f"fastest for {requests}")


class DeviceGroup:
    """A model's ready replicas that share devices, and the traffic that they have served."""

    def __init__(self, optimism: Optimism) -> None:
        self.replicas: list[ReplicaState] = []
        """The gear first."""
        self.reason = LEADER
        """Why that is the gear."""
        self.shifted_at = -math.inf
        self.is_settling = False
        """Its gear may change with time alone, so it must be ranked again."""
        self.traffic = Traffic(())
        """As of the last replay."""
        self._optimism = optimism
        self._policy = FOLLOW_THE_LOAD
        self._gear: ReplicaState | None = None
        """It stays after its replica stops, so that a swap counts as a shift."""
        self._leaving_since: float | None = None
        self._exploring = False
        self._load = self._shifted_at_load = 1
        self._records = deque[Record](maxlen=MAX_WINDOW)
        self._new_records = self._peak_load = self._lone_answers = 0
        self._new_seconds = 0.0
        self._led_for = 0
        """How many requests have been answered since the policy's replica last changed."""
        self._replayed_at = self._crowded_at = -math.inf
        self._planning: Iterator[bool] | None = None
        self._known_gears: tuple[Gears, Gears] | None = None

    def record(self, record: Record, load: int) -> None:
        pause = record.arrived_at - self._records[-1].finished_at if self._records else math.inf
        self._lone_answers = (
            self._lone_answers + 1 if load == 1 and 0 <= pause < REACTION_SECONDS else 0
        )
        self._records.append(record)
        self._new_records, self._led_for = self._new_records + 1, self._led_for + 1
        self._new_seconds += record.finished_at - record.arrived_at
        if load > 1:
            self._peak_load, self._crowded_at = max(self._peak_load, load), record.finished_at

    def refresh(self) -> None:
        """Call this when its replicas, or what is known of their speeds, have changed."""
        self._known_gears = None
        if self._policy.stay and self._policy.stay not in self._contenders():
            self._policy = FOLLOW_THE_LOAD

    def rank(self, load: int, now: float) -> Shift | None:
        """Put the gear for this load first, and the others in order of their speed."""
        old, replicas, self._load = self._gear, self.replicas, load
        if len(replicas) > 1:
            wanted = self._choose(now)
            replicas.sort(key=lambda r: (r is not wanted, _tier(r), r.forecast.delay(load)))
        else:
            self.is_settling, self._leaving_since = False, None
        if (gear := replicas[0]) is old:
            return None
        self._gear, self._shifted_at_load, self.shifted_at = gear, load, now
        if old is None or old.name == gear.name or old.retired:
            return None
        return Shift(old.id, gear.id, self.reason if old in replicas else _takeover(gear, old))

    def _choose(self, now: float) -> ReplicaState:
        old, load, (hoped, expected) = self._gear, self._load, self._gears()
        quiet = now - self._crowded_at >= LONE_SECONDS or self._lone_answers >= LONE_ANSWERS
        lone = load == 1 and quiet
        policy = FOLLOW_THE_LOAD if lone else self._policy
        wanted = policy.choice(load, hoped, expected, old)
        if old and old in hoped and old is not wanted:
            since = self._leaving_since = (
                now if self._leaving_since is None else self._leaving_since
            )
            sure = load > self._shifted_at_load or lone or self._exploring
            running = old.occupancy.running
            if not hoped[wanted].takes_over(hoped[old], load, running, now - since, sure=sure):
                self.is_settling = True
                return old
        self.is_settling, self._leaving_since = load == 1 and policy.stay is not None, None
        delay = expected[wanted].delay(load) * (1 - SHIFT_MARGIN)
        seems_slower = delay > min(gear.delay(load) for gear in expected.values())
        self._exploring = seems_slower and hoped[wanted].delay(load) < delay
        usual = LEADER if load <= policy.up_to else fastest(load)
        self.reason = EXPLORE if self._exploring else usual
        return wanted

    def begin_planning(self, now: float, *, has_rivals: bool) -> bool:
        """Begin to choose the batch limits and the policy again, if due. True while it is."""
        if self._planning is None:
            count = min(len(self._records), max(WINDOW, WINDOW_ROUNDS * self._peak_load))
            share = NEW_SHARE if has_rivals else LONE_REPLICA_SHARE
            # A new leader may owe its place to optimism, so it is checked again soon.
            due = self._new_records > min(share * count, self._led_for / 2)
            due |= self._new_seconds > share * self.traffic.seconds
            if due and now - self._replayed_at >= count / RECORDS_PER_SECOND:
                self._new_records = self._peak_load = 0
                self._new_seconds, self._replayed_at = 0.0, now
                self._planning = self._plan(Traffic(islice(reversed(self._records), count)))
        return self._planning is not None

    def plan(self) -> bool:
        """Take the next step. True if it was the last."""
        assert self._planning
        if done := next(self._planning):
            self._planning = None
        return done

    def _plan(self, seen: Traffic) -> Iterator[bool]:
        """It yields between engines, since nothing else in the gateway runs during a step."""
        traffic, alone = seen.denser(HEADROOM), {}
        for replica, gear in self._gears()[0].items():
            limit, alone[replica] = best_limit(traffic, gear.speeds)
            replica.occupancy.limit = limit if limit < replica.forecast.slots else math.inf
            yield False
        self.traffic = seen
        self.refresh()
        if len(alone) > 1 and alone.keys() == set(self._contenders()):
            policy = leader(traffic, *self._gears(), alone, self._policy, self._load)
            if policy.stay is not self._policy.stay:
                self._led_for = 0
            self._policy = policy
            self.refresh()
            yield False
        yield True

    @property
    def is_busy(self) -> bool:
        """True if it has work to do even without requests."""
        return self.is_settling or self._planning is not None

    def _contenders(self) -> list[ReplicaState]:
        best = min(map(_tier, self.replicas))
        return [replica for replica in self.replicas if _tier(replica) == best]

    def _gears(self) -> tuple[Gears, Gears]:
        """The contenders at the speeds that are hoped for, and at those that are expected."""
        if self._known_gears is None:
            incumbent, hoped, expected = self._policy.stay or self._gear, {}, {}
            for replica in self._contenders():
                forecast, limit = replica.forecast, replica.occupancy.limit
                if replica is not self._gear:
                    forecast = forecast.slower(1 / (1 - CACHE_MARGIN * self.traffic.reuse**2))
                speeds = Speeds(forecast)
                caches = self.traffic.cache_seconds(speeds, self.traffic.ended_at)
                bias = partial(self._optimism.bias, replica, incumbent=replica is incumbent)
                hoped[replica] = Gear(Speeds(forecast, bias), limit, caches)
                expected[replica] = Gear(speeds, limit, caches)
            self._known_gears = hoped, expected
        return self._known_gears


class Gearbox:
    def __init__(self) -> None:
        self.groups: list[DeviceGroup] = []
        self.group_of: dict[ReplicaState, DeviceGroup] = {}
        """Where each replica serves, or last did."""
        self.has_choice = False
        """More than one is ready, so the load may change where a request goes."""
        self.load = 1
        """The load for which they were ranked."""
        self.optimism = Optimism()
        self._by_device: dict[str, DeviceGroup] = {}
        """A group outlives its replicas, so that a swap keeps the record of the traffic."""

    def regroup(self, replicas: Sequence[ReplicaState]) -> None:
        found: list[tuple[frozenset[str], list[ReplicaState]]] = []
        for replica in replicas:
            if replica.state is State.READY and replica.spec.role is not Role.PINNED:
                devices = replica.devices or frozenset([replica.label])
                joined = [each for each in found if each[0] & devices]
                found = [each for each in found if not each[0] & devices]
                members = [member for each in joined for member in each[1]]
                found.append((devices.union(*(each[0] for each in joined)), [*members, replica]))
        self.groups = []
        self.group_of = {r: group for r, group in self.group_of.items() if r in replicas}
        for devices, members in found:
            if (group := self._by_device.get(device := min(devices))) is None:
                group = self._by_device[device] = DeviceGroup(self.optimism)
            group.replicas = members
            group.refresh()
            self.groups.append(group)
            self.group_of |= dict.fromkeys(members, group)
        self.has_choice = sum(len(group.replicas) for group in self.groups) > 1

    def rank(self, load: int, now: float) -> list[Shift]:
        self.load = max(1, load)
        shares = zip(self.groups, self._loads(), strict=True)
        return [shift for group, share in shares if (shift := group.rank(share, now))]

    def gears(self, among: Collection[ReplicaState]) -> list[ReplicaState]:
        """The best of these in each device group."""
        allowed = set(among)
        firsts = (next((r for r in g.replicas if r in allowed), None) for g in self.groups)
        return [replica for replica in firsts if replica]

    def engaged(self) -> list[ReplicaState]:
        """Where an ordinary request goes."""
        return self.automatic() or [group.replicas[0] for group in self.groups]

    def automatic(self) -> list[ReplicaState]:
        return [g.replicas[0] for g in self.groups if g.replicas[0].spec.role is Role.AUTO]

    def _loads(self) -> list[int]:
        """The load, divided among the device groups by their throughput."""
        groups = [group.replicas for group in self.groups]
        if len(groups) == 1 or all(len(group) == 1 for group in groups):
            return [self.load] * len(groups)
        rates = [
            (group[0].spec.role is Role.AUTO) / min(r.forecast.delay(self.load) for r in group)
            for group in groups
        ]
        total = sum(rates)
        return [max(1, round(self.load * rate / total)) if total else self.load for rate in rates]


def _tier(replica: ReplicaState) -> tuple[bool, bool, bool]:
    """Speed decides only among replicas of the same tier."""
    return replica.spec.role is Role.FALLBACK, replica.retired, replica.latency_model.unknown


def _takeover(replica: ReplicaState, gone: ReplicaState) -> Reason:
    if replica.last_start and replica.ready_at >= gone.since:
        return replica.last_start.reason
    return Reason(Why.LOADED, f"{gone.name} is no longer serving")
