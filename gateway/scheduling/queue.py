"""The order of waiting requests. Clients take turns, and priority is a limited head start."""

from collections import Counter, OrderedDict
from heapq import heapify, heappop, heappush
from itertools import count

from msgspec import Struct

from gateway.scheduling.eligibility import Need
from gateway.scheduling.load import ClockMark
from gateway.scheduling.replica import ReplicaState
from gateway.scheduling.types import Priority, Request, RequestId

# A request is overtaken by at most this many from each client of the next higher priority: about
# one batch, so that priority is felt and nobody starves.
HEAD_START_TURNS = 16


class Ticket(Struct, eq=False):
    """A request that is waiting, or that holds a slot."""

    request: Request
    need: Need
    arrived_at: float
    turn: int = 0
    slot: tuple[ReplicaState, ClockMark] | None = None
    pausable: bool = False
    """False too while a pause is under way."""
    written_tokens: int = 0
    """What it had written when it was last paused. `request.prompt_tokens` includes them."""


class Subqueue:
    """The waiting requests that have one need."""

    def __init__(self) -> None:
        self.tickets: OrderedDict[RequestId, Ticket] = OrderedDict()
        """By arrival."""
        self.heap: list[tuple[int, int, Ticket]] = []
        """By turn. Those that have left are dropped when they reach the top."""

    def head(self) -> tuple[int, int, Ticket]:
        while self.tickets.get((ticket := self.heap[0][2]).request.id) is not ticket:
            heappop(self.heap)
        return self.heap[0]

    def oldest(self) -> Ticket:
        return next(iter(self.tickets.values()))


class Queue:
    """Start-time fair queueing for one model. A blocked subqueue holds up no other."""

    def __init__(self) -> None:
        self.by_need: dict[Need, Subqueue] = {}
        self.length = 0
        self.size_bytes = 0
        self._turn = 0
        self._arrivals = count()
        self._last_turns: dict[tuple[str, Priority], int] = {}
        self._waiting: Counter[tuple[str, Priority]] = Counter()

    def push(self, ticket: Ticket) -> None:
        request = ticket.request
        flow = request.client, request.priority
        self._waiting[flow] += 1
        if request.retry:
            place = -1
        else:
            ticket.turn = max(self._turn, self._last_turns.get(flow, 0)) + 1
            self._last_turns[flow] = ticket.turn
            place = ticket.turn + request.priority * HEAD_START_TURNS
        if (waiting := self.by_need.get(ticket.need)) is None:
            waiting = self.by_need[ticket.need] = Subqueue()
        waiting.tickets[request.id] = ticket
        heappush(waiting.heap, (place, next(self._arrivals), ticket))
        self.length += 1
        self.size_bytes += request.size_bytes

    def remove(self, ticket: Ticket, *, served: bool = False) -> None:
        request, waiting = ticket.request, self.by_need[ticket.need]
        del waiting.tickets[request.id]
        if not waiting.tickets:
            del self.by_need[ticket.need]
        elif len(waiting.heap) > 2 * len(waiting.tickets) + 64:
            waiting.heap = [e for e in waiting.heap if waiting.tickets.get(e[2].request.id) is e[2]]
            heapify(waiting.heap)
        self.length -= 1
        self.size_bytes -= request.size_bytes
        if served:
            self._turn = max(self._turn, ticket.turn)

        flow = request.client, request.priority
        self._waiting[flow] -= 1
        if not self._waiting[flow]:
            del self._waiting[flow]
            self._last_turns.pop(flow, None)
        elif not served and self._last_turns.get(flow) == ticket.turn:
            self._last_turns[flow] -= 1

    def in_order(self) -> list[tuple[Need, Subqueue]]:
        """The subqueues, by whose turn it is."""
        return sorted(self.by_need.items(), key=lambda item: item[1].head()[:2])
