"""Which ready replica gets a request: a device group's gear, or one that has its prompt cached."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter

from gateway.scheduling.affinity import Affinity, worth_staying
from gateway.scheduling.eligibility import Need
from gateway.scheduling.gearbox import Gearbox, fastest
from gateway.scheduling.latency_model import Work
from gateway.scheduling.replica import ReplicaState
from gateway.scheduling.types import Priority, Reason, Request, Role, State, Why

# Replicas predicted within this ratio of the best differ only by noise, so their counts decide.
ALIKE = 1.5
# A free slot may be this much slower than a wait, since the length of a wait is only a guess.
FREE_SLOT_MARGIN = 1.25
# A replica of unknown speed gets this many requests. An engine's first answer is often its slowest.
CALIBRATIONS = 2

PINNED = Reason(Why.PINNED, "named in the request")
FAILOVER = Reason(Why.FAILOVER, "sent again after an engine failed it")
FALLBACK = Reason(Why.FALLBACK, "no other variant can serve it")
ONLY = Reason(Why.ONLY, "the only variant that can serve it")
LOADED = Reason(Why.LOADED, "the only variant loaded")
OVERFLOW = Reason(Why.OVERFLOW, "sooner here than on the busier device")
SIDE_TASK = Reason(Why.SIDE_TASK, "a side task uses what is loaded")
AFFINITY = Reason(Why.AFFINITY, "its prompt is cached here")
CALIBRATE = Reason(Why.EXPLORE, "measuring a variant whose speed is unknown")


@dataclass(slots=True)
class RouteOptions:
    """Where one need can go. Valid until a replica changes state or the gears are ranked again."""

    candidates: list[ReplicaState]
    ready: frozenset[ReplicaState]
    gears: list[ReplicaState]
    reason: Reason
    by_speed: bool = False
    """Several variants are ready, so their ranking decides."""


def options_for(need: Need, candidates: list[ReplicaState], gearbox: Gearbox) -> RouteOptions:
    ready = [r for r in candidates if r.state is State.READY and r.context >= need.min_context]
    if need.pin is not None:
        return RouteOptions(candidates, frozenset(ready), ready, PINNED)
    by_speed = False
    if need.avoid:
        reason = FAILOVER
    elif candidates[0].spec.role is Role.FALLBACK:
        reason = FALLBACK
    elif len({replica.name for replica in candidates}) == 1:
        reason = ONLY
    elif len({replica.name for replica in ready}) == 1:
        reason = LOADED
    else:
        reason, by_speed = fastest(gearbox.load), True
    return RouteOptions(candidates, frozenset(ready), gearbox.gears(ready), reason, by_speed)


class Router:
    def __init__(self, gearbox: Gearbox) -> None:
        self.affinity = Affinity()
        self._gearbox = gearbox
        self._calibrations: Counter[ReplicaState] = Counter()

    def forget(self, replica: ReplicaState) -> None:
        self.affinity.forget(replica)
        del self._calibrations[replica]

    def choose(
        self, request: Request, work: Work, options: RouteOptions, waiting: int
    ) -> tuple[ReplicaState, Reason] | None:
        """`None` if the request should wait, behind or among the `waiting` others."""
        pinned, has_choice = request.pin is not None, len(options.ready) > 1
        if has_choice and (unmeasured := self._to_calibrate(request, options)):
            return unmeasured, CALIBRATE
        unlimited = pinned or request.priority is Priority.HIGH
        if (gear := soonest(options.gears, waiting, unlimited=unlimited)) is None:
            return None
        if request.side_task and not pinned:
            return gear, SIDE_TASK
        if not has_choice:
            return gear, options.reason
        if holder := self._better_holder(request, work, options, gear):
            return holder, PINNED if pinned else AFFINITY
        if len(options.gears) > 1 and is_overflow(gear, options.gears):
            return gear, OVERFLOW
        group = self._gearbox.group_of[gear] if options.by_speed else None
        if group and len(group.replicas) > 1 and group.replicas[0] is gear:
            return gear, group.reason
        return gear, options.reason

    def _to_calibrate(self, request: Request, options: RouteOptions) -> ReplicaState | None:
        if not options.by_speed or request.retry or request.side_task:
            return None
        for replica in options.candidates:
            wanted = replica.latency_model.unknown and self._calibrations[replica] < CALIBRATIONS
            if wanted and replica in options.ready and has_slot(replica, unlimited=False):
                self._calibrations[replica] += 1
                return replica
        return None

    def _better_holder(
        self, request: Request, work: Work, options: RouteOptions, gear: ReplicaState
    ) -> ReplicaState | None:
        """A replica that has more of the prompt cached than the gear, if that is worth it."""
        found = {
            r: cached for r, cached in self.affinity.find(request).items() if r in options.ready
        }
        holder = max(found, key=lambda r: (found[r].tokens, r is gear), default=None)
        if holder is gear:
            found[gear].lost_seconds = 0.0
        if (
            holder is None
            or holder is gear
            or not has_slot(holder, unlimited=request.pin is not None)
        ):
            return None
        if request.resumed and holder.devices & gear.devices:
            return None  # It was paused in order to leave that engine.
        if gear in found:
            work = Work(work.prompt, work.output, min(work.prompt, found[gear].tokens))
        stays = worth_staying(found[holder], holder, gear, work, self._gearbox.load)
        return holder if stays else None


def has_slot(replica: ReplicaState, *, unlimited: bool) -> bool:
    """An `unlimited` request may fill every slot, which is how `bench` passes the batch limit."""
    occupancy, running = replica.occupancy, replica.occupancy.running
    if running >= replica.forecast.slots:
        return False
    if unlimited or not running:
        return True
    return not occupancy.cache_full and (running < occupancy.limit or occupancy.overdue > 0)


def soonest(gears: Sequence[ReplicaState], waiting: int, *, unlimited: bool) -> ReplicaState | None:
    """The gear that would finish a request soonest, or `None` if the request should wait.

    Taking a slow device's slot shortens the whole queue, so it is weighed against the wait of the
    last request in the queue and not of the first.
    """
    if len(gears) == 1:
        return gears[0] if has_slot(gears[0], unlimited=unlimited) else None
    free: list[tuple[float, int, ReplicaState]] = []
    full_rate, full_latency = 0.0, math.inf
    for gear in gears:
        load = gear.occupancy.in_flight
        if has_slot(gear, unlimited=unlimited):
            free.append((gear.forecast.latency(load + 1), load, gear))
        else:
            latency = gear.forecast.latency(load)
            full_rate += gear.occupancy.running / latency
            full_latency = min(full_latency, latency)
    if not free:
        return None
    seconds, _, best = min(free, key=itemgetter(0))
    if full_rate and seconds > FREE_SLOT_MARGIN * full_latency + max(1, waiting) / full_rate:
        return None
    alike = [entry for entry in free if entry[0] <= seconds * ALIKE and entry[2].name == best.name]
    if len(alike) == 1:
        return best
    return min(alike, key=lambda entry: (entry[1], entry[2].occupancy.used_at))[2]


def is_overflow(replica: ReplicaState, gears: Sequence[ReplicaState]) -> bool:
    """True if a variant that is faster for a lone request is busy."""
    alone = replica.forecast.latency(1)
    return any(
        gear.name != replica.name and gear.occupancy.running and gear.forecast.latency(1) < alone
        for gear in gears
    )
