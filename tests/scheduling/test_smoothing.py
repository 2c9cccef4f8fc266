import random

import numpy as np
import pytest

from gateway.scheduling.smoothing import Belief, smooth


def test_with_no_measurements_the_steps_add_up():
    curve = smooth({1: Belief(1, 4), 2: Belief(2, 5)}, [])
    assert curve == {1: Belief(1, 4), 2: Belief(3, 9)}


@pytest.mark.parametrize("seed", range(5))
def test_it_agrees_with_solving_for_every_point_at_once(seed):
    chance, points = random.Random(seed), range(8)

    def beliefs(at):
        return {point: Belief(chance.gauss(0, 1), chance.uniform(0.01, 2)) for point in at}

    steps, measured = beliefs(points), [beliefs(chance.sample(points, 3)) for _ in range(2)]
    value = np.eye(len(points))
    step = value - np.eye(len(points), k=-1)
    equations = [(step[point], belief) for point, belief in steps.items()]
    equations += [(value[point], belief) for each in measured for point, belief in each.items()]
    covariance = np.linalg.inv(sum(np.outer(row, row) / b.variance for row, b in equations))
    means = covariance @ sum(row * b.mean / b.variance for row, b in equations)

    curve = smooth(steps, measured).values()
    assert [belief.mean for belief in curve] == pytest.approx(means)
    assert [belief.variance for belief in curve] == pytest.approx(np.diag(covariance))
