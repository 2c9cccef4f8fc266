"""The device time that one request takes, as five terms, and a first guess at each.

    C + prompt * (p0 + pc * prompt / 2) + output * (g0 + gc * (prompt + output / 2))

That is a fixed cost, then for each prompt token and each output token a base cost and a cost that
grows with the tokens before it. With `n` requests at once, each lasts `n` times its device time.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping

from msgspec import Struct

from gateway.scheduling.types import Prior

# For an engine of which nothing is known: middling alone, and somewhat better in a crowd.
UNKNOWN_SPEED = {1: 100.0, 8: 200.0}
# Published figures for an RTX 4090 put prompt tokens at 22 times the speed of output tokens.
PROMPT_SPEEDUP = 22.0
# The contexts at which a token costs double, to the nearest power of two, in runtime-4090.csv.
PROMPT_DOUBLING_TOKENS = 16_384
OUTPUT_DOUBLING_TOKENS = 65_536


class Work(Struct, frozen=True):
    """The size of a request, in tokens."""

    prompt: float
    output: float
    cached: float = 0.0

    def amounts(self) -> tuple[float, ...]:
        """What multiplies each of C, p0, pc, g0 and gc."""
        prompt, output, cached = self.prompt, self.output, self.cached
        fresh = prompt - cached
        return 1.0, fresh, fresh * (cached + fresh / 2), output, output * (prompt + output / 2)


# The typical request is a chat turn, until real ones have been seen.
FIRST_GUESS = Work(prompt=256, output=256)


def guess_terms(prior: Prior, concurrency: float) -> tuple[float, ...]:
    speed = prior.speed or UNKNOWN_SPEED
    prompt = 1 / (prior.prompt_speed or PROMPT_SPEEDUP * total_speed(speed, 1))
    output = 1 / total_speed(speed, concurrency)
    return output, prompt, prompt / PROMPT_DOUBLING_TOKENS, output, output / OUTPUT_DOUBLING_TOKENS


def total_speed(points: Mapping[int, float], concurrency: float) -> float:
    """Tokens a second between the given points, and no better than the last beyond them."""
    known = sorted(points)
    if concurrency >= known[-1]:
        return points[known[-1]]
    if concurrency <= known[0]:
        return points[known[0]] * math.sqrt(concurrency / known[0])
    # A decoding step costs a fixed time plus a time for each request, so steps are what is linear.
    above = bisect_left(known, concurrency)
    low, high = known[above - 1], known[above]
    low_step, high_step = low / points[low], high / points[high]
    return concurrency / (low_step + (high_step - low_step) * (concurrency - low) / (high - low))
