"""Whose memory may a wish take, and when? Idle engines go first; busy ones get their turn."""

import math
from collections.abc import Iterable, Mapping

from gateway.scheduling.lifecycle import COMING, GOING
from gateway.scheduling.pool import Pool
from gateway.scheduling.runner import Runner
from gateway.scheduling.types import State
from gateway.scheduling.wishes import Force, Wish

# A turn of 2.7 starts keeps loading to 27% of the time. With 60 s starts a request then waits at
# most 282 s, inside the default `max_wait`.
TURN_IN_STARTS = 2.7
LEAST_TURN_SECONDS = 4.0
# A turn is cut short to leave this share of `max_wait` for draining and for a slow start.
SPARE_WAIT_SHARE = 0.05
# An engine is idle once it has been unused for this many of its clients' pauses. The least covers
# a client that sends its next request as soon as it has read the last.
IDLE_IN_PAUSES = 3.0
LEAST_IDLE_SECONDS = 0.25
# How much it is wanted halves over this long without use.
INTEREST_SECONDS = 60.0


def evictable(
    runner: Runner,
    wish: Wish,
    residents: Iterable[Runner],
    pools: Mapping[str, Pool],
    max_wait_seconds: float,
    now: float,
) -> dict[Runner, bool]:
    """Those that may leave for it, cheapest first, and whether each may leave now."""
    deadline = wish.since + max_wait_seconds * (1 - SPARE_WAIT_SHARE) - runner.return_seconds
    found: dict[Runner, bool] = {}
    for other in residents if wish.force > Force.SPARE else ():
        if other is runner or not other.held or other.departure or other.state in GOING:
            continue
        kin, idle = other.model == runner.model, _is_idle(other, pools[other.model], now)
        if wish.force is Force.NOW:
            found[other] = other.state not in COMING
        elif wish.force is Force.TURN:
            found[other] = idle or _has_had_its_turn(other, runner, deadline, now)
        elif other.variant.resident and not other.retired:
            continue
        elif (wish.force is Force.SWAP and other.state not in COMING) if kin else idle:
            found[other] = True
    order = sorted(found, key=lambda r: (r.variant.resident, not found[r], worth(r, now)))
    return {other: found[other] for other in order}


def worth(runner: Runner, now: float) -> float:
    """What it costs to bring back, weighed by how much it is wanted."""
    if runner.retired:
        return -math.inf
    unused_seconds = 0.0 if runner.occupancy.running else now - runner.occupancy.used_at
    interest = (1 + runner.occupancy.running) / (1 + unused_seconds / INTEREST_SECONDS)
    return (runner.wake_time if runner.can_sleep else runner.start_time).seconds * interest


def _is_idle(runner: Runner, pool: Pool, now: float) -> bool:
    if runner.state is not State.READY:
        return runner.state is State.ASLEEP
    # Waiting longer for its next request than it takes to restart could not pay.
    patience = min(IDLE_IN_PAUSES * pool.demand.pause_seconds, runner.start_time.seconds)
    unused_seconds = now - runner.occupancy.used_at
    return not runner.occupancy.running and unused_seconds >= max(patience, LEAST_IDLE_SECONDS)


def _has_had_its_turn(resident: Runner, newcomer: Runner, deadline: float, now: float) -> bool:
    if resident.state is not State.READY:
        return False
    back = (resident.wake_time if resident.can_sleep else resident.start_time).seconds
    # A start time that is only a prior is no reason to keep anyone waiting.
    there = back if newcomer.start_time.measured_seconds is None else newcomer.return_seconds
    turn_seconds = TURN_IN_STARTS * (back + there) / 2
    over_at = min(resident.ready_at + turn_seconds, deadline)
    return now >= max(over_at, resident.ready_at + LEAST_TURN_SECONDS)
