"""Follows the leader: replays recent traffic under each policy, and picks the one that did best.

Staying on one engine is always among the policies, so the leader cannot do much worse than the
best engine alone.
"""

import math
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple, TypeAlias

from gateway.scheduling.replay import Gear, Outcome, Speeds, Traffic, replay
from gateway.scheduling.replica import ReplicaState

# A rival must be this much faster at a steady load. It is above the noise of a prediction.
SHIFT_MARGIN = 0.04
# The gain that a replay must show for a new policy, and for a lower batch limit. Less is noise.
POLICY_MARGIN = 0.02
LIMIT_MARGIN = 0.03
# A replay knows nothing of prompts that fall out of a full cache, and they blur what is measured of
# batches. So a change must gain up to this much more, as more of the prompts are reused.
CACHE_MARGIN = 0.5
# Optimism may prove wrong, and a queue builds up before that shows. So a policy's cost is this far
# from the optimistic one towards the expected one.
RISK_SHARE = 0.3
# The batch limits, and the loads for a shift, that are tried. Two always run, so that a long answer
# blocks nobody.
LOADS = (2, 4, 8, 16, 32, 64, 128)


Gears: TypeAlias = Mapping[ReplicaState, Gear]


class Policy(NamedTuple):
    """Stay on one replica while the load is at most `up_to`. Above that, follow the load."""

    stay: ReplicaState | None = None
    up_to: int = 0

    def choice(self, load: int, hoped: Gears, expected: Gears, gear: object = None) -> ReplicaState:
        """`hoped` has the gears with optimism, and `gear` is the replica in use, if any.

        A load above anything that a policy has seen is the worst time to try an engine out.
        """
        if self.stay and load <= self.up_to:
            return self.stay
        gears = expected if self.stay else hoped
        return min(gears, key=lambda r: gears[r].delay(load) * (1 - SHIFT_MARGIN * (r is gear)))


FOLLOW_THE_LOAD = Policy()


def best_limit(traffic: Traffic, speeds: Speeds) -> tuple[int, Outcome]:
    """The highest batch limit that no lower one clearly beats, and the outcome with it."""
    slots, margin = speeds.forecast.slots, LIMIT_MARGIN + CACHE_MARGIN * traffic.reuse**2
    best = slots, (unlimited := Gear(speeds, slots).alone(traffic))
    for limit in reversed(LOADS):
        if limit < min(slots, unlimited.peak_load):
            limited = Gear(speeds, limit).alone(traffic)
            if limited.cost < best[1].cost * (1 - margin):
                best = limit, limited
            elif limited.cost > best[1].cost * (1 + LIMIT_MARGIN):
                break
    return best


def leader(
    traffic: Traffic,
    hoped: Gears,
    expected: Gears,
    alone: Mapping[ReplicaState, Outcome],
    incumbent: Policy,
    load: int,
) -> Policy:
    """`alone` has the hoped-for outcome on each replica. `load` is the present one."""

    @cache
    def choice(policy: Policy, load: int) -> ReplicaState:
        return policy.choice(load, hoped, expected)

    def replayed(policy: Policy, gears: Gears) -> float:
        return replay(traffic, cache(lambda n: gears[choice(policy, n)])).cost

    @cache
    def hoped_cost(policy: Policy) -> float:
        outcome = alone[first := choice(policy, 1)]
        loads = range(policy.up_to + 1, outcome.peak_load + 1)
        shifts = any(choice(policy, n) is not first for n in loads)
        return replayed(policy, hoped) if shifts else outcome.cost

    def charged(policy: Policy, seconds: float) -> float:
        # Following the load wins a close call too, since it needs no replay to notice a change.
        seconds *= 1 - POLICY_MARGIN * (policy.stay in (None, incumbent.stay))
        gear = choice(policy, load)
        return seconds + (0 if gear is choice(incumbent, load) else hoped[gear].cache_seconds)

    policies = [FOLLOW_THE_LOAD]
    best_alone = min(alone, key=lambda replica: alone[replica].cost)
    for stay in dict.fromkeys(
        [best_alone, choice(FOLLOW_THE_LOAD, 1), incumbent.stay or best_alone]
    ):
        peak = alone[stay].peak_load
        lower = [n for n in LOADS if n < peak and choice(Policy(stay), n) is not stay]
        if choice(Policy(stay), peak) is stay:
            lower = []  # Leaving it on the way up would only mean coming back.
        policies += [Policy(stay, up_to) for up_to in (peak, *reversed(lower))]

    best, least = FOLLOW_THE_LOAD, math.inf
    for policy in sorted(policies, key=lambda each: charged(each, hoped_cost(each))):
        if charged(policy, at_best := hoped_cost(policy)) >= least:
            break
        cost = charged(policy, at_best + RISK_SHARE * (replayed(policy, expected) - at_best))
        if cost < least:
            best, least = policy, cost
    return best
