from collections import Counter

from benchmarks.simulator.hardware import Card, Engine
from benchmarks.simulator.scenarios import replicas
from benchmarks.simulator.traces import Phase, add_users
from benchmarks.simulator.world import World
from gateway.scheduling.types import State, Why

COPY = Engine("copy", {1: 100, 4: 300}, slots=4, start_seconds=2)


def cards(count):
    return {f"node{index}/gpu0": 24 for index in range(count)}


def ready(world):
    views = map(world.scheduler.view, range(len(world.engines)))
    return sorted(view.fit.devices[0].name for view in views if view.state is State.READY)


def test_copies_are_added_as_load_grows_and_removed_when_it_falls():
    world = replicas(COPY, cards(4), most=4, least=1)
    add_users(world, Phase(0, 300, 1))
    add_users(world, Phase(30, 60, 6))
    add_users(world, Phase(60, 120, 30))
    counts = []
    for seconds in (29, 30, 30, 100):
        world.run(seconds)
        counts.append(len(ready(world)))
    assert counts == [1, 2, 4, 1]
    assert world.scheduler.state(0) is State.READY


def test_two_copies_never_share_a_device_and_resident_ones_outlast_their_idle_timeout():
    world = replicas(COPY, cards(2), most=4, least=3)
    add_users(world, Phase(0, 30, 30))
    world.run(1000)
    assert ready(world) == list(cards(2))


def test_copies_share_the_load_evenly():
    world = replicas(COPY, cards(8), most=8, least=8)
    add_users(world, Phase(0, 200, 20))
    world.run(220)
    served = Counter(answer.replica for answer in world.answers).values()
    assert len(served) == 8 and max(served) < 1.25 * min(served)


def test_a_conversation_returns_to_its_copy():
    world = replicas(COPY, cards(4), most=4, least=4)
    turns = []
    for _ in range(4):
        turns.append(world.send(conversation=1, prompt_tokens=3000))
        world.run(5)
    assert len({turn.replica for turn in turns}) == 1 and turns[-1].reason.why is Why.AFFINITY


def test_a_device_is_left_when_it_vanishes_and_used_again_when_it_returns():
    world = replicas(COPY, cards(2), most=2, least=2)
    del world.cards["node1/gpu0"]
    world.run(5)
    assert ready(world) == ["node0/gpu0"]
    world.cards["node1/gpu0"] = Card(24)
    world.run(5)
    assert ready(world) == list(cards(2))


def test_another_variant_lends_its_device_to_a_high_load_unless_it_is_far_slower():
    world = World({"gpu0": 24, "gpu1": 24, "gpu2": 24})
    world.add(
        Engine("main", {1: 100}, slots=2, device="gpu0"),
        Engine("helpful", {1: 70}, slots=2, device="gpu1"),
        Engine("hopeless", {1: 5}, slots=2, device="gpu2"),
    )
    add_users(world, Phase(0, 120, 8))
    world.run(100)
    assert ready(world) == ["gpu0", "gpu1"]
