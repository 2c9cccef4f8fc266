"""A Kalman smoother: from a few noisy measurements to a value and a variance at every point.

The curve is taken to be a random walk from each point to the next. A measurement then speaks for
its own point, and for the others less, the further off they are.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import TypeAlias

from msgspec import Struct


class Belief(Struct, frozen=True):
    mean: float
    variance: float


Curve: TypeAlias = Mapping[int, Belief]


def smooth(steps: Curve, measured: Sequence[Curve]) -> Curve:
    """`steps` says, in order, what each point should add to the last, and the first to zero."""
    mean = variance = 0.0
    curve = {}
    for point, step in steps.items():
        mean, variance = mean + step.mean, variance + step.variance
        for measurements in measured:
            if measurement := measurements.get(point):
                gain = variance / (variance + measurement.variance)
                mean, variance = mean + gain * (measurement.mean - mean), variance * (1 - gain)
        curve[point] = Belief(mean, variance)

    # So far each point knows only of those before it.
    for after, point in pairwise(reversed(curve)):
        here, step, later = curve[point], steps[after], curve[after]
        gain = here.variance / (here.variance + step.variance)
        curve[point] = Belief(
            here.mean + gain * (later.mean - here.mean - step.mean),
            here.variance * (1 - gain) + gain**2 * later.variance,
        )
    return curve
