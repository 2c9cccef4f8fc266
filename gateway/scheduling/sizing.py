"""The memory that one replica is offered and holds, and what its starts have shown of that."""

import math
from collections.abc import Mapping

from engines.fit import Fit, NoFit
from gateway.scheduling.types import Fitter

# A sleeping vLLM keeps its CUDA context and graphs: up to about a tenth of what it held.
SLEEPING_SHARE = 0.1
# After running out of memory, an engine is offered this share of what it asked for, a few times:
# estimates are meant to be within 10%.
SHRINK = 0.85
MAX_SHRINKS = 3


class Sizer:
    """A variant's `Fitter`, corrected where a start ran out of memory or gave less context."""

    def __init__(self, fit: Fitter) -> None:
        self.caps: Mapping[str, int] = {}
        """The most bytes to offer it, by device, after a start ran out of memory."""
        self._fit = fit
        self._shrinks = 0
        self._shortened = 0, 0
        """The last context that the engine would not give in full, and what it gave."""

    def fit_within(self, room: Mapping[str, int]) -> Fit | NoFit:
        return self._fit(_capped(room, self.caps))

    def context_with(self, fit: Fit) -> float:
        """An engine may give less than was planned, and would do so again."""
        planned, given = self._shortened
        context = fit.context or math.inf
        return min(context, given) if context <= planned else context

    def can_shrink(self, fit: Fit, room: Mapping[str, int]) -> bool:
        if fit.offered_bytes is not None:  # Its size is not known, so it has no smaller settings.
            return False
        smaller = self._fit(_capped(room, _caps_below(fit)))
        return self._shrinks < MAX_SHRINKS and isinstance(smaller, Fit) and smaller != fit

    def shrink(self, fit: Fit, room: Mapping[str, int]) -> bool:
        """Offer the next start less memory than `fit`. False if there are no smaller settings."""
        if not self.can_shrink(fit, room):
            self.lift_caps()
            return False
        self.caps, self._shrinks = _caps_below(fit), self._shrinks + 1
        return True

    def lift_caps(self) -> None:
        self.caps, self._shrinks = {}, 0

    def started(self, fit: Fit | None, context: int | None) -> None:
        self._shrinks = 0
        if context and fit and context < (planned := fit.context or 0):
            self._shortened = planned, context


def devices_of(fit: Fit) -> frozenset[str]:
    return frozenset(device.name for device in fit.devices)


def sleeping_footprint(fit: Fit, held_awake: Mapping[str, int]) -> dict[str, int]:
    """Its weights move to the RAM of its node, and a little stays on each GPU."""
    held = dict(held_awake)
    for device in fit.devices:
        held[device.name] = int(held.get(device.name, 0) * SLEEPING_SHARE)
        host = f"{device.node}/host" if device.node else "host"
        held[host] = held.get(host, 0) + fit.weights_bytes // len(fit.devices)
    return held


def at_least(held: Mapping[str, int], floor: Mapping[str, int]) -> dict[str, int]:
    return {name: max(size, floor.get(name, 0)) for name, size in held.items()}


def _caps_below(fit: Fit) -> dict[str, int]:
    return {d.name: int(fit.footprint.get(d.name, 0) * SHRINK) for d in fit.devices}


def _capped(room: Mapping[str, int], caps: Mapping[str, int]) -> dict[str, int]:
    return {name: max(0, min(free, caps.get(name, free))) for name, free in room.items()}
