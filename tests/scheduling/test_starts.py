"""Starts that hang, helpers beside a chat model, and settings that were lowered to fit."""

from dataclasses import replace

import pytest

from benchmarks.simulator.hardware import Engine
from benchmarks.simulator.scenarios import starts
from benchmarks.simulator.traces import Phase, add_users
from benchmarks.simulator.world import World
from engines.fit import Fit
from gateway.errors import Code
from gateway.scheduling.types import Abort, Sleep, Start, State, Stop, Wake, Why


def engine(name, gib, start_seconds=1, **traits):
    return Engine(name, {1: 200, 16: 1600}, gib=gib, start_seconds=start_seconds, **traits)


def answered(world, **request):
    answer = world.send(**request)
    while answer.finished_at > world.now:
        world.run(0.1)
    return answer


class Sticky(World):
    """The engine `stuck` takes `seconds` over one kind of effect, and may show no sign of work."""

    def __init__(self, kind=Start, seconds=1e9, inactive=True):
        super().__init__({"gpu0": 24})
        self.kind, self.seconds, self.inactive, self.delayed = kind, seconds, inactive, {}

    def _carry_out(self, effect):
        if isinstance(effect, Abort) and self.delayed.pop(id := effect.replica, None):
            for card in self.cards.values():
                card.held.pop(id, None)
            self._report(0.5, lambda: self.scheduler.failed(id, "aborted", self.now))
        elif isinstance(effect, self.kind) and self.engines[effect.replica].name == "stuck":
            self.delayed[effect.replica] = effect
            self.wait(effect, 0)
        else:
            super()._carry_out(effect)

    def wait(self, effect, seconds):
        if self.delayed.get(id := effect.replica) is not effect:
            return
        if seconds >= self.seconds:
            super()._carry_out(self.delayed.pop(id))
            return
        if self.inactive and self.kind is Start and seconds:
            self.apply(self.scheduler.observe_inactivity(id, seconds, self.now))
        self.after(1, lambda: self.wait(effect, seconds + 1))


@pytest.mark.parametrize(
    "gib, inactive",
    [(8, True), (8, False), (20, True)],
    ids=["room beside it", "room beside it, and it spins", "it holds the memory"],
)
def test_a_hung_start_holds_up_another_model_only_briefly(gib, inactive):
    world = Sticky(inactive=inactive)
    world.add(engine("stuck", gib, 5), model="hung")
    world.add(engine("well", 8))
    world.send(model="hung")
    world.run(1)
    answer = answered(world)
    assert answer.engine == "well" and answer.dispatched_at < 20


def test_a_start_that_is_slow_but_at_work_keeps_its_memory():
    world = Sticky(seconds=200, inactive=False)
    world.add(engine("stuck", 20), model="slow")
    world.add(engine("well", 8))
    slow, other = world.send(model="slow"), world.send()
    world.run(290)
    assert starts(world) == ["stuck", "well"] and slow.engine and other.engine


@pytest.mark.parametrize("seconds, outcome", [(40, None), (1e9, Code.ENGINE_UNAVAILABLE)])
def test_a_start_that_only_seems_hung_gets_longer_each_time(seconds, outcome):
    world = Sticky(seconds=seconds)
    world.add(engine("stuck", 20), model="quiet")
    world.add(engine("well", 8))
    quiet = world.send(model="quiet")
    add_users(world, Phase(1, 280, 1))
    world.run(290)
    assert quiet.finished_at < 290 and (quiet.error and quiet.error.code) == outcome
    assert not outcome or "no sign of loading for 120 s" in quiet.error.message


@pytest.mark.parametrize("gib", [8, 20], ids=["beside it", "in its place"])
def test_another_variant_serves_in_place_of_one_whose_start_hangs(gib):
    world = Sticky()
    world.add(engine("stuck", gib), engine("well", gib, 5))
    answer = answered(world)
    assert answer.engine == "well" and answer.dispatched_at < 25


@pytest.mark.parametrize("order", ["unload", "retire", "abort_hung"])
def test_the_administrator_can_end_a_start(order):
    world = Sticky()
    [id] = world.add(engine("stuck", 20), model="hung")
    world.apply(world.scheduler.load(id, world.now))
    world.run(20 if order == "abort_hung" else 1)
    arguments = {"unload": [id], "retire": [[id]], "abort_hung": []}[order]
    world.apply(getattr(world.scheduler, order)(*arguments, world.now))
    world.run(1)
    assert not world.delayed and world.scheduler.device_view("gpu0").promised_bytes == 0


