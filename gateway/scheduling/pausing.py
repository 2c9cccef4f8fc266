"""What pausing one answer would cost and save, and where the answer could go on."""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec.structs import replace

from engines.spec import Feature
from gateway.scheduling.eligibility import Need
from gateway.scheduling.latency_model import Work
from gateway.scheduling.queue import Ticket
from gateway.scheduling.replica import ReplicaState
from gateway.scheduling.types import Priority, Request, Role, Sample

if TYPE_CHECKING:
    from gateway.scheduling.model import ModelState

# An answer may be set back this often in a row. After that it keeps each slot for as long as it has
# lost in all, so that the time doubles until it is enough to get somewhere.
FREE_SETBACKS = 3
MIN_PROTECTED_SECONDS = 1.0


def replica_of(ticket: Ticket) -> ReplicaState:
    assert ticket.slot
    return ticket.slot[0]


def running_seconds(ticket: Ticket, now: float) -> float:
    assert ticket.slot
    return now - ticket.slot[1].now


def answer_seconds(request: Request, tokens: float, replica: ReplicaState) -> float:
    """To read the request's prompt and write this many tokens, beside what runs there now."""
    running = max(1, replica.occupancy.in_flight)
    return replica.forecast.seconds(Work(request.prompt_tokens, tokens), running)


def remaining_seconds(model: ModelState, ticket: Ticket, now: float) -> float:
    """Lengths are heavy-tailed: an answer that has outlasted a typical one has as long again."""
    request, replica, written = ticket.request, replica_of(ticket), ticket.written_tokens
    elapsed = running_seconds(ticket, now)
    expected = max(model.demand.typical.output - written, written)
    writing = elapsed - replica.forecast.first_token_seconds(Work(request.prompt_tokens, 0))
    seconds = max(answer_seconds(request, expected, replica) - elapsed, writing)
    if request.max_tokens is None:
        return seconds
    at_most = answer_seconds(request, request.max_tokens - written, replica) - elapsed
    # If it is overdue, the engine is slower than predicted, and the longer the more so.
    return min(seconds, abs(at_most))


def reread_seconds(ticket: Ticket, target: ReplicaState, now: float) -> float:
    """The work that a pause now would have the target do again."""
    request, source, elapsed = ticket.request, replica_of(ticket), running_seconds(ticket, now)
    reading = source.forecast.first_token_seconds(Work(request.prompt_tokens, 0))
    if request.begins_again or elapsed <= reading:
        return elapsed
    each = answer_seconds(request, 1, source) - answer_seconds(request, 0, source)
    written = (elapsed - reading) / each if each > 0 else 0
    return target.forecast.first_token_seconds(Work(request.prompt_tokens + written, 0))


def protected_seconds(ticket: Ticket, now: float) -> float:
    """How much longer it must be left alone, or it might never end."""
    if ticket.setbacks < FREE_SETBACKS:
        return 0.0
    return max(0.0, max(MIN_PROTECTED_SECONDS, ticket.lost_seconds) - running_seconds(ticket, now))


def can_move(ticket: Ticket, target: ReplicaState, now: float) -> bool:
    """True if it can be paused now, and go on at the target from where it is."""
    if not ticket.pausable or ticket.request.begins_again or protected_seconds(ticket, now):
        return False
    return target.id not in ticket.need.avoid and can_serve(target, need_after_pause(ticket))


def _is_lasting_batch(request: Request) -> bool:
    """True of a low-priority answer that would keep its slot, whoever else wanted it."""
    return request.priority is Priority.LOW and not request.pausable and request.max_tokens != 1


def must_leave_slot(model: ModelState, ticket: Ticket, replica: ReplicaState) -> bool:
    """Such answers do not get all of a replica's slots, so that an urgent request finds one."""
    if not _is_lasting_batch(ticket.request):
        return False
    alike = (each for each in model.running.values() if _is_lasting_batch(each.request))
    return 0 < replica.forecast.slots - 1 <= sum(replica_of(each) is replica for each in alike)


def need_after_pause(ticket: Ticket, *, begun: bool = True) -> Need:
    """An answer that has begun keeps the features that it has had, and a seed keeps its variant."""
    need, source = ticket.need, replica_of(ticket)
    if begun and not ticket.request.begins_again:
        kept = source.spec.features & (need.wants | {Feature.CONTINUATION})
        need = replace(need, features=need.features | kept)
    return replace(need, pin=source.name) if ticket.request.seeded else need


def can_serve(replica: ReplicaState, need: Need) -> bool:
    """True if it has the features and the context, whatever its state."""
    spec = replica.spec
    return (
        (replica.name == need.pin if need.pin else spec.role is not Role.PINNED)
        and need.features <= spec.features
        and (need.adapter is None or need.adapter in spec.adapters)
        and replica.context >= max(need.min_context, need.preferred_context)
    )


def note_pause(model: ModelState, ticket: Ticket, sample: Sample | None, now: float) -> None:
    """Call before it gives up its slot. It has made progress if it wrote for as long as it read."""
    seconds = running_seconds(ticket, now)
    if sample and seconds >= 2 * sample.first_token_seconds:
        ticket.setbacks, ticket.lost_seconds = 0, 0.0
    else:
        ticket.setbacks, ticket.lost_seconds = ticket.setbacks + 1, ticket.lost_seconds + seconds
    request, written = ticket.request, sample.output_tokens if sample else 0
    longer = model.need_of(replace(request, prompt_tokens=request.prompt_tokens + written))
    need = need_after_pause(ticket, begun=written > 0)
    ticket.need = replace(need, preferred_context=longer.preferred_context)
    ticket.request, ticket.paused_at = replace(request, resumed=True), now
