"""Where does this request go now? To the gear that finishes it soonest, or nowhere yet."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from operator import itemgetter

from gateway.scheduling.eligibility import Need
from gateway.scheduling.gearbox import Gearbox, fastest
from gateway.scheduling.runner import Runner
from gateway.scheduling.types import Reason, Role, State, Why

# Copies predicted within this of the best are alike but for noise, so their counts decide.
ALIKE = 1.5
# A free slot may be this much slower than a wait, since the length of a wait is only a guess.
BIRD_IN_HAND = 1.25

PINNED = Reason(Why.PINNED, "named in the request")
FAILOVER = Reason(Why.FAILOVER, "sent again after an engine failed it")
FALLBACK = Reason(Why.FALLBACK, "no other variant can serve it")
ONLY = Reason(Why.ONLY, "the only variant that can serve it")
LOADED = Reason(Why.LOADED, "the only variant loaded")
OVERFLOW = Reason(Why.OVERFLOW, "sooner here than on the busier device")
SIDE_TASK = Reason(Why.SIDE_TASK, "a side task uses what is loaded")
AFFINITY = Reason(Why.AFFINITY, "the conversation's prompt is cached here")
EXPLORE = Reason(Why.EXPLORE, "checking whether this variant is faster")


@dataclass(slots=True)
class Options:
    """What is open to one need, until an engine changes state or the gears are ranked again."""

    candidates: list[Runner]
    ready: frozenset[Runner]
    gears: list[Runner]
    reason: Reason


def options_for(need: Need, candidates: list[Runner], gearbox: Gearbox) -> Options:
    ready = [r for r in candidates if r.state is State.READY and r.context >= need.min_context]
    if need.pin is not None:
        return Options(candidates, frozenset(ready), ready, PINNED)
    if need.avoid:
        reason = FAILOVER
    elif candidates[0].variant.role is Role.FALLBACK:
        reason = FALLBACK
    elif len({runner.name for runner in candidates}) == 1:
        reason = ONLY
    elif len({runner.name for runner in ready}) == 1:
        reason = LOADED
    else:
        reason = fastest(gearbox.level)
    return Options(candidates, frozenset(ready), gearbox.gears(ready), reason)


def has_slot(runner: Runner, *, pinned: bool) -> bool:
    """A pinned request may fill every slot, which is how `bench` measures past the useful limit."""
    running = runner.occupancy.running
    if pinned:
        return running < runner.forecast.slots
    if running and runner.occupancy.cache_full:
        return False
    return running < runner.forecast.admitted(running + 1)


def soonest(gears: Sequence[Runner], waiting: int, *, pinned: bool) -> Runner | None:
    """`None` if all are full, or if it is better to wait for a full one.

    Taking a slow device's slot shortens the whole line, so it is weighed against the wait of the
    last in line and not of the first.
    """
    if len(gears) == 1:
        return gears[0] if has_slot(gears[0], pinned=pinned) else None
    free: list[tuple[float, int, Runner]] = []
    full_rate, full_latency = 0.0, inf
    for gear in gears:
        occupancy = gear.occupancy
        load = occupancy.running + occupancy.foreign
        if has_slot(gear, pinned=pinned):
            free.append((gear.forecast.latency(load + 1), load, gear))
        else:
            latency = gear.forecast.latency(load)
            full_rate += occupancy.running / latency
            full_latency = min(full_latency, latency)
    if not free:
        return None
    seconds, _, best = min(free, key=itemgetter(0))
    if full_rate and seconds > BIRD_IN_HAND * full_latency + max(1, waiting) / full_rate:
        return None
    alike = [entry for entry in free if entry[0] <= seconds * ALIKE and entry[2].name == best.name]
    if len(alike) == 1:
        return best
    return min(alike, key=lambda entry: (entry[1], entry[2].occupancy.used_at))[2]


def is_overflow(runner: Runner, gears: Sequence[Runner]) -> bool:
    """Whether another variant would have had the request if it were not busy."""
    alone = runner.forecast.latency(1)
    return any(
        gear.name != runner.name and gear.occupancy.running and gear.forecast.latency(1) < alone
        for gear in gears
    )
