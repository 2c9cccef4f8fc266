"""The responses that clients may refer to later: in memory, bounded, and private to each key.

The turns of a conversation repeat its items and its tools. So everything is kept in a prefix tree,
where a response costs only what it adds, and where forgetting one response never breaks another.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from time import monotonic

from engines.offload import without_giving_way
from gateway.config.schema import Limits

_NODE_BYTES = 400  # A node's objects and its share of the tables, as tracemalloc counts them.


@dataclass(eq=False, slots=True)
class _Node:
    parent: "_Node | None"
    data: bytes
    holders: int = 0
    """Its children, and the responses that end at it."""


def _path(node: _Node | None) -> list[bytes]:
    path = []
    while node:
        path.append(node.data)
        node = node.parent
    return path[::-1]


@dataclass(slots=True)
class StoredResponse:
    output: Sequence[bytes]
    used: float
    _fields: _Node | None
    _items: _Node | None

    def fields(self) -> list[bytes]:
        return _path(self._fields)

    def items(self) -> list[bytes]:
        """The whole conversation, which ends with `output`."""
        return _path(self._items)


class _KeyStore:
    """What one API key has stored."""

    def __init__(self) -> None:
        self.responses: OrderedDict[str, StoredResponse] = OrderedDict()
        """The least recently used first."""
        self.size_bytes = 0
        self._nodes: dict[tuple[_Node | None, bytes], _Node] = {}

    def hold(self, path: Iterable[bytes]) -> _Node | None:
        node = None
        for data in path:
            parent, node = node, self._nodes.get((node, data))
            if node is None:
                node = self._nodes[parent, data] = _Node(parent, data)
                self.size_bytes += len(data) + _NODE_BYTES
                if parent:
                    parent.holders += 1
        if node:
            node.holders += 1
        return node

    def forget(self, id: str) -> None:
        response = self.responses.pop(id)
        self._release(response._fields)
        self._release(response._items)

    def _release(self, node: _Node | None) -> None:
        while node:
            node.holders -= 1
            if node.holders:
                return
            del self._nodes[node.parent, node.data]
            self.size_bytes -= len(node.data) + _NODE_BYTES
            node = node.parent


class ResponseStore:
    def __init__(
        self, limits: Callable[[], Limits], clock: Callable[[], float] = monotonic
    ) -> None:
        self._limits, self._clock = limits, clock
        self._by_key: dict[str, _KeyStore] = {}
        self._lock = threading.RLock()
        """A large request is read, and its response stored, in a thread."""

    @property
    def size_bytes(self) -> int:
        return sum(own.size_bytes for own in self._by_key.values())

    def put(
        self,
        key: str,
        id: str,
        fields: Sequence[bytes],
        input: Sequence[bytes],
        output: Sequence[bytes],
    ) -> bool:
        """Keep a response, if there can be room. Its `fields` begin with those that turns share."""
        items = [*input, *output]
        size_bytes = sum(len(data) + _NODE_BYTES for data in (*fields, *items))
        if size_bytes > self._limits().max_stored_bytes:
            return False
        for data in (*fields, *items):
            hash(data)  # Bytes keep their hash, so the lock is held only briefly.
        with without_giving_way(), self._lock:
            own = self._by_key.setdefault(key, _KeyStore())
            held = own.hold(fields), own.hold(items)
            own.responses[id] = StoredResponse(output, self._clock(), *held)
            self.trim()
            return id in own.responses

    def get(self, key: str, id: str) -> StoredResponse | None:
        """This counts as a use. Another key's response is as absent as one that never was."""
        with without_giving_way(), self._lock:
            own = self._by_key.get(key)
            if own is None or id not in own.responses:
                return None
            own.responses.move_to_end(id)
            own.responses[id].used = self._clock()
            return own.responses[id]

    def delete(self, key: str, id: str) -> None:
        """Its items stay for as long as a later response of its conversation does."""
        with without_giving_way(), self._lock:
            if self.get(key, id):
                self._by_key[key].forget(id)

    def trim(self) -> None:
        """Apply the limits. The key that holds most gives way, so none can crowd the others out."""
        limits, stores = self._limits(), self._by_key.values()
        oldest_use = self._clock() - limits.max_stored_age
        with without_giving_way(), self._lock:
            for own in stores:
                while own.responses and next(iter(own.responses.values())).used < oldest_use:
                    own.forget(next(iter(own.responses)))
            while self.size_bytes > limits.max_stored_bytes:
                largest = max(stores, key=lambda own: own.size_bytes)
                largest.forget(next(iter(largest.responses)))
