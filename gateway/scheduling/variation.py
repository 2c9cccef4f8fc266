"""How much does a variant's speed vary with what it writes?

An engine that speculates copies text several times as fast as it writes prose. The scheduler sees
no text, so it takes the scatter of lone answers around their predictions, beyond ordinary noise.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from gateway.scheduling.slowdown import NOISE

# Long enough to remember a spell of copying through a spell of prose.
MEMORY = 256.0
# One answer counts as at most this far off, so that a single stall is not taken for a habit.
LARGEST_ERROR = math.log(2)
# It starts as if this many answers had been exactly as predicted.
PRIOR_ANSWERS = 8.0


@dataclass
class Variation:
    variance: float = 0.0
    """Of the logarithm of real over predicted time."""
    answers: float = PRIOR_ANSWERS

    @property
    def spread(self) -> float:
        """The standard deviation that noise does not explain. Zero for most engines."""
        return math.sqrt(max(0.0, self.variance - NOISE**2))

    def observe(self, ratio: float) -> None:
        self.answers = min(MEMORY, self.answers + 1)
        error = min(abs(math.log(ratio)), LARGEST_ERROR)
        self.variance += (error**2 - self.variance) / self.answers

    @classmethod
    def restore(cls, stored: Mapping[str, Any]) -> Self:
        """The inverse of `asdict`. Raises for anything that `observe` could not have made."""
        variation = cls(**stored)
        if not (0 <= variation.variance <= LARGEST_ERROR**2 and 0 < variation.answers <= MEMORY):
            raise ValueError("the variation is out of range")
        return variation
