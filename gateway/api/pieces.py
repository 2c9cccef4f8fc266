"""Encodes a large reply a piece at a time, since one call would hold the GIL until it ended."""

from collections.abc import Iterable, Iterator, Sequence

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import astuple

ITEMS = Raw(b"\0")
"""Stands in a reply for the items of a list that are sent as they are made. JSON has no NUL."""

_RUN = 256  # Tokens with 20 alternatives each are encoded in under a millisecond.


def encode_in_runs(reply: object) -> bytes:
    """For offloaded work. The reply is used up: its long lists are encoded in place."""
    _encode_long_lists(reply)
    return msgspec.json.encode(reply)


def _encode_long_lists(value: object) -> None:
    if isinstance(value, list) and len(value) > _RUN:
        for at in range(0, len(value), _RUN):
            value[at // _RUN] = Raw(msgspec.json.encode(value[at : at + _RUN])[1:-1])
        while len(value) > at // _RUN + 1:  # Freeing them takes time too.
            del value[max(at // _RUN + 1, len(value) - _RUN) :]
    elif isinstance(value, list | Struct):
        for member in astuple(value) if isinstance(value, Struct) else value:
            _encode_long_lists(member)


def around(reply: Struct, runs: Iterable[Sequence[object]]) -> Iterator[bytes]:
    """The reply's JSON, with the items of all these runs in place of `ITEMS`."""
    before, _, after = msgspec.json.encode(reply).partition(bytes(ITEMS))
    for run in runs:
        yield before + msgspec.json.encode(run)[1:-1]
        before = b","
    yield after
