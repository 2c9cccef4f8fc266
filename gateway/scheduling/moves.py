"""Ends a shift at once, by moving the answers that it left behind to the new gear.

Until the last of them ends, the old engine keeps a share of the device. So they move together or
not at all.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from gateway.scheduling.latency_model import MIN_SECONDS, Work
from gateway.scheduling.pausing import (
    can_move,
    remaining_seconds,
    replica_of,
    reread_seconds,
    running_seconds,
)
from gateway.scheduling.queue import Ticket
from gateway.scheduling.replica import ReplicaState
from gateway.scheduling.routing import RouteOptions

if TYPE_CHECKING:
    from gateway.scheduling.model import ModelState


def end_shifts(model: ModelState, now: float) -> None:
    for group in model.gearbox.groups:
        gear, *others = group.replicas
        for old in others:
            # One whose speed is unknown was given its requests in order to be measured.
            if old.occupancy.running and not old.latency_model.unknown:
                left = [ticket for ticket in model.running.values() if replica_of(ticket) is old]
                movable = all(_would_go_to(gear, model, ticket, now) for ticket in left)
                if movable and _pays(model, left, gear, now - group.shifted_at, now):
                    for ticket in left:
                        model.pause(ticket, group.reason)


def _would_go_to(gear: ReplicaState, model: ModelState, ticket: Ticket, now: float) -> bool:
    options = model.options(ticket.need, now)
    return (
        isinstance(options, RouteOptions) and gear in options.gears and can_move(ticket, gear, now)
    )


def _pays(
    model: ModelState, left: list[Ticket], gear: ReplicaState, split_seconds: float, now: float
) -> bool:
    """True if the device is done with them sooner on the gear, though it reads them again.

    They are taken to need a typical answer's time, or as long again as they have split the device.
    """
    if len(left) > min(gear.occupancy.limit, gear.forecast.slots):
        return False
    old, typical = replica_of(left[0]), model.demand.typical
    writing, there = Work(typical.prompt, typical.output, typical.prompt), gear.occupancy.running
    here = max(MIN_SECONDS, old.forecast.seconds(writing, len(left)))
    added = gear.forecast.seconds(writing, there + len(left))
    added -= gear.forecast.seconds(writing, there) if there else 0.0
    longest = reading = 0.0
    for ticket in left:
        prompt, elapsed = Work(ticket.request.prompt_tokens, 0), running_seconds(ticket, now)
        unread = old.forecast.first_token_seconds(prompt) - elapsed
        expected = max(here, min(-unread, split_seconds) / 2)
        longest = max(longest, min(expected, remaining_seconds(model, ticket, now)))
        again = max(gear.forecast.first_token_seconds(prompt), reread_seconds(ticket, gear, now))
        reading += again - max(0.0, unread)
    return reading + longest * added / here < longest
