"""Follows the leader: replays recent traffic under each policy, and picks the one that did best.

Staying on one engine is always among the policies, so the leader cannot do much worse than the
best engine alone.
"""

import math
from collections.abc import Callable, Mapping
from functools import cache
from typing import NamedTuple

from gateway.scheduling.replay import Gear, Outcome, Speeds, Traffic, replay
from gateway.scheduling.replica import ReplicaState

# The gain that a replay must show for a new policy, and for a lower batch limit. Less is noise.
POLICY_MARGIN = 0.02
LIMIT_MARGIN = 0.03
# Optimism may prove wrong, and a queue builds up before that shows. So a policy's cost is this far
# from the optimistic one towards the expected one.
RISK_SHARE = 0.3
# The batch limits, and the loads for a shift, that are tried. Two always run, so that a long answer
# blocks nobody.
LOADS = (2, 4, 8, 16, 32, 64, 128)


class Policy(NamedTuple):
    """Stay on one replica while the load is at most `up_to`. Above that, follow the load."""

    stay: ReplicaState | None = None
    up_to: int = 0

    def choice(self, load: int, fastest: Callable[[int], ReplicaState]) -> ReplicaState:
        return self.stay if self.stay and load <= self.up_to else fastest(load)


FOLLOW_THE_LOAD = Policy()


def best_limit(traffic: Traffic, speeds: Speeds) -> tuple[int, Outcome]:
    """The highest batch limit that no lower one clearly beats, and the outcome with it."""

    def outcome(limit: int) -> Outcome:
        gear = Gear(speeds, limit)
        return replay(traffic, lambda _: gear)

    slots = speeds.forecast.slots
    best = slots, (unlimited := outcome(slots))
    for limit in reversed(LOADS):
        if limit < min(slots, unlimited.peak_load):
            limited = outcome(limit)
            if limited.cost < best[1].cost * (1 - LIMIT_MARGIN):
                best = limit, limited
            elif limited.cost > best[1].cost * (1 + LIMIT_MARGIN):
                break
    return best


def leader(
    traffic: Traffic,
    gears: Mapping[ReplicaState, Gear],
    alone: Mapping[ReplicaState, Outcome],
    incumbent: Policy,
    load: int,
) -> Policy:
    """`alone` has the traffic's outcome on each replica. `load` is the present one."""

    @cache
    def fastest(load: int) -> ReplicaState:
        return min(alone, key=lambda replica: gears[replica].delay(load))

    def replayed(policy: Policy, gears: Mapping[ReplicaState, Gear]) -> float:
        return replay(traffic, cache(lambda n: gears[policy.choice(n, fastest)])).cost

    @cache
    def hoped_cost(policy: Policy) -> float:
        first = policy.choice(1, fastest)
        loads = range(policy.up_to + 1, alone[first].peak_load + 1)
        shifts = any(fastest(n) is not first for n in loads)
        return replayed(policy, gears) if shifts else alone[first].cost

    def charged(policy: Policy, seconds: float) -> float:
        # Following the load wins a close call too, since it needs no replay to notice a change.
        seconds *= 1 - POLICY_MARGIN * (policy.stay in (None, incumbent.stay))
        if (gear := policy.choice(load, fastest)) is not incumbent.choice(load, fastest):
            seconds += gears[gear].cache_seconds
        return seconds

    policies = [FOLLOW_THE_LOAD]
    best_alone = min(alone, key=lambda replica: alone[replica].cost)
    for replica in dict.fromkeys([best_alone, fastest(1), incumbent.stay or best_alone]):
        if outcome := alone.get(replica):
            loads = [n for n in LOADS if n < outcome.peak_load and fastest(n) is not replica]
            policies += [Policy(replica, up_to) for up_to in (outcome.peak_load, *reversed(loads))]

    expected = {
        r: Gear(Speeds(g.speeds.forecast), g.limit, g.cache_seconds) for r, g in gears.items()
    }
    best, least = FOLLOW_THE_LOAD, math.inf
    for policy in sorted(policies, key=lambda each: charged(each, hoped_cost(each))):
        hoped = hoped_cost(policy)
        if charged(policy, hoped) >= least:
            break
        if (
            cost := charged(policy, hoped + RISK_SHARE * (replayed(policy, expected) - hoped))
        ) < least:
            best, least = policy, cost
    return best
