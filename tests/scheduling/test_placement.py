import random
from dataclasses import replace
from functools import partial

import pytest

from benchmarks.simulator.hardware import GIB, Engine
from benchmarks.simulator.scenarios import start_times, starts, three_models
from benchmarks.simulator.traces import Phase, add_users
from benchmarks.simulator.world import World
from engines.fit import Fit
from gateway.errors import Code, GatewayError
from gateway.scheduling.placement import fit_beside
from gateway.scheduling.types import Forget, Start, State, Stop, Why


def engine(name, gib, start_seconds=1, speed=200):
    return Engine(name, {1: speed, 16: 8 * speed}, gib=gib, start_seconds=start_seconds)


def stops(world):
    return [world.engines[e.replica].name for _, e in world.log if isinstance(e, Stop)]


def longest_wait(world):
    assert all(answer.engine for answer in world.answers)
    return max(answer.dispatched_at - answer.sent_at for answer in world.answers)


def test_three_models_share_a_card_with_few_starts_and_no_long_wait():
    world = three_models(start_seconds=1)
    for model in ("14", "13", "9"):
        add_users(world, Phase(0, 25, 2), model=model)
    world.run(45)
    assert longest_wait(world) < 20 and len(starts(world)) <= 12


@pytest.mark.parametrize("gap_seconds", [None, 1, 5], ids=["back to back", "1 s", "5 s"])
def test_with_slow_starts_under_thirty_percent_of_the_time_goes_to_loading(gap_seconds):
    world, chance, seconds = three_models(start_seconds=60), random.Random(0), 1500
    for model in ("14", "13", "9"):
        if gap_seconds is None:
            add_users(world, Phase(0, seconds, 1), model=model)
        for _ in range(seconds // gap_seconds if gap_seconds else 0):
            world.after(chance.uniform(0, seconds), partial(world.send, 32, model=model))
    world.run(seconds)
    swaps = start_times(world)[2:]  # two models load before any has to make room
    assert 60 * (len(swaps) - 1) / (swaps[-1] - swaps[0]) < 0.30
    world.run(300)
    assert longest_wait(world) < 300


def test_one_user_who_changes_model_waits_only_for_the_swap():
    world = three_models(start_seconds=30)
    for model in ("14", "13", "14", "13"):
        answer = world.send(model=model)
        while answer.finished_at > world.now:
            world.run(0.1)
    assert longest_wait(world) < 32


def test_it_evicts_the_fewest_and_those_cheapest_to_bring_back():
    world = World({"gpu0": 24})
    for resident in (engine("dear", 8, 20), engine("cheap", 8, 2), engine("tiny", 1, 1)):
        world.add(resident, model=resident.name, preload=True)
    world.add(engine("new", 14))
    world.run(60)
    world.send()
    world.run(10)
    assert stops(world) == ["cheap"]


def test_a_variant_that_fits_serves_rather_than_wait_for_a_busy_engine():
    world = World({"gpu0": 24})
    world.add(engine("busy", 14, 30), model="other")
    add_users(world, Phase(0, 100, 2), model="other")
    world.add(engine("fast", 14), engine("lean", 8, speed=50))
    world.run(35)
    answer = world.send()
    world.run(10)
    assert answer.engine == "lean" and not stops(world)


def test_an_eviction_is_called_off_when_nobody_waits_for_it_any_more():
    world = three_models(start_seconds=1)
    world.send(100_000, model="14")
    world.run(10)
    newcomer = world.send(model="13")
    world.run(0.1)
    assert world.scheduler.state(0) is State.DRAINING
    world.apply(world.scheduler.release(newcomer.request.id, None, world.now))
    world.run(1)
    assert world.scheduler.state(0) is State.READY


def test_preloads_start_one_at_a_time_with_the_best_for_one_user_first():
    world = World({"gpu0": 24})
    engines = engine("slow", 10, speed=50), engine("fair", 10, speed=100), engine("fast", 10)
    world.add(*engines, preload=True)
    world.run(0.5)
    assert starts(world) == ["fast"]
    world.run(60)
    assert starts(world) == ["fast", "fair"]


def test_a_preloaded_variant_returns_when_the_one_that_evicted_it_has_timed_out():
    world = World({"gpu0": 24})
    world.add(engine("kept", 14), model="kept", preload=True, idle_seconds=None)
    world.add(engine("guest", 14), idle_seconds=30)
    world.run(5)
    world.send()
    world.run(60)
    assert starts(world) == ["kept", "guest", "kept"]
    assert [e.reason.why for _, e in world.log if isinstance(e, Stop)] == [Why.EVICTED, Why.IDLE]


def test_loading_evicts_and_unloading_drains_and_lasts():
    world = World({"gpu0": 24})
    world.add(engine("old", 14), model="old")
    world.add(engine("new", 14), engine("huge", 40), preload=True)
    world.run(5)
    answer = world.send(1000)
    world.apply(world.scheduler.unload(1, world.now))
    world.run(1)
    assert world.scheduler.state(1) is State.DRAINING
    world.run(30)
    assert answer.finished_at < world.now and world.scheduler.state(1) is State.STOPPED

    for id in (0, 1):
        world.apply(world.scheduler.load(id, world.now))
        world.run(3)
    assert [world.scheduler.state(id) for id in (0, 1)] == [State.STOPPED, State.READY]
    with pytest.raises(GatewayError, match="It needs 40 GiB") as refusal:
        world.scheduler.load(2, world.now)
    assert refusal.value.code is Code.INSUFFICIENT_MEMORY


@pytest.mark.parametrize("gib, longest", [(10, 0), (20, 15)], ids=["both fit", "one fits"])
def test_a_reload_hands_over_without_losing_a_request(gib, longest):
    world = World({"gpu0": 24})
    world.add(engine("v", gib, 10), preload=True)
    world.run(11)
    add_users(world, Phase(0, 40, 4))
    world.run(5)
    world.add(engine("v", gib, 10), preload=True)
    world.apply(world.scheduler.retire([0], world.now))
    world.run(60)
    assert longest_wait(world) <= longest and world.answers[-1].replica == 1
    assert Forget(0) in [effect for _, effect in world.log]


@pytest.mark.parametrize("lesser", [{"context": 8192}, {"slots": 1}, {"compromises": ("q8_0",)}])
def test_a_successor_does_not_settle_for_less_to_fit_beside_the_one_it_replaces(lesser):
    def shrinking(room):
        if isinstance(full := engine("v", 14).fit(room), Fit):
            return replace(full, context=32768, slots=4)
        lean = engine("v", 8).fit(room)
        settings = {"context": 32768, "slots": 4, **lesser}
        return replace(lean, **settings) if isinstance(lean, Fit) else lean

    world, variant = World({"gpu0": 24}), engine("v", 14)
    world.add(variant, preload=True, fit=shrinking)
    add_users(world, Phase(0, 40, 1))
    world.run(15)
    world.add(variant, preload=True, fit=shrinking)
    world.apply(world.scheduler.retire([0], world.now))
    world.run(60)
    first, second = (effect.fit for _, effect in world.log if isinstance(effect, Start))
    assert second == first and world.answers[-1].replica == 1


def test_a_reload_during_the_handover_of_another_is_carried_out():
    world = World({"gpu0": 24})
    world.add(engine("v", 10))
    add_users(world, Phase(0, 40, 4))
    world.run(5)
    for old in (0, 1):
        world.add(engine("v", 10))
        world.apply(world.scheduler.retire([old], world.now))
    world.run(60)
    assert longest_wait(world) <= 1 and world.answers[-1].replica == 2


def test_requests_for_a_model_that_a_reload_removed_are_rejected():
    world = World({"gpu0": 24})
    world.add(replace(engine("v", 10), slots=1), preload=True)
    world.run(2)
    running, waiting = world.send(), world.send()
    world.apply(world.scheduler.retire([0], world.now))
    world.run(5)
    assert running.error is None and waiting.error.code is Code.MODEL_NOT_FOUND
    assert world.send().error.code is Code.MODEL_NOT_FOUND


def greedy(room):
    """Like vLLM: it needs 8 GiB for all its slots, and takes what it is offered."""
    fit = replace(engine("greedy", 4), slots=64 if room["gpu0"] >= 8 * GIB else 8).fit(room)
    return replace(fit, footprint=room) if isinstance(fit, Fit) else fit


@pytest.mark.parametrize("sibling_gib, taken_gib", [(10, 14), (18, 24), (40, 24)])
def test_room_is_left_for_a_sibling_only_if_that_costs_nothing(sibling_gib, taken_gib):
    fit = fit_beside(greedy, {"gpu0": 24 * GIB}, [engine("sibling", sibling_gib).fit])
    assert fit.footprint == {"gpu0": taken_gib * GIB}
