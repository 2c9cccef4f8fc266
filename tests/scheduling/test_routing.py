from dataclasses import replace

import pytest

from benchmarks.simulator.hardware import Engine
from benchmarks.simulator.published import EXLLAMA, LLAMACPP, VLLM, shipped_prior
from benchmarks.simulator.scenarios import no_prior, together
from benchmarks.simulator.traces import Phase, add_users
from benchmarks.simulator.world import World
from engines.messages import EngineMetrics
from gateway.scheduling.types import Prior, Role, Shift, Why

SOLO = Engine("solo", {1: 200, 16: 200}, start_seconds=1)
BATCH = Engine("batch", {1: 100, 16: 1600}, start_seconds=1)


def loaded(*engines, cards=None):
    world = World(cards or {"gpu0": 24})
    world.add(*engines, preload=True)
    world.run(10)
    return world


def serve(world, users, seconds):
    """Gives the answers that these users asked for, once all have come."""
    first = len(world.answers)
    add_users(world, Phase(0, seconds, users), seed=first)
    world.run(seconds)
    while any(answer.finished_at > world.now for answer in world.answers[first:]):
        world.run(1)
    return world.answers[first:]


def share(answers, engine):
    return sum(answer.engine == engine.name for answer in answers) / len(answers)


def test_one_user_gets_the_single_stream_engine_and_many_get_the_batching_one():
    world = loaded(BATCH, SOLO)
    assert share(serve(world, 1, 20), SOLO) == 1
    busy = serve(world, 16, 10)
    assert share(busy[2:], BATCH) == 1
    assert busy[-1].reason.text == "fastest for 16 requests at once"
    shifts = [e for at, e in world.log if isinstance(e, Shift) and at <= busy[-1].sent_at]
    assert [(shift.source, shift.target) for shift in shifts] == [(1, 0)]


def test_a_burst_ends_up_on_the_batching_engine_whole():
    world = loaded(SOLO, Engine("between", {1: 150, 4: 600}, start_seconds=1), BATCH)
    burst = [world.send(400, pausable=True) for _ in range(16)]
    assert burst[0].engine == "solo"
    world.run(0.3)
    assert share(burst, BATCH) == 1
    world.run(10)
    assert max(answer.pauses for answer in burst) == 1
    assert max(answer.finished_at for answer in burst) < world.now


