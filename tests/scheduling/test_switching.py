from dataclasses import replace

from benchmarks.simulator.published import EXLLAMA, SETS, VLLM
from benchmarks.simulator.scenarios import one_fits, one_fits_after_a_lone_user, starts, together
from benchmarks.simulator.traces import Phase, Trace, add_users, bursts_until, play
from benchmarks.simulator.world import World
from engines.fit import Fit
from engines.spec import Feature
from gateway.scheduling.types import Prior, Shift, Sleep, Start, Stop, Wake, Why

BIG_EXLLAMA, BIG_VLLM = replace(EXLLAMA, gib=20), replace(VLLM, gib=20)


def effects(world, *kinds):
    return [(at, effect) for at, effect in world.log if isinstance(effect, kinds)]


def test_a_lasting_high_load_causes_one_swap_and_its_passing_one_more():
    world = one_fits_after_a_lone_user(SETS["A"])
    play(world, Trace([Phase(0, 60, 1), Phase(60, 660, 8), Phase(660, 1260, 1)]))
    assert starts(world) == ["ExLlamaV2", "vLLM", "ExLlamaV2"]
    assert [shift.reason.why for _, shift in effects(world, Shift)] == [Why.SWITCH] * 2


def test_short_bursts_cause_no_swap():
    world = one_fits_after_a_lone_user(SETS["A"])
    play(world, Trace([Phase(0, 900, 1)], bursts_until(900, every=120)))
    assert starts(world) == ["ExLlamaV2"]


def test_one_burst_causes_no_swap_but_traffic_that_is_all_bursts_causes_one_between_them():
    world, started = one_fits_after_a_lone_user(SETS["A"]), []
    for _ in range(15):
        add_users(world, Phase(0, 5, 8))
        world.run(180)
        started.append(starts(world))
    assert started[0] == ["ExLlamaV2"] and started[-1] == ["ExLlamaV2", "vLLM"]
    assert max(answer.dispatched_at - answer.sent_at for answer in world.answers) < 15


def test_when_both_fit_the_old_engine_serves_while_the_new_one_starts():
    world = World({"gpu0": 24})
    world.add(EXLLAMA, preload=True)
    world.add(VLLM)
    world.run(20)
    play(world, Trace([Phase(0, 120, 8)]))
    began = effects(world, Start)[1][0]
    meanwhile = [a for a in world.answers if began < a.dispatched_at < began + VLLM.start_seconds]
    assert meanwhile and not effects(world, Stop)
    assert world.answers[-1].engine == "vLLM"


def test_with_nothing_loaded_the_load_picks_the_engine():
    for users, engine in ((1, "ExLlamaV2"), (16, "vLLM")):
        world = World({"gpu0": 24})
        world.add(
            replace(EXLLAMA, name="blocker", gib=20, start_seconds=5), model="x", preload=True
        )
        world.run(1)
        world.add(BIG_EXLLAMA, BIG_VLLM)
        answers = [world.send() for _ in range(users)]
        world.run(120)
        assert {answer.engine for answer in answers} == {engine}


def test_side_tasks_cause_no_switch():
    world = one_fits_after_a_lone_user(SETS["A"])
    add_users(world, Phase(0, 600, 1))
    add_users(world, Phase(0, 600, 4), side_task=True)
    world.run(600)
    assert starts(world) == ["ExLlamaV2"]


def test_an_engine_that_recent_requests_depend_on_is_not_swapped_out():
    world, tools = World({"gpu0": 24}), frozenset({Feature.TOOLS})
    world.add(BIG_EXLLAMA, preload=True, features=tools)
    world.add(BIG_VLLM)
    add_users(world, Phase(20, 600, 8), needs=tools)
    world.run(600)
    assert starts(world) == ["ExLlamaV2"]


def test_nothing_is_swapped_for_a_variant_of_unknown_speed():
    world = World({"gpu0": 24})
    world.add(replace(BIG_EXLLAMA, speed={1: 20}), preload=True)
    world.add(BIG_VLLM, prior=Prior())
    add_users(world, Phase(20, 600, 8))
    world.run(600)
    assert starts(world) == ["ExLlamaV2"]


