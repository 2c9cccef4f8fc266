"""How many times slower than its prior is a variant at each load, and how sure is that?

Everything here is the logarithm of that factor, so a spread of 0.2 is about 20%.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from gateway.scheduling.regression import MEMORY
from gateway.scheduling.smoothing import Belief, Curve, smooth
from gateway.scheduling.types import Prior

# The concurrencies at which speed is measured, about half an octave apart.
BANDS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_EDGES = [math.sqrt(low * high) for low, high in pairwise(BANDS)]
_OCTAVES = {high: math.log2(high / low) for low, high in pairwise(BANDS)}


class Spread(NamedTuple):
    """Standard deviations: for one request alone, and added by each doubling of the load."""

    alone: float
    octave: float


# How far this machine may be from the priors' one, and then an engine from its prior on this
# machine. Chosen in simulation, to cover the disagreements between published comparisons.
HARDWARE = Spread(3.0, 0.3)
STATED = Spread(0.25, 0.15)
PUBLISHED = Spread(0.2, 0.22)
UNKNOWN = Spread(0.5, 0.3)
# Published figures are for a GPU. On a CPU, how well an engine batches depends on its build.
OFF_THE_GPU = Spread(0.5, 0.45)
# How far a curve may bend from a line through two of its points, for each doubling.
LINE_OCTAVE = 0.16
# How much of what is measured on one engine is its own, and says nothing of the machine.
PECULIARITY = 0.15
# Stated speeds leave out the same things, such as long contexts and the relay, up to about this
# much. A larger error in one says nothing of the others.
SHARED_ERROR = math.log(1.25)
# The spread of the time that equal requests take, alone.
NOISE = 0.15


def band_of(concurrency: float) -> int:
    return BANDS[bisect_left(_EDGES, concurrency)]


def measurement(band: int, slowdown: float, weight: float, variation: float) -> Belief:
    """A request in a crowd is at the mercy of the others, so it takes more of them to be sure.

    A band that remembers all that it can is taken as certain, however wrong the prior was.
    `variation` is the spread that content adds for a lone request. It is less in a crowd.
    """
    unseen = max(1e-3, 1 / weight - 1 / MEMORY)
    return Belief(math.log(slowdown), (NOISE**2 * math.sqrt(band) + variation**2 / band) * unseen)


def expected_steps(prior: Prior, own: Curve, peers: Sequence[Curve], *, on_gpu: bool) -> Curve:
    """What to expect from each band to the next, given what has been measured on this machine."""
    published = PUBLISHED if on_gpu else OFF_THE_GPU
    spread = STATED if prior.stated else published if prior.speed else UNKNOWN
    if not peers:
        wide = Spread(*map(math.hypot, spread, HARDWARE))
        return _steps(dict.fromkeys(BANDS, 0.0), spread if prior.stated else wide)

    pooled = [
        {band: Belief(b.mean, b.variance + PECULIARITY**2) for band, b in measured.items()}
        for measured in (own, *peers)
    ]
    hardware = smooth(_steps(dict.fromkeys(BANDS, 0.0), HARDWARE), pooled)
    if prior.stated:
        least, most = -SHARED_ERROR, SHARED_ERROR
    else:
        # One engine that batches well shows that the machine can. One that does not shows nothing
        # about an engine of which nothing is known.
        least, most = -math.inf, math.inf if prior.speed else hardware[1].mean
    return _steps({band: min(max(b.mean, least), most) for band, b in hardware.items()}, spread)


def along_a_line(steps: Curve, measured: Curve, guessed_seconds: Callable[[int], float]) -> Curve:
    """New steps, by which each further request adds to an answer's time what the others did."""
    low, high = min(measured), max(measured)
    few, many = (guessed_seconds(band) * math.exp(measured[band].mean) for band in (low, high))
    each = (many - few) / (high - low)
    line = {
        band: math.log(max(few + each * (band - low), min(few, many)) / guessed_seconds(band))
        for band in BANDS
        if band >= low
    }
    # An error in the upper point tilts the line, by about as much again for each doubling.
    variance = LINE_OCTAVE**2 + measured[high].variance
    straight = {
        above: Belief(line[above] - line[below], variance * _OCTAVES[above])
        for below, above in pairwise(line)
    }
    return {**steps, **straight}


def _steps(means: Mapping[int, float], spread: Spread) -> Curve:
    steps = {1: Belief(means[1], spread.alone**2)}
    for low, high in pairwise(BANDS):
        steps[high] = Belief(means[high] - means[low], spread.octave**2 * _OCTAVES[high])
    return steps
