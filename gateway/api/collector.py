"""Python's garbage collector, set for a server."""

import gc

# The default of 700 new objects is a handful of requests in flight, which it would search again
# and again. The older generations come round about as often as they do by default.
_THRESHOLDS = (10_000, 2, 2)


def settle() -> None:
    """Call once start-up is over: what exists by then is never searched again."""
    gc.freeze()
    gc.set_threshold(*_THRESHOLDS)
