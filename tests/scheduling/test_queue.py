from benchmarks.simulator.hardware import Engine
from benchmarks.simulator.world import World
from gateway.errors import Code
from gateway.scheduling.queue import HEAD_START_TURNS, MAX_YIELD_TURNS
from gateway.scheduling.types import Priority, QueueLimits

ONE_SLOT = Engine("one", {1: 100}, slots=1, start_seconds=1)


def occupied(tokens=100, **limits):
    world = World({"gpu0": 24}, limits=QueueLimits(**limits))
    world.add(ONE_SLOT, preload=True)
    world.run(2)
    world.send(tokens)
    return world


def served(world):
    world.run(200)
    answers = [answer for answer in world.answers[1:] if answer.engine]
    return sorted(answers, key=lambda answer: answer.dispatched_at)


def test_higher_priority_goes_first_and_a_retry_before_all():
    world = occupied()
    low, normal, high = (world.send(priority=priority) for priority in reversed(Priority))
    retry = world.send(priority=Priority.LOW, retry=True)
    assert served(world) == [retry, high, normal, low]


def test_low_priority_is_overtaken_only_so_often():
    world = occupied()
    low = world.send(10, priority=Priority.LOW)
    for _ in range(100):
        world.send(10, priority=Priority.HIGH)
    assert served(world).index(low) <= 2 * HEAD_START_TURNS


def test_clients_take_turns_however_much_one_has_sent():
    world = occupied()
    for _ in range(50):
        world.send(10, client="flood")
    world.run(3)
    late = [world.send(10, client="late") for _ in range(3)]
    after = [answer for answer in served(world) if answer.dispatched_at > late[0].sent_at]
    assert [answer.request.client for answer in after[:6]].count("late") == 3


def test_a_subqueue_that_cannot_move_holds_up_no_other():
    world = occupied()
    world.add(Engine("late", {1: 10}, start_seconds=60))
    stuck, plain = world.send(pin="late"), world.send()
    assert served(world) == [plain, stuck]


def test_a_full_queue_refuses_with_a_hint_but_never_a_retry():
    world = occupied(max_queued=2)
    answers = [world.send() for _ in range(3)]
    assert [answer.error and answer.error.code for answer in answers] == [
        None,
        None,
        Code.QUEUE_FULL,
    ]
    assert 1 <= answers[2].error.retry_seconds <= 60
    assert world.send(retry=True).error is None


def test_queued_bytes_are_limited_and_come_back_on_cancelling():
    world = occupied(max_queued_bytes=1000)
    first = world.send(size_bytes=600)
    assert "max_queued_bytes" in world.send(size_bytes=600).error.message
    world.apply(world.scheduler.release(first.request.id, None, world.now))
    second = world.send(size_bytes=600)
    assert served(world) == [second]


def test_with_no_queue_a_refused_request_still_starts_the_engine():
    world = World({"gpu0": 24}, limits=QueueLimits(max_queued=0))
    world.add(ONE_SLOT)
    for _ in range(3):
        last = world.send(10)
        world.run(2)
    assert world.answers[0].error.code is Code.QUEUE_FULL and last.engine == "one"


def test_no_request_waits_beyond_max_wait():
    world = occupied(tokens=10_000, max_wait_seconds=5)
    answer = world.send()
    world.run(6)
    assert answer.error.code is Code.QUEUE_TIMEOUT and "limits.max_wait" in answer.error.message
    assert world.scheduler.queued("m") == 0


def test_order_survives_many_cancellations():
    world = occupied()
    answers = [world.send(1) for _ in range(300)]
    for answer in answers[1:-2]:
        world.apply(world.scheduler.release(answer.request.id, None, world.now))
    assert served(world) == [answers[0], *answers[-2:]]


def test_short_prompts_overtake_a_long_one_within_its_flow_and_only_so_often():
    world = occupied()
    long = world.send(10, prompt_tokens=20_000, client="a")
    other = world.send(10, prompt_tokens=20_000, client="b")
    for _ in range(100):
        world.send(10, client="a")
    order = served(world)
    assert order.index(other) <= 1 and 1 < order.index(long) <= MAX_YIELD_TURNS + 1
