"""Follows the leader: replays recent traffic under each policy, and picks the one that did best.

Staying on one engine is always among the policies, so the leader cannot do much worse than the
best engine alone.
"""

from collections.abc import Callable, Mapping
from functools import cache
from typing import NamedTuple

from gateway.scheduling.replay import Gear, Outcome, Speeds, Traffic, replay
from gateway.scheduling.replica import ReplicaState

# The gain that a replay must show for a new policy, and for a lower batch limit. Less is noise.
POLICY_MARGIN = 0.02
LIMIT_MARGIN = 0.03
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
    now: float,
) -> Policy:
    """`alone` has the traffic's outcome on each replica. `load` is the present one."""

    @cache
    def fastest(load: int) -> ReplicaState:
        return min(alone, key=lambda replica: gears[replica].delay(load))

    def cost(policy: Policy) -> float:
        first = policy.choice(1, fastest)
        outcome = alone[first]
        if any(fastest(n) is not first for n in range(policy.up_to + 1, outcome.peak_load + 1)):
            outcome = replay(traffic, cache(lambda n: gears[policy.choice(n, fastest)]))
        # Following the load wins a close call too, since it needs no replay to notice a change.
        seconds = outcome.cost * (1 - POLICY_MARGIN * (policy.stay in (None, incumbent.stay)))
        if (gear := policy.choice(load, fastest)) is not incumbent.choice(load, fastest):
            seconds += traffic.cache_seconds(gears[gear].speeds, now)
        return seconds

    policies = [FOLLOW_THE_LOAD]
    best_alone = min(alone, key=lambda replica: alone[replica].cost)
    for replica in dict.fromkeys([best_alone, fastest(1), incumbent.stay or best_alone]):
        if outcome := alone.get(replica):
            loads = [n for n in LOADS if n < outcome.peak_load and fastest(n) is not replica]
            policies += [Policy(replica, up_to) for up_to in (outcome.peak_load, *reversed(loads))]
    return min(policies, key=cost)
