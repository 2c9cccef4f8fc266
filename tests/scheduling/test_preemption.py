"""Nobody is locked out by a long answer or by a batch. The engines are simulated."""

from dataclasses import replace

import pytest

from benchmarks.simulator.hardware import Engine
from benchmarks.simulator.world import World
from engines.spec import Feature
from gateway.errors import Code
from gateway.scheduling.types import Priority, QueueLimits, Role, Start, State, Why

BIG = Engine("big", {1: 100, 4: 300}, slots=4, gib=14, start_seconds=5)
SMALL = replace(BIG, name="small", gib=7)
LONG = 15_000
LOW = {"priority": Priority.LOW, "client": "batch", "pausable": True}
HIGH = {"priority": Priority.HIGH, "client": "user", "pausable": True}


def serving(*engines, limits=None, **settings):
    world = World({"gpu0": 24}, limits=limits)
    world.add(*engines, preload=True, **settings)
    world.run(15)
    return world


def two_models(**settings):
    """Only one fits at a time, and `m` is loaded."""
    world = serving(BIG, **settings)
    world.add(BIG, model="other")
    return world


def waited(answer):
    return answer.first_token_at - answer.sent_at


def starts(world):
    return sum(isinstance(effect, Start) for _, effect in world.log)


@pytest.mark.parametrize(
    "fields", [{}, {"pin": "big"}, {"seeded": True, "begins_again": True}, {"max_tokens": LONG}]
)
def test_a_long_answer_is_paused_for_another_model_and_finished_afterwards(fields):
    world = two_models()
    long = world.send(LONG, pausable=True, **fields)
    world.run(60)
    other = world.send(model="other")
    world.run(250)
    assert waited(other) < 30
    assert (long.pauses, long.error) == (1, None) and long.finished_at < world.now


def test_an_answer_that_is_about_to_end_is_left_to():
    world = two_models()
    nearly = world.send(3100, max_tokens=3100, pausable=True)
    nearly.luck = 1
    world.run(30)
    world.send(model="other")
    world.run(30)
    assert nearly.pauses == 0


@pytest.mark.parametrize("short", [{"pausable": True}, {"max_tokens": 50}, {}])
def test_free_slots_serve_while_an_answer_that_cannot_be_paused_holds_up_a_drain(short):
    world = two_models()
    long = world.send(20_000)
    world.run(20)
    other = world.send(model="other")
    world.run(5)
    answer = world.send(50, **short)
    world.run(260)
    assert waited(answer) < 1 and answer.reason.why is Why.BACKFILL
    assert long.pauses == 0 and 0 < other.first_token_at - long.finished_at < 7


@pytest.mark.parametrize("pausable", [True, False])
def test_backfilling_does_not_keep_a_drain_from_ending(pausable):
    world = two_models()

    def keep_asking():
        world.send(600, keep_asking, pausable=pausable)

    long = world.send(6000)
    keep_asking(), keep_asking()
    world.run(20)
    other = world.send(model="other")
    world.run(200)
    assert other.first_token_at - long.finished_at < 20


def test_backfilled_answers_that_turn_into_tool_calls_do_not_keep_a_drain_from_ending():
    world, calling = two_models(), set()

    def call_a_tool():
        calling.add(world.send(1500, call_a_tool, pausable=True).request.id)

    def pause(id):
        if id in calling:
            world.scheduler.cannot_continue(id, begins_again=False)
        else:
            World._pause(world, id)

    world._pause = pause
    for seconds in (0, 6, 12):
        world.after(seconds, call_a_tool)
    world.run(30)
    other = world.send(model="other")
    world.run(200)
    assert waited(other) < 60


def test_nobody_times_out_behind_an_answer_that_is_left_to_finish():
    world = two_models()
    world.add(BIG, model="third")
    long = world.send(70_000)
    world.run(20)
    waiting = [world.send(model=name) for name in ("other", "third")]
    world.run(5)
    waiting.append(world.send(50, max_tokens=10**6, begins_again=True))
    world.run(1000)
    assert long.finished_at - long.sent_at > 2 * world.scheduler.limits.max_wait_seconds
    assert all(answer.error is None and answer.finished_at < world.now for answer in waiting)


def test_a_held_up_drain_does_not_excuse_the_wait_for_a_slot_elsewhere():
    world = two_models()
    world.add(replace(SMALL, slots=1), model="full")
    world.send(70_000), world.send(70_000, model="full")
    world.run(20)
    world.send(model="other")
    behind = world.send(model="full")
    world.run(310)
    assert behind.error.code is Code.QUEUE_TIMEOUT


def test_a_paused_answer_neither_times_out_nor_is_pushed_out():
    world = two_models()
    long = world.send(5000, pausable=True)
    world.run(20)
    world.send(10_000, model="other")
    world.run(15)
    world.scheduler.limits = QueueLimits(max_queued=1, max_wait_seconds=10)
    flood = [world.send(**HIGH) for _ in range(3)]
    world.run(300)
    assert flood[-1].error.code is Code.QUEUE_FULL
    assert (long.pauses, long.error) == (1, None) and long.finished_at < world.now


def test_a_paused_answer_outwaits_a_start_that_fails():
    world = two_models()
    long = world.send(5000, pausable=True)
    world.run(20)
    world.send(model="other")
    world.run(5)
    world.start_failures["big"] = "a passing fault"
    world.run(20)
    world.start_failures.clear()
    world.run(200)
    assert long.error is None and long.finished_at < world.now


@pytest.mark.parametrize("fields", [{"prompt_tokens": 30_000}, {"begins_again": True}])
def test_an_answer_gets_somewhere_however_often_its_slot_is_wanted(fields):
    world = serving(replace(BIG, slots=1))

    def interrupt():
        world.send(10, **HIGH)
        world.after(3, interrupt)

    low = world.send(1000, **LOW, **fields)
    interrupt()
    world.run(400)
    assert low.pauses > 3 and low.finished_at < world.now


