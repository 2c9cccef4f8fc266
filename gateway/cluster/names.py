"""What a node is called, which is the first part of the name of each of its devices."""

import itertools
import re
from collections.abc import Collection

_RESERVED = "local"  # what `ps` and the metrics call the gateway's own machine


def name_for(preferred: str, in_use: Collection[str]) -> str:
    """The first that is free of NAME, NAME-2, ..., so that a node that returns gets its own."""
    stem = re.sub(r"[^a-z0-9._-]+", "-", preferred.lower()).strip("-") or "node"
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in in_use and name != _RESERVED)