def test_an_engine_that_can_sleep_does_so_and_is_woken_for_the_next_high_load():
    world = World({"gpu0": 24, "host": 64})
    world.add(BIG_EXLLAMA, preload=True)
    world.add(replace(BIG_VLLM, wake_seconds=2), idle_seconds=None)
    world.run(20)
    play(world, Trace([Phase(0, 300, 8), Phase(300, 600, 1), Phase(600, 700, 8)]))
    kinds = [type(e) for _, e in effects(world, Start, Stop, Sleep, Wake) if e.replica == 1]
    assert kinds == [Start, Sleep, Wake]


def test_it_steps_down_when_another_program_takes_memory_and_up_when_that_leaves():
    world = World({"gpu0": 24})
    small = replace(EXLLAMA, name="small", speed={1: 90}, gib=9, start_seconds=2)
    world.add(replace(EXLLAMA, name="big", gib=18), small)
    add_users(world, Phase(0, 300, 1))
    world.run(60)
    world.cards["gpu0"].others_bytes = 10 * 2**30
    world.run(120)
    assert world.answers[-2].engine == "small" and world.cards["gpu0"].free_bytes > 0
    world.cards["gpu0"].others_bytes = 0
    world.run(120)
    assert starts(world) == ["big", "small", "big"]
    assert not any(answer.error for answer in world.answers)


def test_a_variant_that_had_to_spill_restarts_whole_once_there_is_room():
    def fit(room):
        whole = BIG_EXLLAMA.fit(room)
        return whole if isinstance(whole, Fit) else replace(EXLLAMA.fit(room), pace=0.1)

    world = World({"gpu0": 24})
    world.cards["gpu0"].others_bytes = 10 * 2**30
    world.read_devices()
    world.add(EXLLAMA, fit=fit)
    add_users(world, Phase(0, 200, 1))
    world.run(100)
    assert world.scheduler.view(0).fit.pace == 0.1
    world.cards["gpu0"].others_bytes = 0
    world.run(60)
    assert world.scheduler.view(0).fit.pace == 1 and len(starts(world)) == 2


def test_where_only_one_fits_the_engine_for_a_crowd_is_preloaded_and_a_lone_user_soon_leaves_it():
    assert starts(together(SETS["A"]))[0] == "ExLlamaV2"
    world = one_fits(SETS["A"])
    assert starts(world) == ["vLLM"]
    play(world, Trace([Phase(0, 300, 1, pause_seconds=10)]))
    assert starts(world) == ["vLLM", "ExLlamaV2"]
    assert sum(answer.engine == "vLLM" for answer in world.answers) < 12


def test_the_next_launch_preloads_the_engine_that_has_served_most():
    first = one_fits(SETS["A"])
    play(first, Trace([Phase(0, 600, 1, pause_seconds=10)]))
    world = World({"gpu0": 24})
    world.add_specs(
        [
            world.spec(engine, preload=True, profile=first.scheduler.profile(id))
            for id, engine in enumerate(first.engines)
        ]
    )
    world.run(60)
    assert starts(world) == ["ExLlamaV2"]


def test_long_first_prompts_cause_the_swap_before_they_are_cached_on_the_wrong_engine():
    world = one_fits(SETS["A"])
    agents = [world.send(400, prompt_tokens=25_000, pausable=True) for _ in range(4)]
    world.run(120)
    assert starts(world) == ["vLLM", "ExLlamaV2"]
    assert {answer.engine for answer in agents} == {"ExLlamaV2"}


def test_a_switch_is_charged_for_the_caches_that_it_loses():
    def swapped_at(shared):
        world = World({"gpu0": 24})
        world.add(replace(BIG_EXLLAMA, name="slow", speed={1: 120}, prompt_speed=800), preload=True)
        world.add(replace(BIG_EXLLAMA, prompt_speed=800))
        world.run(20)
        for turn in range(200):
            world.send(400, prompt_tokens=shared + 200, shared_tokens=shared, conversation=turn % 4)
            world.run(45)
            if len(starts(world)) > 1:
                return turn
        return None

    assert 3 * swapped_at(100) < swapped_at(20_000)
