"""Measures the memory that a translated request holds, which is what it is charged in the queue.

The size of its JSON says little. Token ids take eight times that once decoded, one emoji
makes a text take four bytes a character, and some dialects keep a history in two forms. So the
objects are measured, whatever the route: all that the coroutine which will answer refers to.
"""

import gc
from collections.abc import Iterable
from functools import partial
from sys import getsizeof
from types import CellType, CoroutineType, FunctionType

from msgspec import Raw, Struct
from msgspec.structs import astuple, force_setattr

from gateway.api.reply import Responder
from gateway.runtime.request import Job

MEASURED_BYTES = 2**12  # A smaller request holds less than its connection does.

_BLOCK_BYTES = 16  # Python's allocator rounds up to this.
_PLAIN = frozenset({str, bytes, int, float})
_SHARED_BYTES = 256  # A smaller text is counted each time it is met, which is quicker.
_HOLDERS = (list, tuple, set, frozenset, partial, CellType, CoroutineType)


def charge(answer: object, sent: Iterable[Raw], size_bytes: int, most_bytes: int) -> None:
    """Make the size of each of its jobs what it holds. `sent` are the body's own fields.

    It is charged `most_bytes` at most, so that a request that is allowed can at least wait alone.
    """
    fields = {id(field) for field in sent}
    held_bytes, jobs, seen, pinned = 0, [], set[int](), set[str]()
    unvisited = [answer]
    while unvisited:
        each = unvisited.pop()
        size = getsizeof(each)
        if type(each) in _PLAIN and size < _SHARED_BYTES:
            held_bytes += size + -size % _BLOCK_BYTES
        elif (address := id(each)) not in seen:
            seen.add(address)
            held_bytes += size
            if not isinstance(each, Raw):
                jobs += [each] if isinstance(each, Job) else []
                unvisited += _members(each)
            elif each.copy() is each:
                held_bytes += len(each)
            else:  # It is a view, which keeps the whole body, or a dialect's copy of that.
                pinned.add("body" if address in fields else "copy")
    held_bytes += len(pinned) * size_bytes
    for job in jobs:  # Nothing has seen them yet.
        force_setattr(job, "size_bytes", max(size_bytes, min(held_bytes, most_bytes)))


def _members(holder: object) -> Iterable[object]:
    """What it refers to, unless it belongs to the connection or to the whole gateway."""
    if isinstance(holder, dict):
        return [*holder, *holder.values()]
    if isinstance(holder, Struct):
        return astuple(holder)
    if isinstance(holder, Responder):
        return ()
    if isinstance(holder, FunctionType):
        return holder.__closure__ or ()
    if isinstance(holder, _HOLDERS) or type(holder).__module__.startswith("gateway.api"):
        return gc.get_referents(holder)
    return ()
