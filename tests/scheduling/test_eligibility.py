from dataclasses import replace

import pytest

from benchmarks.simulator.hardware import Card, Engine
from benchmarks.simulator.scenarios import starts
from benchmarks.simulator.world import World
from engines.fit import Fit, NoFit
from engines.spec import Feature
from gateway.errors import Code, GatewayError
from gateway.scheduling.types import Role, State, Why

FAST = Engine("fast", {1: 200}, context=2048, start_seconds=1)
SLOW = Engine("slow", {1: 50}, context=8192, start_seconds=1)
TOOLS = frozenset({Feature.TOOLS})


def two(fast=None, slow=None):
    world = World({"gpu0": 24})
    world.add_specs([world.spec(FAST, **fast or {}), world.spec(SLOW, **slow or {})])
    return world


def ask(world, **fields):
    answer = world.send(10, **fields)
    world.run(10)
    return answer


def test_a_need_goes_to_a_variant_that_has_it_and_starts_it_if_need_be():
    world = two(slow={"features": TOOLS, "adapters": frozenset({"sql"})})
    assert ask(world).engine == "fast"
    assert ask(world, needs=TOOLS).engine == "slow"
    assert ask(world, adapter="sql").engine == "slow"
    assert ask(world).engine == "fast"


def test_a_need_that_no_variant_has_is_named():
    error = ask(two(), needs=TOOLS).error
    assert error.code is Code.INVALID_REQUEST and "needs tools" in error.message


def test_an_estimate_prefers_a_longer_variant_but_refuses_nothing():
    world = two()
    assert ask(world, prompt_tokens=1000).engine == "fast"
    assert ask(world, prompt_tokens=3000).engine == "slow"
    assert ask(world, prompt_tokens=9000).engine == "slow"


def test_an_estimate_sends_nothing_to_a_fallback_but_a_count_does():
    world = two(slow={"role": Role.FALLBACK})
    assert ask(world, prompt_tokens=3000).engine == "fast"
    assert ask(world, min_context=3000).reason.why is Why.FALLBACK


def test_a_counted_prompt_that_is_too_long_is_refused_with_the_numbers():
    error = ask(two(), min_context=9001).error
    assert error.code is Code.CONTEXT_LENGTH_EXCEEDED
    assert "8192" in error.message and "9001" in error.message


def test_an_unknown_pin_is_told_the_variants():
    error = ask(two(), pin="fats").error
    assert error.code is Code.INVALID_REQUEST and "fast, slow" in error.message


def test_a_pinned_role_serves_only_by_name():
    world = two(fast={"role": Role.PINNED})
    assert ask(world, pin="fast").engine == "fast"
    assert ask(world).engine == "slow"


def test_an_unavailable_variant_is_passed_over_and_a_pin_to_it_is_told_the_remedy():
    world = two(fast={"unavailable": "Run `gearshift install vllm`.", "preload": True})
    assert ask(world).engine == "slow"
    error = ask(world, pin="fast").error
    assert error.code is Code.ENGINE_UNAVAILABLE and "gearshift install vllm" in error.message


def test_a_variant_with_no_device_of_its_kind_is_unavailable_until_one_appears():
    def fit(room):
        return FAST.fit(room) if "gpu0" in room else NoFit("It needs a GPU.", no_device=True)

    world = World({"host": 24})
    world.add(FAST, fit=fit)
    for error in (world.send().error, world.send(pin="fast").error):
        assert error.code is Code.ENGINE_UNAVAILABLE and "It needs a GPU." in error.message
    with pytest.raises(GatewayError) as refusal:
        world.scheduler.load(0, world.now)
    assert refusal.value.code is Code.ENGINE_UNAVAILABLE
    assert world.scheduler.view(0).state is State.UNAVAILABLE

    world.cards["gpu0"] = Card(24)
    world.read_devices()
    assert ask(world).engine == "fast"


def test_when_nothing_fits_each_variant_says_why():
    world = World({"gpu0": 4})
    world.add(FAST, replace(SLOW, gib=9))
    error = world.send().error
    assert error.code is Code.INSUFFICIENT_MEMORY and error.retry_seconds is None
    assert "fast: It needs 7 GiB" in error.message and "slow: It needs 9 GiB" in error.message


def test_a_fallback_takes_no_overflow():
    world = World({"gpu0": 24, "gpu1": 24})
    world.add(replace(SLOW, slots=1))
    world.add(FAST, role=Role.FALLBACK, preload=True)
    answers = [world.send() for _ in range(10)]
    world.run(60)
    assert {answer.engine for answer in answers} == {"slow"}


def test_a_variant_that_failed_a_request_is_used_again_only_if_no_other_can_serve():
    world = two()
    ask(world)
    assert ask(world, avoid=frozenset({0}), retry=True).engine == "slow"
    assert ask(world, avoid=frozenset({0, 1}), retry=True).engine == "fast"


def test_a_variant_that_started_with_less_context_restarts_for_a_prompt_that_needs_more():
    def fit(room):
        whole = replace(FAST, gib=20, context=8192).fit(room)
        return whole if isinstance(whole, Fit) else FAST.fit(room)

    world = World({"gpu0": 24})
    world.add(replace(SLOW, gib=10), model="other", preload=True)
    world.run(5)
    world.add(FAST, fit=fit)
    ask(world)
    assert world.scheduler.view(1).fit.context == 2048
    assert ask(world, min_context=4000).engine == "fast"
    assert starts(world) == ["slow", "fast", "fast"]
    assert world.scheduler.context(1) == 8192


def test_the_scheduler_says_which_replicas_could_serve_and_starts_none():
    world = two(slow={"features": TOOLS, "adapters": frozenset({"sql"})})
    world.add(replace(SLOW, name="named"), role=Role.PINNED)
    world.add(replace(SLOW, name="absent"), unavailable="It is not installed.")
    eligible, plain = world.scheduler.eligible, frozenset()
    assert eligible("m", plain) == [0, 1]
    assert eligible("m", TOOLS) == eligible("m", plain, adapter="sql") == [1]
    assert eligible("m", plain, min_context=4000) == [1]
    assert eligible("m", plain, pin="named") == [2]
    assert eligible("m", TOOLS, pin="fast") == eligible("m", plain, pin="absent") == []
    assert eligible("removed", plain) == [] and not world.log


def test_a_context_is_the_one_that_the_engine_reports_else_the_one_that_it_would_get():
    world = two(slow={"unavailable": "It is not installed."})
    scheduler = world.scheduler
    assert (scheduler.context(0), scheduler.context(1)) == (2048, None)
    scheduler.load(0, 0)
    scheduler.prepared(0, 0)
    scheduler.started(0, {}, 1024, 1)
    assert scheduler.context(0) == 1024


def test_a_want_chooses_among_usual_variants_but_sends_nothing_to_a_fallback():
    assert ask(two(slow={"features": TOOLS}), wants=TOOLS).engine == "slow"
    assert ask(two(slow={"features": TOOLS, "role": Role.FALLBACK}), wants=TOOLS).engine == "fast"


def test_a_need_that_only_an_unavailable_variant_has_is_refused_with_each_cause():
    world = two(
        fast={"feature_problems": {Feature.TOOLS: "Its template has none."}},
        slow={"features": TOOLS, "unavailable": "It is not installed."},
    )
    error = ask(world, needs=TOOLS).error
    assert error.code is Code.INVALID_REQUEST
    assert error.message.endswith(
        "needs tools. fast: Its template has none. slow could, but is unavailable: It is not "
        "installed."
    )
