"""The order of waiting requests. Clients take turns, and priority is a limited head start."""

import math
from collections import OrderedDict
from heapq import heapify, heappop, heappush, nsmallest
from itertools import count, islice
from typing import TypeAlias

from msgspec import Struct

from gateway.scheduling.eligibility import Need
from gateway.scheduling.load import ClockMark
from gateway.scheduling.replica import ReplicaState
from gateway.scheduling.types import Priority, Request, RequestId

# A request is overtaken by at most this many from each client of the next higher priority: about
# one batch, so that priority is felt and nobody starves.
HEAD_START_TURNS = 16
MAX_YIELD_TURNS = 64

_FRONT = -1


class Ticket(Struct, eq=False):
    """A request that is waiting, or that holds a slot."""

    request: Request
    need: Need
    arrived_at: float
    turn: int = 0
    first_turn: int = 0
    """The turn that it was given on arrival, which it may since have traded."""
    yield_turns: int = 0
    """How many later requests of its flow may overtake it, since its prompt is long."""
    entry: int = -1
    """The number of its entry in its subqueue's heap. Any other entry for it is stale."""
    slot: tuple[ReplicaState, ClockMark] | None = None
    pausable: bool = False
    """False too while a pause is under way."""
    written_tokens: int = 0
    """What it had written when it was last paused. `request.prompt_tokens` includes them."""
    paused_at: float = -math.inf
    setbacks: int = 0
    """The pauses in a row that came before it had made progress."""
    lost_seconds: float = 0.0
    """How long it ran before those pauses, in all."""
    preempted_at: float = -math.inf
    """When an answer was last paused to free a slot for it."""

    @property
    def pausing(self) -> bool:
        return self.request.pausable and not self.pausable

    @property
    def expires(self) -> bool:
        """True if `max_wait` applies. Any other request waits for as long as its client does."""
        return self.request.priority is not Priority.LOW and not self.request.resumed


Entry: TypeAlias = tuple[int, int, Ticket]
"""Its place, and a number that breaks ties by age."""


class Subqueue:
    """The waiting requests that have one need."""

    def __init__(self) -> None:
        self.tickets: OrderedDict[RequestId, Ticket] = OrderedDict()
        """By arrival."""
        self.expiring: OrderedDict[RequestId, Ticket] = OrderedDict()
        """Those of them that can time out."""
        self.heap: list[Entry] = []
        """By turn. Stale entries are dropped when they reach the top."""
        self.held_up_at = -math.inf
        """When an answer that is left to finish last held them up. `max_wait` counts from then."""

    def head(self) -> Entry:
        while not _is_current(self.heap[0]):
            heappop(self.heap)
        return self.heap[0]

    def first(self, most: int) -> list[Ticket]:
        return [entry[2] for entry in nsmallest(most, filter(_is_current, self.heap))]

    def oldest(self) -> Ticket:
        return next(iter(self.tickets.values()))

    def next_to_expire(self) -> Ticket | None:
        return next(iter(self.expiring.values()), None)


class Flow:
    """One client's new requests of one priority. Those that were admitted before are in none."""

    def __init__(self, client: str, priority: Priority) -> None:
        self.client, self.priority = client, priority
        self.tickets: OrderedDict[RequestId, Ticket] = OrderedDict()
        """By arrival."""
        self.size_bytes = 0
        self.last_turn = 0


class Queue:
    """Start-time fair queueing for one model. A blocked subqueue holds up no other."""

    def __init__(self) -> None:
        self.by_need: dict[Need, Subqueue] = {}
        self.flows: dict[tuple[str, Priority], Flow] = {}
        self.length = 0
        self.paused = 0
        """How many of them are answers that wait to go on."""
        self._turn = 0
        self._entries = count()

    def push(self, ticket: Ticket) -> None:
        request = ticket.request
        key, head_start = (request.client, request.priority), request.priority * HEAD_START_TURNS
        flow = self.flows.get(key)
        if request.resumed:
            # It goes before its equals, but must not take back the slot that it has given up.
            following = next(iter(flow.tickets.values())).first_turn if flow else self._turn + 1
            place = min(self._turn, following - 1) + head_start
        elif request.retry:
            place = _FRONT
        else:
            flow = flow or self.flows.setdefault(key, Flow(*key))
            ticket.turn = flow.last_turn = max(self._turn, flow.last_turn) + 1
            ticket.first_turn, flow.tickets[request.id] = ticket.turn, ticket
            flow.size_bytes += request.size_bytes
            place = ticket.turn + head_start
        if (waiting := self.by_need.get(ticket.need)) is None:
            waiting = self.by_need[ticket.need] = Subqueue()
        waiting.tickets[request.id] = ticket
        if ticket.expires:
            waiting.expiring[request.id] = ticket
        self._place(ticket, place)
        self.length += 1
        self.paused += request.resumed

    def promote(self, ticket: Ticket) -> None:
        """The next free slot is this request's."""
        self._place(ticket, _FRONT - 1)

    def remove(self, ticket: Ticket, *, served: bool = False) -> None:
        request, waiting = ticket.request, self.by_need[ticket.need]
        ticket.entry = -1
        del waiting.tickets[request.id]
        waiting.expiring.pop(request.id, None)
        if not waiting.tickets:
            del self.by_need[ticket.need]
        elif len(waiting.heap) > 2 * len(waiting.tickets) + 64:
            waiting.heap = list(filter(_is_current, waiting.heap))
            heapify(waiting.heap)
        self.length -= 1
        self.paused -= request.resumed
        if served:
            self._turn = max(self._turn, ticket.turn)

        flow = self.flows.get(key := (request.client, request.priority))
        if flow is None or flow.tickets.pop(request.id, None) is None:
            return
        flow.size_bytes -= request.size_bytes
        if not flow.tickets:
            del self.flows[key]
        elif not served and flow.last_turn == ticket.turn:
            flow.last_turn -= 1

    def in_order(self) -> list[tuple[Need, Subqueue]]:
        """The subqueues, by whose turn it is."""
        for waiting in self.by_need.values():
            self._trade_turns(waiting)
        return sorted(self.by_need.items(), key=lambda item: item[1].head()[:2])

    def _trade_turns(self, waiting: Subqueue) -> None:
        """Give a flow's next turn to its request that is due first. No other flow is affected."""
        place, _, head = waiting.head()
        request = head.request
        if place <= _FRONT or request.retry or request.resumed:
            return
        best, flow = head, self.flows[request.client, request.priority]
        for ticket in islice(flow.tickets.values(), MAX_YIELD_TURNS + 1):
            if ticket.first_turn >= (due := best.first_turn + best.yield_turns):
                break
            if ticket.first_turn + ticket.yield_turns < due and ticket.need == head.need:
                best = ticket
        if best is not head:
            head_start = place - head.turn
            head.turn, best.turn = best.turn, head.turn
            self._place(head, head.turn + head_start)
            self._place(best, place)

    def _place(self, ticket: Ticket, place: int) -> None:
        ticket.entry = next(self._entries)
        heappush(self.by_need[ticket.need].heap, (place, ticket.entry, ticket))


def _is_current(entry: Entry) -> bool:
    return entry[1] == entry[2].entry
