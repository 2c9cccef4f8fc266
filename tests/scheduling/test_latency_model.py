import json
from dataclasses import replace
from statistics import mean

import pytest

from benchmarks.simulator.published import EXLLAMA, VLLM, shipped_prior
from benchmarks.simulator.scenarios import together
from benchmarks.simulator.traces import Phase, add_users
from benchmarks.simulator.world import World
from benchmarks.speed_model import COLUMNS, errors
from gateway.scheduling.latency_model import Forecast, LatencyModel, Work, total_speed
from gateway.scheduling.types import Prior, Sample


def teach(fitted, prompt, output, first_token, total, concurrency=1, weight=1.0):
    sample = Sample(
        prompt_tokens=prompt,
        cached_tokens=0,
        output_tokens=output,
        first_token_seconds=first_token,
        total_seconds=total,
    )
    fitted.learn(sample, concurrency, weight)
    fitted.refresh()


@pytest.mark.parametrize("column", COLUMNS)
def test_a_third_of_real_timings_predicts_the_rest_within_two_percent(column):
    assert mean(errors(column, offset=0)) < 0.02


def test_a_prior_is_exact_at_its_points_and_flat_beyond():
    points = {1: 128.7, 8: 312.4}
    assert [total_speed(points, n) for n in (1, 8, 64)] == [128.7, 312.4, 312.4]
    assert 128.7 < total_speed(points, 2) < total_speed(points, 4) < 312.4


def test_an_error_in_a_priors_proportions_does_not_make_an_unmeasured_peer_look_fast():
    prior = Prior(speed={1: 100}, prompt_speed=2000)
    measured, peer = LatencyModel(prior), LatencyModel(prior)
    measured.peers = peer.peers = [measured, peer]
    measured.typical = typical = Work(4000, 280)
    for output in (40, 280, 520) * 10:
        teach(measured, 4000, output, 0, 8 * output / 55, concurrency=8)
    assert peer.seconds(typical, 8) == pytest.approx(8 * 280 / 55, rel=0.05)


def test_the_first_token_tells_prefill_from_decode():
    fitted = LatencyModel(Prior(speed={1: 100}, prompt_speed=2000))
    for _ in range(10):
        teach(fitted, prompt=500, output=100, first_token=5.02, total=7.0)
    assert fitted.first_token_seconds(Work(1000, 100), 1) == pytest.approx(10, rel=0.1)
    assert fitted.tokens_per_second(1) == pytest.approx(50, rel=0.1)


def test_it_follows_a_change():
    fitted = LatencyModel(Prior(speed={1: 100}))
    for seconds in [1.0] * 200 + [2.0] * 150:
        teach(fitted, 10, 100, 0.01, seconds)
    assert fitted.seconds(Work(10, 100), 1) == pytest.approx(2, rel=0.05)


def test_a_discounted_sample_barely_moves_a_stated_prior():
    fitted = LatencyModel(Prior(speed={1: 100}, stated=True))
    teach(fitted, 10, 100, 0.01, 4.0, weight=0.05)
    assert fitted.tokens_per_second(1) > 80


def test_a_first_token_that_waited_for_other_prompts_does_not_make_prefill_look_slow():
    fitted = LatencyModel(Prior(speed={1: 100}, prompt_speed=2000))
    for _ in range(10):
        teach(fitted, prompt=100, output=400, first_token=0.5, total=4.5, concurrency=1.1)
    assert fitted.first_token_seconds(Work(100, 400), 1) < 0.1


def test_answers_with_no_usage_leave_a_latency_to_divide_by():
    fitted = LatencyModel(Prior(speed={1: 100}))
    for output in (20, 200) * 16:
        teach(fitted, 10, output, 0, (output - 5) / 100)
    assert fitted.seconds(Work(0, 0), 1) == 0, "the fit has no fixed cost"
    assert Forecast(fitted, Work(0, 0), slots=1, pace=1).delay(4) > 0


def test_a_variant_is_judged_by_a_siblings_profile_whichever_is_listed_first():
    slow = replace(EXLLAMA, speed={1: EXLLAMA.speed[1] / 4})
    earlier = together([slow])
    add_users(earlier, Phase(0, 300, 1))
    earlier.run(330)
    world, profile = World({"gpu0": 24}), earlier.scheduler.profile(0)
    unmeasured = world.spec(VLLM, prior=shipped_prior(VLLM))
    world.add_specs([unmeasured, world.spec(slow, prior=shipped_prior(slow), profile=profile)])
    assert world.scheduler.view(0).speed[1] == pytest.approx(VLLM.speed[1] / 4, rel=0.1)


def test_stddev_falls_with_samples_and_grows_with_the_distance_from_them():
    fitted, stddevs = LatencyModel(Prior(speed={1: 100, 16: 800})), []
    for _ in range(8):
        stddevs.append(fitted.stddev(4))
        teach(fitted, 256, 256, 0, 4.0, concurrency=4)
    assert stddevs == sorted(stddevs, reverse=True)
    assert fitted.stddev(4) < 0.1 < fitted.stddev(8) < fitted.stddev(16) < fitted.stddev(64)


def test_a_profile_carries_speed_and_start_time_into_another_run():
    world = together([VLLM])
    add_users(world, Phase(0, 60, 4))
    world.run(90)
    profile = json.loads(json.dumps(world.scheduler.profile(0)))

    later = World({"gpu0": 24})
    later.add(VLLM, prior=Prior(speed={1: 9, 8: 20}, start_seconds=1), profile=profile)
    before, after = world.scheduler.view(0), later.scheduler.view(0)
    assert (after.samples, after.start_seconds) == (before.samples, 40)
    assert after.speed[4] == pytest.approx(before.speed[4], rel=0.05)


NOTHING = {"gram": [[0] * 5] * 5, "moments": [0] * 5, "weight": 1}


@pytest.mark.parametrize(
    "profile",
    [
        {"version": 99},
        {"version": 1},
        {"version": 1, "samples": 3, "bands": []},
        {"version": 1, "samples": 3, "bands": {"1": NOTHING}},
        {"version": 1, "samples": 3, "bands": {"1": NOTHING | {"moments": [float("nan")] * 5}}},
    ],
)
def test_a_profile_that_makes_no_sense_is_ignored(profile):
    world = World({"gpu0": 24})
    world.add(VLLM, prior=shipped_prior(VLLM), profile=profile)
    view = world.scheduler.view(0)
    assert view.samples == 0 and view.speed[1] == pytest.approx(128.7, rel=0.01)


def with_no_prior(seconds_by_concurrency):
    fitted = LatencyModel(Prior())
    for concurrency, seconds in [*seconds_by_concurrency.items()] * 8:
        teach(fitted, 256, 256, 0, seconds, concurrency)
    return fitted


@pytest.mark.parametrize("at_8, at_16", [(2.7, 3.5), (16, 32), (1.5, 1.5)])
def test_with_no_prior_a_larger_batch_is_predicted_from_the_engines_own_curve(at_8, at_16):
    fitted = with_no_prior({1: 2, 8: at_8})
    assert fitted.seconds(Work(256, 256), 16) == pytest.approx(at_16, rel=0.02)


def test_one_slow_answer_in_a_larger_batch_does_not_discard_the_curve():
    fitted = with_no_prior({1: 2, 8: 2.7})
    teach(fitted, 256, 256, 0, 5.5, concurrency=16)
    assert fitted.seconds(Work(256, 256), 16) == pytest.approx(4, rel=0.02)
