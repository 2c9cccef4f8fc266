import json
import random
import subprocess
import sys
from dataclasses import replace

import pytest

from benchmarks.replay import compare, run
from benchmarks.simulator import baselines, recordings, scenarios
from benchmarks.simulator.hardware import Engine
from benchmarks.simulator.published import EXLLAMA, SETS, VLLM
from benchmarks.simulator.recordings import Recording, Turn
from benchmarks.simulator.world import World
from gateway.scheduling.latency_model import Forecast, LatencyModel, Work
from gateway.scheduling.replay import Gear, Record, Speeds, Traffic
from gateway.scheduling.types import Prior, Priority, Why

HEADER = "seconds,prompt_tokens,output_tokens,conversation,shared_tokens\n"


def at_random(rate, count, prompt, output, seed=0):
    """Requests of no conversation, with lengths spread around these means."""
    chance, now, turns = random.Random(seed), 0.0, []
    for _ in range(count):
        now += chance.expovariate(rate)
        lengths = (1 + int(chance.gammavariate(2, mean / 2)) for mean in (prompt, output))
        turns.append([Turn(now, *lengths)])
    return Recording(turns)


def in_bursts(count, size):
    """An editor's: long prompts and short answers, many at once."""
    turns = [each[0] for each in at_random(1, count * size, 2000, 25).conversations]
    return Recording(
        [[replace(t, seconds=n // size * 60 + n % size / 5)] for n, t in enumerate(turns)]
    )


def gear(speed, limit=16):
    fitted = LatencyModel(Prior(speed=speed, prompt_speed=1e9, stated=True))
    return Gear(Speeds(Forecast(fitted, Work(1, 150), slots=16, pace=1)), limit)


def record(arrived_at, finished_at, conversation=None):
    return Record(arrived_at, finished_at, 1, 0, 100, conversation, pausable=True)


def test_a_replay_shares_an_engine_or_queues_for_it():
    together = Traffic([record(0, 9), record(0, 9), record(0, 9)])
    assert gear({1: 100}).alone(together).latencies == pytest.approx([3, 3, 3], abs=0.1)
    assert gear({1: 100}, 2).alone(together).latencies == pytest.approx([2, 2, 3], abs=0.1)
    assert gear({1: 100, 3: 300}).alone(together).latencies == pytest.approx([1, 1, 1], abs=0.1)


@pytest.mark.parametrize("pause, conversation", [(0.01, None), (0.5, 7)])
def test_a_client_that_waited_for_each_answer_builds_no_queue_on_a_slower_engine(
    pause, conversation
):
    turns = [record(n, n + 1 - pause, conversation) for n in range(20)]
    assert gear({1: 25}).alone(Traffic(turns)).peak_load == 1
    strangers = [record(n, n + 0.5) for n in range(20)]
    assert gear({1: 25}).alone(Traffic(strangers)).peak_load > 10


@pytest.mark.parametrize("name, rate", [("A", 0.15), ("B", 0.6), ("C", 0.5)])
def test_with_arrivals_at_random_it_keeps_to_the_best_engine_and_seldom_shifts(name, rate):
    found = compare(at_random(rate, 500, 1200, 220), SETS[name], seed=0)
    assert found.together < 1.08 and found.one_fits < 1.2
    assert found.runs["together"].shifts < 40


def test_in_bursts_a_batch_limit_lets_the_first_answers_end_before_all_prompts_are_read():
    alone = run(baselines.only(EXLLAMA, 0), in_bursts(15, 20))
    ours = run(scenarios.together([EXLLAMA]), in_bursts(15, 20))
    assert ours.mean_seconds < 0.75 * alone.mean_seconds


def test_the_batch_limit_holds_nobody_for_long_and_high_priority_not_at_all():
    world = scenarios.together([EXLLAMA])
    run(world, in_bursts(15, 20))
    long = [world.send(20_000) for _ in range(5)]
    urgent = world.send(priority=Priority.HIGH)
    world.run(0.3)
    assert urgent.engine and not long[-1].engine
    short = world.send(10)
    world.run(20)
    assert short.finished_at < world.now < min(answer.finished_at for answer in long)


def test_a_limit_that_was_learnt_on_instant_answers_does_not_hold_up_long_ones():
    engine = Engine("quick", {1: 5000}, prompt_speed=1e5, slots=64, start_seconds=1)
    world = scenarios.together([engine], prior=lambda e: Prior(speed=e.speed, stated=True))
    for _ in range(10):
        for _ in range(32):
            world.send(1, prompt_tokens=200)
        world.run(2)
    streams = [world.send(10_000) for _ in range(64)]
    assert not streams[-1].engine
    world.run(1)
    assert all(answer.engine for answer in streams)


def test_the_time_saved_is_estimated_within_half():
    recording, world = in_bursts(15, 20), scenarios.together(SETS["A"])
    ours, alone = run(world, recording), run(baselines.only(EXLLAMA, 0), recording)
    saving = world.scheduler.saving("m")
    assert saving.variant == EXLLAMA.name
    assert saving.seconds == pytest.approx(300 * (alone.mean_seconds - ours.mean_seconds), rel=0.5)
    assert scenarios.together([VLLM]).scheduler.saving("m") is None


def test_agents_stay_where_their_prompts_are_cached():
    turns = [Turn(n * 6.0, 20_000 + n * 200, 200, 19_800 + n * 200) for n in range(40)]
    found = compare(Recording([turns] * 4, agents=True), SETS["B"], seed=0)
    assert found.together < 1.02 and found.runs["together"].pauses <= 4


def test_requests_that_share_a_long_prefix_go_where_it_is_cached():
    world = World({"gpu0": 24, "gpu1": 24})
    engine = Engine("e", {1: 100, 16: 1600}, start_seconds=1)
    world.add_specs([world.spec(engine, index=n, resident=True) for n in range(2)])
    world.run(5)
    answers = {"manual": [], "contract": []}
    for number, name in enumerate(["manual", "contract", "contract", "manual", "manual"] * 3):
        fields = {"prefixes": ((hash(name), 8000),), "conversation": number}
        answers[name].append(world.send(prompt_tokens=8100, **fields))
        world.run(10)
    assert [len({answer.replica for answer in each}) for each in answers.values()] == [1, 1]
    assert Why.AFFINITY in {answer.reason.why for answer in world.answers}


def test_a_file_whose_conversations_all_start_at_0_is_of_agents_that_wait(tmp_path):
    path = tmp_path / "agents.csv"
    path.write_text(HEADER + "0,90000,5000,a,0\n1,99000,10,a,90000\n0,10,10,b,0\n")
    recording = recordings.read(path).within(32_768)
    first, _, second = recordings.replay(baselines.only(EXLLAMA, 0), recording)
    assert second.sent_at == pytest.approx(first.finished_at + 1)
    assert second.first_token_at - second.sent_at < 1.5, "only its new part is read"


def test_the_command_prints_both_ratios_or_the_line_that_it_cannot_read(tmp_path):
    path = tmp_path / "trace.csv"
    command = [sys.executable, "-m", "benchmarks.replay", path, "--set", "B", "--json"]
    path.write_text(HEADER + "".join(f"{n * 3},500,50,,0\n" for n in range(20)))
    printed = json.loads(subprocess.check_output(command))
    assert printed["together"] == pytest.approx(1, abs=0.05) and printed["one_fits"] > 1
    assert printed["runs"]["together"]["first_token_p95_seconds"] > 0
    path.write_text(HEADER + "0,500,many,,0\n")
    assert (
        "trace.csv:2" in subprocess.run(command, capture_output=True, text=True, check=False).stderr
    )