@pytest.mark.parametrize(
    "fields",
    [
        {"pausable": False},
        {"pin": "solo"},
        {"seeded": True},
        {"prompt_tokens": 20_000},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_an_answer_is_left_behind_if_it_may_not_move_or_is_too_long_to_read_again(fields):
    world = loaded(SOLO, BATCH)
    serve(world, 1, 5)
    first = world.send(400, **{"pausable": True, "max_tokens": 400} | fields)
    world.run(fields.get("prompt_tokens", 0) / SOLO.prompt_speed + 0.5)
    crowd = [world.send(400, pausable=True) for _ in range(15)]
    world.run(60)
    assert share(crowd[2:], BATCH) == 1
    assert (first.engine, first.pauses) == ("solo", 0)


def test_a_rise_is_followed_within_a_second_and_a_fall_within_four():
    world = loaded(SOLO, BATCH)
    for _ in range(4):
        world.send(1000, pausable=True)
        world.run(0.25)
    assert world.send(10, pausable=True).engine == "batch"
    world.run(60)
    busy = [world.send(200, pausable=True) for _ in range(16)]
    while any(answer.finished_at > world.now for answer in busy):
        world.run(0.05)
    assert world.scheduler.view(1).chosen, "a dip is not yet a fall"
    world.run(3)
    assert world.send(10).engine == "solo"


def test_a_load_that_keeps_coming_back_stays_on_the_batching_engine_until_it_settles():
    world = loaded(SOLO, replace(BATCH, speed={1: 170, 16: 1600}))
    for pin in ("solo", "batch") * 16:
        world.send(pin=pin)
        world.run(5)
    firsts = []
    for _ in range(5):
        first, *_ = (world.send() for _ in range(8))
        firsts.append(first.engine)
        world.run(10)
    assert firsts == ["solo", "batch", "batch", "batch", "batch"]
    assert share(serve(world, 1, 120)[-20:], SOLO) > 0.9


def test_a_client_that_is_left_alone_after_many_bursts_is_soon_back_on_its_engine():
    world = loaded(SOLO, BATCH)
    for _ in range(6):
        burst = [world.send() for _ in range(8)]
        world.run(5)
    assert share(burst, BATCH) == 1
    assert share(serve(world, 1, 30)[4:], SOLO) == 1


def test_on_one_device_a_request_waits_for_the_chosen_engine():
    world = loaded(replace(SOLO, slots=2), replace(BATCH, speed={1: 20, 16: 100}))
    answers = [world.send() for _ in range(6)]
    world.run(20)
    assert share(answers, SOLO) == 1


def test_another_device_takes_the_overflow_only_when_that_is_sooner():
    fast = Engine("fast", {1: 100}, slots=1, device="gpu0", start_seconds=1)
    slow = Engine("slow", {1: 20}, slots=1, device="gpu1", start_seconds=1)
    world = loaded(fast, slow, cards={"gpu0": 24, "gpu1": 24})
    assert share(serve(world, 2, 30), fast) == 1
    overflow = [answer for answer in serve(world, 12, 60) if answer.engine == "slow"]
    assert overflow and {answer.reason.why for answer in overflow} == {Why.OVERFLOW}


def test_concurrency_is_limited_where_more_slows_everyone_but_not_for_pinned_requests():
    world = loaded(Engine("choking", {1: 100, 4: 300, 16: 100}, start_seconds=1))
    serve(world, 16, 120)
    for _ in range(16):
        world.send()
    assert world.scheduler.view(0).running == 4
    world.run(60)
    for _ in range(16):
        world.send(pin="choking")
    assert world.scheduler.view(0).running == 16


def test_a_limit_is_checked_now_and_then_and_goes_if_it_was_wrong():
    world = World({"gpu0": 24})
    world.add(replace(BATCH, slots=8), prior=Prior(speed={1: 100, 4: 400, 8: 200}, stated=True))
    serve(world, 8, 600)
    for _ in range(8):
        world.send()
    assert world.scheduler.view(0).running == 8


def test_an_engine_that_has_become_slower_is_not_limited_by_its_old_figures():
    world = loaded(replace(BATCH))
    for users in (4, 16):
        serve(world, users, 60)
    vars(world.engines[0])["speed"] = {1: 10, 16: 160}
    serve(world, 16, 900)
    for _ in range(16):
        world.send()
    assert world.scheduler.view(0).running == 16


def test_pinned_requests_teach_the_latency_model():
    world = together([replace(VLLM, speed={1: 30})])
    for _ in range(3):
        world.send(pin="vLLM")
        world.run(10)
    view = world.scheduler.view(0)
    assert view.samples == 3 and view.speed[1] == pytest.approx(30, rel=0.15)


def test_side_tasks_use_what_is_loaded_and_are_not_load():
    world = loaded(SOLO, BATCH)
    answers = [
        world.send(),
        *(world.send(side_task=True) for _ in range(5)),
    ]
    assert share(answers, SOLO) == 1
    assert answers[-1].reason.why is Why.SIDE_TASK


def test_other_clients_of_an_engine_count_as_load_once_seen_twice():
    world = loaded(SOLO, BATCH)
    world.scheduler.observe_metrics(1, EngineMetrics(running=10, waiting=2), world.now)
    assert world.send(100).engine == "solo"
    world.run(1)
    world.scheduler.observe_metrics(1, EngineMetrics(running=10, waiting=2), world.now)
    assert world.send(100).engine == "batch"


def test_an_engine_whose_cache_is_full_gets_no_more():
    world = loaded(BATCH)
    world.send(1000)
    world.scheduler.observe_metrics(
        0, EngineMetrics(running=1, waiting=0, kv_usage=0.99), world.now
    )
    held_back = world.send()
    assert held_back.engine is None
    world.scheduler.observe_metrics(0, EngineMetrics(running=1, waiting=0, kv_usage=0.5), world.now)
    world.run(0.3)
    assert held_back.engine == "batch"


def test_a_long_conversation_stays_where_it_is_cached_until_staying_has_cost_a_prefill():
    world = loaded(SOLO, replace(BATCH, speed={1: 150, 16: 1600}))
    world.send(conversation=1, prompt_tokens=6000, pin="batch")
    turns = []
    for _ in range(30):
        world.run(10)
        turns.append(world.send(conversation=1, prompt_tokens=6000))
    assert turns[0].reason.why is Why.AFFINITY and turns[0].engine == "batch"
    assert turns[-1].engine == "solo"


def test_a_short_conversation_moves_and_a_side_task_does_not_move_a_long_one():
    world = loaded(SOLO, replace(BATCH, speed={1: 150, 16: 1600}))
    world.send(conversation=1, prompt_tokens=20, pin="batch")
    world.run(10)
    world.send(conversation=2, prompt_tokens=6000, pin="batch")
    world.run(10)
    for fields, engine in [
        ({"conversation": 1, "prompt_tokens": 40}, "solo"),
        ({"conversation": 2, "prompt_tokens": 6000, "side_task": True}, "solo"),
        ({"conversation": 2, "prompt_tokens": 6000}, "batch"),
    ]:
        assert world.send(**fields).engine == engine
        world.run(10)


def test_variants_with_no_prior_are_measured_and_then_ranked():
    world = together([BATCH, SOLO], prior=no_prior)
    serve(world, 1, 15)
    serve(world, 8, 45)
    assert share(serve(world, 8, 60), BATCH) > 0.9
    assert share(serve(world, 1, 60), SOLO) > 0.9


@pytest.mark.parametrize("speed, tried", [({1: 200, 16: 200}, False), ({1: 105, 16: 1500}, True)])
def test_a_rival_with_no_prior_is_measured_in_a_larger_batch_unless_it_was_far_behind(speed, tried):
    rival = Engine("rival", speed, start_seconds=1)
    world = together([BATCH, rival], prior=no_prior)
    for pin in ("batch", "rival"):
        for users in (1, 6):
            add_users(world, Phase(0, 60, users), pin=pin)
            world.run(90)
    assert (share(serve(world, 16, 30)[4:], rival) > 0) == tried


def test_a_request_sent_through_optimism_is_not_said_to_go_to_the_fastest():
    rival = Engine("rival", {1: 90, 16: 1300}, start_seconds=1)
    world = together([BATCH, rival], prior=no_prior)
    for pin, users in (("batch", 1), ("batch", 16), ("rival", 1)):
        add_users(world, Phase(0, 60, users), pin=pin)
        world.run(90)
    busy = serve(world, 16, 120)
    assert ("rival", Why.EXPLORE) in {(answer.engine, answer.reason.why) for answer in busy}
    assert (busy[-1].engine, busy[-1].reason.why) == ("batch", Why.FASTEST)


def test_optimism_ends_even_if_the_engine_never_runs_at_that_load():
    world = World({"gpu0": 24, "gpu1": 24})
    known = Engine("known", {1: 150, 16: 450}, device="gpu0")
    world.add(known, preload=True)
    world.add(replace(known, name="slower", speed={1: 130, 16: 200}), preload=True, prior=Prior())
    world.add(replace(known, name="other", device="gpu1"), preload=True, role=Role.PINNED)
    world.run(20)
    add_users(world, Phase(0, 600, 12), pin="other")
    routed = [answer for answer in serve(world, 1, 600) if answer.request.pin is None]
    assert share(routed[-100:], known) > 0.95


def test_an_engine_with_no_prior_that_is_slow_alone_is_still_tried_in_a_high_load():
    middling = Engine("middling", {1: 100, 4: 330, 16: 400}, start_seconds=1)
    hauler = Engine("hauler", {1: 50, 16: 800}, start_seconds=1)
    world = together([middling, hauler], prior=no_prior)
    serve(world, 1, 30)
    assert share(serve(world, 16, 90)[-50:], hauler) == 1


def test_a_high_load_leaves_an_engine_that_only_a_published_figure_put_ahead():
    world = together([replace(VLLM, speed={1: 100, 8: 300}), replace(EXLLAMA, speed={8: 500})])
    assert share(serve(world, 8, 1200)[-200:], EXLLAMA) == 1


def test_a_second_user_who_comes_and_goes_is_kept_long_enough_to_measure_the_pair():
    world = together([EXLLAMA, LLAMACPP, VLLM], seed=1)
    add_users(world, Phase(0, 600, 3, pause_seconds=5), seed=1)
    world.run(660)
    assert world.scheduler.view(0).speed[2] == pytest.approx(EXLLAMA.total_speed(2), rel=0.05)


def test_a_wrong_prior_is_found_out_within_the_budget_for_exploring():
    world = World({"gpu0": 24})
    truth = {"solo": {1: 100}, "batch": {1: 200}}
    specs = [world.spec(engine, preload=True) for engine in (SOLO, BATCH)]
    world.engines[:] = [replace(engine, speed=truth[engine.name]) for engine in world.engines]
    world.add_specs(specs)
    world.run(5)
    assert share(serve(world, 1, 600)[-100:], BATCH) > 0.95
    exploring = [a for a in world.answers if a.reason.why is Why.EXPLORE]
    assert sum(a.finished_at - a.sent_at for a in exploring) <= 0.03 * 600


@pytest.mark.parametrize("speed, tried", [({1: 200, 16: 200}, False), ({1: 200, 8: 720}, True)])
def test_a_rival_is_tried_now_and_then_in_a_high_load_if_it_is_close(speed, tried):
    world = loaded(replace(SOLO, speed=speed), BATCH)
    serve(world, 8, 60)
    on_rival = share(serve(world, 8, 600)[24:-8], SOLO)
    assert on_rival < 0.25 and (on_rival > 0) == tried


# Measured with SmolLM2-135M on one thread, where the priors are an RTX 4090's.
CPU_VLLM = replace(VLLM, speed={1: 16, 4: 33, 8: 55, 16: 70}, prompt_speed=300, device="host")
GENERIC = replace(LLAMACPP, speed={1: 29, 4: 32, 8: 30}, prompt_speed=100, slots=2, device="host")
NATIVE = replace(GENERIC, speed={1: 52, 4: 88, 8: 119}, prompt_speed=400, slots=16)


def on_a_cpu(*engines):
    world = World({"host": 24})
    settings = {"preload": True, "idle_seconds": None}
    world.add_specs([world.spec(e, prior=shipped_prior(e), **settings) for e in engines])
    world.run(60)
    return world


@pytest.mark.parametrize("llamacpp", [GENERIC, NATIVE], ids=["generic", "native"])
def test_on_a_cpu_the_priors_rank_the_engines_at_first(llamacpp):
    world = on_a_cpu(CPU_VLLM, llamacpp)
    assert share(serve(world, 1, 30), llamacpp) == 1
    burst = [world.send(64) for _ in range(16)]
    world.run(120)
    assert share(burst, CPU_VLLM) >= 0.75
    assert share(serve(world, 1, 30), llamacpp) == 1


@pytest.mark.parametrize("llamacpp, best", [(GENERIC, CPU_VLLM), (NATIVE, NATIVE)])
def test_on_a_cpu_a_high_load_settles_on_whichever_is_really_faster(llamacpp, best):
    world = on_a_cpu(CPU_VLLM, llamacpp)
    serve(world, 1, 30)
    assert share(serve(world, 16, 900)[-100:], best) > 0.9


def test_hardware_a_hundred_times_slower_does_not_make_an_unmeasured_variant_look_fast():
    slow = [replace(e, speed={n: s / 100 for n, s in e.speed.items()}) for e in (EXLLAMA, VLLM)]
    world = together(slow)
    assert share(serve(world, 1, 800), EXLLAMA) == 1
