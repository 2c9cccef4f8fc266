import json
import random
from dataclasses import replace
from itertools import chain

import numpy as np
import pytest

from benchmarks.simulator import baselines
from benchmarks.simulator.published import EXLLAMA, LLAMACPP, VLLM
from benchmarks.simulator.scenarios import together
from benchmarks.simulator.traces import COPY_SPEEDUP, COPYING_TRACES, ms_per_token, play
from gateway.scheduling.fitting import Gaussian, smooth
from gateway.scheduling.latency_model import LatencyModel, Work
from gateway.scheduling.types import Prior
from tests.scheduling.test_latency_model import teach

SPECULATING = replace(LLAMACPP, speculates=True)


def test_with_no_measurements_the_steps_add_up():
    curve = smooth({1: Gaussian(1, 4), 2: Gaussian(2, 5)}, [])
    assert curve == {1: Gaussian(1, 4), 2: Gaussian(3, 9)}


@pytest.mark.parametrize("seed", range(5))
def test_smoothing_agrees_with_solving_for_every_point_at_once(seed):
    chance, points = random.Random(seed), range(8)

    def gaussians(at):
        return {point: Gaussian(chance.gauss(0, 1), chance.uniform(0.01, 2)) for point in at}

    steps, measured = gaussians(points), [gaussians(chance.sample(points, 3)) for _ in range(2)]
    value = np.eye(len(points))
    step = value - np.eye(len(points), k=-1)
    equations = [(step[point], g) for point, g in steps.items()]
    equations += [(value[point], g) for each in measured for point, g in each.items()]
    covariance = np.linalg.inv(sum(np.outer(row, row) / b.variance for row, b in equations))
    means = covariance @ sum(row * b.mean / b.variance for row, b in equations)

    curve = smooth(steps, measured).values()
    assert [g.mean for g in curve] == pytest.approx(means)
    assert [g.variance for g in curve] == pytest.approx(np.diag(covariance))


# With speculation, an answer that copies its prompt is several times as fast as prose.


def taught(copying, seed=0, answers=300):
    """The latency model of an engine on which prose takes 2 s, and its answers' mean time."""
    fitted, chance, times = LatencyModel(Prior(speed={1: 100})), random.Random(seed), []
    for _ in range(answers):
        speedup = chance.uniform(*COPY_SPEEDUP) if chance.random() < copying else 1
        times.append(2 / speedup * chance.lognormvariate(0, 0.1))
        teach(fitted, 10, 200, 0.01, times[-1])
    return fitted, sum(times) / answers


@pytest.mark.parametrize("copying", [0.2, 0.5, 0.9])
def test_a_prediction_is_the_mean_of_copies_and_prose(copying):
    runs = [taught(copying, seed) for seed in range(8)]
    predicted = sum(fitted.seconds(Work(10, 200), 1) for fitted, _ in runs)
    assert predicted == pytest.approx(sum(mean for _, mean in runs), rel=0.07)


def test_ordinary_noise_is_not_taken_for_variation_and_nor_is_one_stall():
    fitted, _ = taught(copying=0)
    teach(fitted, 10, 200, 0.01, 60)
    assert fitted.variation.spread == 0


def test_a_few_answers_leave_a_larger_stddev_where_speed_varies():
    varied, even = (taught(copying, answers=12)[0] for copying in (0.5, 0))
    assert varied.stddev(1) > 2 * even.stddev(1)


def test_variation_is_stored_and_a_profile_without_it_still_loads():
    fitted, _ = taught(copying=0.5)
    stored, restored = json.loads(json.dumps(fitted.store())), LatencyModel(fitted.prior)
    restored.restore(stored)
    assert restored.variation == fitted.variation

    del stored["variation"]
    restored.restore(stored)
    assert restored.variation.spread == 0
    assert restored.tokens_per_second(1) == pytest.approx(fitted.tokens_per_second(1), rel=0.01)

    with pytest.raises(ValueError, match="out of range"):
        restored.restore(stored | {"variation": {"variance": 1e9, "answers": 9}})


def behind_the_best(engines, trace, seed):
    world = together(engines, seed)
    ours = ms_per_token(answers := list(chain(*play(world, trace, seed))))
    best = min(ms_per_token(chain(*baselines.alone(e, trace, seed))) for e in engines)
    return ours / best - 1, answers


@pytest.mark.parametrize("seed", [0, 1])
def test_a_lone_users_copies_do_not_limit_a_later_high_load(seed):
    trace = COPYING_TRACES["one who copies, then 8 who do not"]
    assert behind_the_best([SPECULATING], trace, seed)[0] < 0.03


@pytest.mark.parametrize("seed", [0, 1])
def test_an_engine_that_is_slower_on_prose_is_found_and_kept_if_it_is_faster_on_the_mix(seed):
    trace = COPYING_TRACES["1 at once, 50% copies"]
    behind, answers = behind_the_best([EXLLAMA, SPECULATING, VLLM], trace, seed)
    assert behind < 0.05
    assert sum(answer.engine == SPECULATING.name for answer in answers[-300:]) > 225
