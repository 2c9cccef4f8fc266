import ast
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from benchmarks.simulator.hardware import GIB, Engine
from benchmarks.simulator.traces import Phase, add_users
from benchmarks.simulator.world import World
from engines.fit import Fit
from engines.messages import EngineMetrics
from gateway import scheduling
from gateway.errors import Code
from gateway.scheduling.scheduler import Scheduler
from gateway.scheduling.types import (
    MemoryReading,
    Prepare,
    QueueLimits,
    Reject,
    ReplicaSpec,
    Request,
    Role,
    Start,
    State,
)

FAST = Engine("fast", {1: 200}, start_seconds=1)
SLOW = Engine("slow", {1: 50}, start_seconds=1)


def attempts(world, id=0):
    return [(at, e) for at, e in world.log if isinstance(e, Start) and e.replica == id]


def crash(world, id=0):
    world.apply(world.scheduler.crashed(id, "killed", world.now))


def test_a_failed_start_gives_its_cause_at_once_to_those_waiting_and_those_who_follow():
    world = World({"gpu0": 24})
    world.add(FAST)
    world.start_failures["fast"] = "unknown flag --foo"
    waiting = world.send()
    world.run(0.6)
    for answer in (waiting, world.send()):
        assert answer.error.code is Code.ENGINE_UNAVAILABLE and answer.error.retry_seconds
        assert "unknown flag --foo" in answer.error.message


def test_after_a_failed_start_another_variant_serves():
    world = World({"gpu0": 24})
    world.add(FAST, SLOW)
    world.start_failures["fast"] = "broken"
    answer = world.send()
    world.run(5)
    assert answer.engine == "slow"


def test_a_failing_variant_is_retried_ever_more_slowly_and_returns_after_a_probe():
    world = World({"gpu0": 24})
    world.add(FAST, preload=True)
    world.add(SLOW, role=Role.FALLBACK, preload=True)
    world.start_failures["fast"] = "broken"
    add_users(world, Phase(5, 300, 1))
    world.run(100)
    gaps = [later - earlier for (earlier, _), (later, _) in pairwise(attempts(world))]
    assert gaps == sorted(gaps) and gaps[-1] > 30
    assert all(answer.dispatched_at == answer.sent_at for answer in world.answers)

    world.start_failures.clear()
    world.run(100)
    assert attempts(world)[-1][1].probe and world.answers[-1].engine == "fast"


def test_a_request_waits_for_a_crashed_engine_even_through_its_back_off():
    world = World({"gpu0": 24})
    world.add(FAST, preload=True)
    for _ in range(4):
        world.run(10)
        crash(world)
        answer = world.send(1)
    world.run(1)
    assert world.scheduler.state(0) is State.FAILED
    world.run(10)
    assert answer.engine == "fast" and not any(answer.error for answer in world.answers)
    assert [start.probe for _, start in attempts(world)] == [False, False, True, True, True]


def test_a_second_report_of_one_death_changes_nothing():
    world = World({"gpu0": 24})
    world.add(FAST, preload=True)
    world.run(2)
    crash(world)
    assert world.scheduler.crashed(0, "killed", world.now) == []


def test_the_other_clients_of_a_sleeping_engine_are_no_longer_load():
    world = World({"gpu0": 24})
    world.add(replace(FAST, gib=14, wake_seconds=1), replace(SLOW, speed={1: 50, 16: 800}))
    world.add(replace(SLOW, gib=14), model="other")
    world.send(pin="fast")
    world.run(10)
    for _ in range(2):
        world.scheduler.observe_metrics(0, EngineMetrics(running=12, waiting=0), world.now)
    world.send(model="other")
    world.run(10)
    assert world.scheduler.state(0) is State.ASLEEP
    answer = world.send()
    world.run(10)
    assert answer.engine == "fast"


def test_a_stop_that_fails_still_frees_the_device():
    scheduler = Scheduler(QueueLimits())
    scheduler.observe_devices({"gpu0": MemoryReading(24 * GIB, None)}, 0)
    scheduler.add([ReplicaSpec(id=0, model="m", name="v", fit=FAST.fit, preload=True)], 0)
    scheduler.prepared(0, 0)
    scheduler.started(0, {}, None, 1)
    scheduler.unload(0, 2)
    scheduler.failed(0, "The device could not be read.", 3)
    assert scheduler.state(0) is State.STOPPED
    assert scheduler.device_view("gpu0").promised_bytes == 0


def test_out_of_memory_is_retried_smaller_until_nothing_smaller_is_left():
    def fit(room):
        fits = (replace(FAST, gib=gib).fit(room) for gib in (20, 16, 12))
        return next((fit for fit in fits if isinstance(fit, Fit)), replace(FAST, gib=12).fit(room))

    scheduler = Scheduler(QueueLimits())
    scheduler.observe_devices({"gpu0": MemoryReading(24 * GIB, None)}, 0)
    scheduler.add([ReplicaSpec(id=0, model="m", name="v", fit=fit)], 0)
    assert scheduler.submit(Request(id=0, model="m", prompt_tokens=1), 0) == [Prepare(0)]
    (effect,), sizes = scheduler.prepared(0, 0), []
    while isinstance(effect, Start):
        sizes.append(effect.fit.footprint["gpu0"] / GIB)
        (effect,) = scheduler.failed(0, "CUDA out of memory", 1, out_of_memory=True)
    assert sizes == [20, 16, 12]
    assert isinstance(effect, Reject) and "CUDA out of memory" in effect.error.message


def test_no_other_module_assigns_to_a_replicas_state():
    owned = {"state", "detail", "pending_start", "pending_stop", "last_start", "keep_warm"}
    owned |= {"prepared", "can_sleep", "retired", "held", "held_awake", "caps", "fit", "context"}
    writers = {
        (path.name, node.attr == "caps")
        for path in Path(scheduling.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if node.attr in owned
    }
    assert writers == {("replica.py", False), ("sizing.py", True)}