def test_two_long_answers_take_turns_without_spending_their_time_on_starts():
    world = two_models()
    answers = [world.send(30_000, model=name, pausable=True) for name in ("m", "other")]
    world.run(1100)
    assert all(answer.finished_at < world.now and answer.pauses for answer in answers)


def test_a_reload_does_not_wait_for_a_long_answer():
    world = serving(BIG)
    long = world.send(LONG, pausable=True)
    world.run(20)
    [new] = world.add(BIG)
    world.apply(world.scheduler.retire([0], world.now))
    world.run(10)
    assert (long.replica, long.pauses) == (new, 1)


def test_a_removed_model_finishes_its_answers():
    world = two_models()
    long = world.send(5000, pausable=True)
    world.run(5)
    world.apply(world.scheduler.retire([0], world.now))
    world.send(model="other")
    world.run(100)
    assert (long.pauses, long.error) == (0, None)


@pytest.mark.parametrize(
    ("fields", "other", "moves"),
    [
        ({}, {}, True),
        ({"pin": "big"}, {}, False),
        ({"seeded": True}, {}, False),
        ({}, {"role": Role.FALLBACK}, False),
        ({}, {"features": frozenset()}, False),
    ],
)
def test_an_unload_moves_an_answer_only_where_it_may_go(fields, other, moves):
    able = {"features": frozenset({Feature.CONTINUATION})}
    world = serving(BIG, **able)
    long = world.send(LONG, pausable=True, **fields)
    world.add(replace(SMALL, speed={1: 98, 4: 294}), preload=True, **able | other)
    world.run(20)
    world.apply(world.scheduler.unload(0, world.now))
    world.run(20)
    assert (long.engine, long.pauses) == (("small", 1) if moves else ("big", 0))
    assert world.scheduler.state(0) is (State.STOPPED if moves else State.DRAINING)


@pytest.mark.parametrize("tokens", [200, 5000])
@pytest.mark.parametrize("fields", [{}, {"begins_again": True}])
def test_high_priority_starts_within_two_seconds_beside_a_full_batch(tokens, fields):
    world = serving(BIG)
    batch = [world.send(tokens, **LOW, **fields) for _ in range(2000)]
    urgent = []
    for _ in range(60):
        world.run(3.1)
        urgent.append(world.send(**HIGH))
    world.run(5)
    assert all(answer.error is None for answer in urgent) and max(map(waited, urgent)) < 2
    assert {answer.error.code for answer in batch if answer.error} == {Code.QUEUE_FULL}
    assert sum(answer.pauses for answer in batch) <= len(urgent)


def test_a_batch_that_waits_at_the_batch_limit_does_not_hold_up_high_priority():
    world = serving(Engine("flat", {1: 100, 16: 100}, slots=16))
    for _ in range(200):
        world.send(600, **LOW)
    world.run(400)
    assert world.scheduler.view(0).running < 12
    urgent = []
    for _ in range(150):
        urgent.append(world.send(5, **HIGH))
        world.run(0.3)
    world.run(5)
    assert max(map(waited, urgent)) < 2


def test_a_batch_that_cannot_be_paused_leaves_a_slot_free():
    world = serving(BIG)
    for _ in range(100):
        world.send(5000, priority=Priority.LOW)
    urgent = []
    for _ in range(60):
        urgent.append(world.send(**HIGH))
        world.run(3)
    assert max(map(waited, urgent)) < 2


def test_a_slot_is_not_freed_if_reading_the_prompt_again_would_take_longer_than_the_wait():
    world = serving(replace(BIG, slots=1))
    low = world.send(100, prompt_tokens=9000, max_tokens=100, **LOW)
    world.run(3)
    world.send()
    world.run(20)
    assert low.pauses == 0


def test_a_batch_for_one_model_does_not_keep_another_from_loading():
    world = two_models()
    for _ in range(1000):
        world.send(3000, **LOW)
    world.run(400)
    other = world.send(2000, model="other", pausable=True)
    world.run(20)
    assert waited(other) < 10 and (other.pauses, starts(world)) == (0, 2)


def test_low_priority_waits_for_as_long_as_its_client_does():
    world = serving(BIG)
    batch = [world.send(600, **LOW) for _ in range(300)]
    world.run(700)
    assert all(answer.error is None and answer.finished_at < world.now for answer in batch)
    assert max(map(waited, batch)) > world.scheduler.limits.max_wait_seconds


@pytest.mark.parametrize("flood", list(Priority))
@pytest.mark.parametrize("priority", list(Priority))
@pytest.mark.parametrize("limit", [{"max_queued": 100}, {"max_queued_bytes": 100}])
def test_one_key_cannot_fill_the_queue_against_another(flood, priority, limit):
    world = serving(BIG, limits=QueueLimits(**limit))
    for _ in range(150):
        world.send(priority=flood, client="flood", size_bytes=1)
    late = [world.send(priority=priority, client="late", size_bytes=1) for _ in range(5)]
    refused = world.send(priority=flood, client="flood", size_bytes=1)
    assert all(answer.error is None for answer in late)
    assert refused.error.code is Code.QUEUE_FULL and world.scheduler.queued("m") == 100


def test_under_one_key_the_less_urgent_make_room():
    world = serving(BIG, limits=QueueLimits(max_queued=10))
    batch = [world.send(priority=Priority.LOW, pausable=True) for _ in range(14)]
    assert all(world.send(priority=Priority.HIGH).error is None for _ in range(10))
    assert "gave way" in batch[-1].error.message