@pytest.mark.parametrize("kind", [Stop, Sleep, Wake], ids=["stop", "sleep", "wake"])
def test_a_hung_stop_sleep_or_wake_holds_up_nobody_for_long(kind):
    world = Sticky(kind)
    world.add(engine("stuck", 14, 5, wake_seconds=None if kind is Stop else 1), model="first")
    world.add(engine("big", 14), model="big")
    world.add(engine("small", 4))
    answered(world, model="first")
    waiting = [world.send(model="big")]
    if kind is Wake:
        world.run(10)
        waiting.append(world.send(model="first"))
    world.run(5)
    assert world.delayed
    waiting.append(world.send())
    world.run(25)
    assert all(answer.engine for answer in waiting[kind is Stop :])


def retrieval_card(chat_seconds=10, chat_gib=14, helper_gib=6, encoder=True):
    world = World({"gpu0": 24})
    world.add(engine("chat", chat_gib, chat_seconds), model="chat")
    for name in ("embed", "rerank"):
        world.add(engine(name, helper_gib), model=name, encoder=encoder)
    return world


@pytest.mark.parametrize("think_seconds", [0, 5, 240])
@pytest.mark.parametrize(
    "card",
    [
        {},
        {"chat_seconds": 1},
        {"chat_seconds": 1, "chat_gib": 10, "helper_gib": 10},
        {"encoder": False},
    ],
    ids=["slow chat", "equal starts", "equal starts and sizes", "helpers that chat"],
)
def test_helpers_take_turns_beside_the_chat_model(card, think_seconds):
    world = retrieval_card(**card)
    for _ in range(6):
        for model in ("embed", "rerank", "chat"):
            assert answered(world, model=model, tokens=100 if model == "chat" else 1).engine
        world.run(think_seconds)
    assert starts(world).count("chat") == 1


def test_a_chat_model_that_nobody_uses_gives_way_to_helpers_that_keep_swapping():
    world = retrieval_card()
    answered(world, model="chat")
    for _ in range(40):
        for model in ("embed", "rerank"):
            answered(world, model=model, tokens=1)
    assert world.scheduler.state(0) is State.STOPPED and len(starts(world)) < 35


@pytest.mark.parametrize("saves, evicted", [(False, "plain"), (True, "agent")])
def test_an_eviction_is_charged_for_the_prompt_caches_that_it_loses(saves, evicted):
    world = World({"gpu0": 24})
    world.add(engine("agent", 10, 2), model="agent", saves_prompts=saves)
    world.add(engine("plain", 10, 3), model="plain")
    world.add(engine("new", 10))
    answered(world, model="plain")
    for turn in range(3):
        answered(world, model="agent", conversation=1, prompt_tokens=20_000 + 500 * turn)
    world.run(5)
    answered(world)
    assert [world.engines[e.replica].name for _, e in world.log if isinstance(e, Stop)] == [evicted]


def crowded_card(**lowered):
    """Beside the idle `other`, the model fits only with these settings."""

    def fit(room):
        if isinstance(full := engine("v", 14).fit(room), Fit):
            return full
        lean = engine("v", 8).fit(room)
        return replace(lean, **lowered) if isinstance(lean, Fit) else lean

    world = World({"gpu0": 24})
    world.add(engine("other", 14), model="other")
    world.add(engine("v", 8), fit=fit)
    answered(world, model="other")
    world.run(5)
    return world


def contexts(world):
    return [e.fit.context for _, e in world.log if isinstance(e, Start) and e.replica == 1]


def test_an_engine_starts_with_room_for_the_prompt_that_calls_for_it():
    world = crowded_card(context=8192)
    assert answered(world, prompt_tokens=7900).engine and contexts(world) == [32_768]


def test_a_lowered_context_grows_back_for_a_prompt_that_needs_it():
    world = crowded_card(context=8192)
    answered(world)
    assert world.scheduler.context(1) == 8192 and world.scheduler.max_context(1) == 32_768
    assert answered(world, min_context=9000).engine and contexts(world) == [8192, 32_768]


def test_an_engine_that_shortens_its_context_is_not_restarted_to_no_end():
    world = crowded_card(context=16_384)
    started = world.scheduler.started
    world.scheduler.started = lambda id, held, _, now: started(id, held, 4096, now)
    answered(world)
    answer = answered(world, min_context=9000)
    assert answer.error.code is Code.CONTEXT_LENGTH_EXCEEDED and len(contexts(world)) == 2


def test_lowered_slots_grow_back_when_requests_wait_for_them():
    world = crowded_card(slots=1)
    answered(world)
    add_users(world, Phase(0, 60, 8))
    world.run(40)
    assert world.scheduler.view(1).fit.slots == 16
    assert [e.reason.why for _, e in world.log if isinstance(e, Stop)].count(Why.EVICTED) == 1
