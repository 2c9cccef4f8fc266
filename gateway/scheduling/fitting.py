"""The statistics behind the latency model: a regression for each band, and smoothing across bands.

A slowdown is the logarithm of how many times slower than its prior a variant is, so a spread of 0.2
is about 20%.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple, Self, TypeAlias

from msgspec import Struct

from gateway.scheduling.types import Prior

TERMS = 5

# Enough observations to average out noise, and few enough to follow a change within a minute or so.
MEMORY = 32.0
# How hard the guess's proportions pull on one observation: the variance of a timing (about 15%,
# squared) over that of a guessed term (about 100%). It fades as observations come.
PULL = 0.02

# The concurrencies at which speed is measured, about half an octave apart.
BANDS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_EDGES = [math.sqrt(low * high) for low, high in pairwise(BANDS)]
_OCTAVES = {high: math.log2(high / low) for low, high in pairwise(BANDS)}

# Answers remembered for `Variation`: enough to span a spell of copying and a spell of prose.
VARIATION_MEMORY = 256.0
# One answer counts as at most this far off, so that a single stall is not taken for variation.
LARGEST_ERROR = math.log(2)
# It starts as if this many answers had been exactly as predicted.
PRIOR_ANSWERS = 8.0


@dataclass
class Regression:
    """Streaming non-negative least squares, pulled towards a guess while samples are few."""

    gram: list[list[float]] = field(default_factory=lambda: [[0.0] * TERMS for _ in range(TERMS)])
    moments: list[float] = field(default_factory=lambda: [0.0] * TERMS)
    weight: float = 0.0

    def observe(self, rows: Sequence[tuple[Sequence[float], float]], weight: float) -> None:
        """Each row is the amount of every term, and the total that they came to."""
        keep = 1 - weight / MEMORY
        self.weight = self.weight * keep + weight
        for amounts, total in rows:
            for i, amount in enumerate(amounts):
                weighted = weight * amount
                self.moments[i] = self.moments[i] * keep + weighted * total
                self.gram[i] = [
                    old * keep + weighted * other
                    for old, other in zip(self.gram[i], amounts, strict=True)
                ]
            keep = 1.0

    def solve(self, guess: Sequence[float]) -> tuple[float, list[float]]:
        """How many times slower than the guess it is: over all terms, and for each."""
        gram = [
            [cell * g * h for cell, h in zip(row, guess, strict=True)]
            for row, g in zip(self.gram, guess, strict=True)
        ]
        moments = [moment * g for moment, g in zip(self.moments, guess, strict=True)]
        common = sum(moments) / sum(map(sum, gram))
        pull = PULL * min(self.weight, self.weight**-1.5) / common**2
        for i in range(TERMS):
            gram[i][i] += pull
            moments[i] += pull * common

        free = list(range(TERMS))
        while True:
            solution = _eliminate([[*(gram[i][j] for j in free), moments[i]] for i in free])
            if min(solution) >= 0:
                factors = dict(zip(free, solution, strict=True))
                return common, [factors.get(i, 0.0) for i in range(TERMS)]
            del free[solution.index(min(solution))]

    @classmethod
    def restore(cls, stored: Mapping[str, Any]) -> Self:
        """The inverse of `asdict`. Raises for anything that `observe` could not have made."""
        gram = [[float(cell) for cell in row] for row in stored["gram"]]
        moments = [float(moment) for moment in stored["moments"]]
        weight = float(stored["weight"])
        rows = [*gram, moments]
        if len(gram) != TERMS or any(len(row) != TERMS for row in rows):
            raise ValueError("wrong number of terms")
        if not all(0 <= cell < math.inf for row in rows for cell in row):
            raise ValueError("a sum is out of range")
        if not (0 < weight <= MEMORY and gram[0][0] > 0 and moments[0] > 0):
            raise ValueError("no observations")
        return cls(gram, moments, weight)


def _eliminate(rows: list[list[float]]) -> list[float]:
    """Gauss-Jordan. The matrix is positive definite, so it needs no pivoting."""
    for i in range(len(rows)):
        pivot = rows[i] = [cell / rows[i][i] for cell in rows[i]]
        for j, row in enumerate(rows):
            if j != i:
                rows[j] = [cell - row[i] * other for cell, other in zip(row, pivot, strict=True)]
    return [row[-1] for row in rows]


class Gaussian(Struct, frozen=True):
    mean: float
    variance: float


Curve: TypeAlias = Mapping[int, Gaussian]


def smooth(steps: Curve, measured: Sequence[Curve]) -> Curve:
    """A Kalman smoother: from a few noisy measurements to a mean and a variance at every point.

    The curve is a random walk. `steps` gives, in order, what each point adds to the one before.
    """
    mean = variance = 0.0
    curve = {}
    for point, step in steps.items():
        mean, variance = mean + step.mean, variance + step.variance
        for measurements in measured:
            if measurement := measurements.get(point):
                gain = variance / (variance + measurement.variance)
                mean, variance = mean + gain * (measurement.mean - mean), variance * (1 - gain)
        curve[point] = Gaussian(mean, variance)

    # The backward pass: so far each point reflects only the measurements up to it.
    for after, point in pairwise(reversed(curve)):
        here, step, later = curve[point], steps[after], curve[after]
        gain = here.variance / (here.variance + step.variance)
        curve[point] = Gaussian(
            here.mean + gain * (later.mean - here.mean - step.mean),
            here.variance * (1 - gain) + gain**2 * later.variance,
        )
    return curve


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


def measurement(band: int, slowdown: float, weight: float, variation: float) -> Gaussian:
    """A band's slowdown. Requests in a batch disturb each other, so higher bands are noisier.

    A band with a full memory of samples is taken as certain, however wrong the prior was.
    `variation` is the spread that content adds for a lone request. It is less in a batch.
    """
    unseen = max(1e-3, 1 / weight - 1 / MEMORY)
    return Gaussian(math.log(slowdown), (NOISE**2 * math.sqrt(band) + variation**2 / band) * unseen)


def expected_steps(prior: Prior, own: Curve, peers: Sequence[Curve], *, on_gpu: bool) -> Curve:
    """What to expect from each band to the next, given what has been measured on this machine."""
    published = PUBLISHED if on_gpu else OFF_THE_GPU
    spread = STATED if prior.stated else published if prior.speed else UNKNOWN
    if not peers:
        wide = Spread(*map(math.hypot, spread, HARDWARE))
        return _steps(dict.fromkeys(BANDS, 0.0), spread if prior.stated else wide)

    pooled = [
        {band: Gaussian(b.mean, b.variance + PECULIARITY**2) for band, b in measured.items()}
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


def linear_steps(steps: Curve, measured: Curve, guessed_seconds: Callable[[int], float]) -> Curve:
    """Steps that make latency linear in concurrency, through the outermost measured bands."""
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
        above: Gaussian(line[above] - line[below], variance * _OCTAVES[above])
        for below, above in pairwise(line)
    }
    return {**steps, **straight}


def _steps(means: Mapping[int, float], spread: Spread) -> Curve:
    steps = {1: Gaussian(means[1], spread.alone**2)}
    for low, high in pairwise(BANDS):
        steps[high] = Gaussian(means[high] - means[low], spread.octave**2 * _OCTAVES[high])
    return steps


@dataclass
class Variation:
    """How much a variant's speed varies with what it writes.

    An engine that speculates copies text several times as fast as it writes prose. The scheduler
    sees no text, so it measures the scatter of lone answers around their predictions.
    """

    variance: float = 0.0
    """Of the logarithm of real over predicted time."""
    answers: float = PRIOR_ANSWERS

    @property
    def spread(self) -> float:
        """The standard deviation that noise does not explain. Zero for most engines."""
        return math.sqrt(max(0.0, self.variance - NOISE**2))

    def observe(self, ratio: float) -> None:
        self.answers = min(VARIATION_MEMORY, self.answers + 1)
        error = min(abs(math.log(ratio)), LARGEST_ERROR)
        self.variance += (error**2 - self.variance) / self.answers

    @classmethod
    def restore(cls, stored: Mapping[str, Any]) -> Self:
        """The inverse of `asdict`. Raises for anything that `observe` could not have made."""
        variation = cls(**stored)
        variance, answers = variation.variance, variation.answers
        if not (0 <= variance <= LARGEST_ERROR**2 and 0 < answers <= VARIATION_MEMORY):
            raise ValueError("the variation is out of range")
        return variation
