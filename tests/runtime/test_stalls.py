"""What counts as a stall, on a clock that the tests move."""

import pytest

from engines.http.discovery import read_metrics
from engines.messages import EngineMetrics
from gateway.runtime import stalls
from gateway.runtime.stalls import MEDIA_SECONDS, SLOWEST_GPU_SPEED, StallDetector

TIMEOUT = 120
HUGE = 12_500  # 50 kB


class Engine(StallDetector):
    now, steps = 1000.0, None

    def ask(self, tokens, **kind):
        watch = self.begin(tokens, **kind)
        watch.waiting_since = self.now
        return watch

    def run(self, seconds, *, step_seconds=None):
        """Polls it each second, and gives how long it took to be found stalled, if it was."""
        for second in range(1, seconds + 1):
            self.now += 1
            if step_seconds and second % step_seconds == 0:
                self.steps += 1
            self.observe(EngineMetrics(len(self.watches), 0, steps=self.steps))
            if self.has_stalled(TIMEOUT) or self.overdue(TIMEOUT):
                return second
        return None


@pytest.fixture
def engine(monkeypatch):
    engine = Engine()
    monkeypatch.setattr(stalls, "monotonic", lambda: engine.now)
    return engine


@pytest.fixture
def on_a_gpu(engine):
    engine.steps, engine.slowest_speed = 0, SLOWEST_GPU_SPEED
    return engine


def test_an_image_is_given_time_to_be_read_but_not_for_ever(engine):
    engine.ask(10)
    engine.ask(10, media=True)
    assert engine.run(3600) == TIMEOUT + MEDIA_SECONDS + 1


@pytest.mark.parametrize(("measured", "most_seconds"), [(True, 130), (False, 210)])
def test_an_engine_that_spins_on_a_gpu_is_noticed_beside_a_huge_prompt(
    on_a_gpu, measured, most_seconds
):
    if measured:
        on_a_gpu.prompt_timed(3000, 1.0)
    on_a_gpu.ask(HUGE)
    assert TIMEOUT < on_a_gpu.run(3600) <= most_seconds


def test_a_prompt_may_take_any_time_while_steps_are_taken(on_a_gpu):
    on_a_gpu.prompt_timed(3000, 1.0)
    on_a_gpu.ask(HUGE)
    on_a_gpu.ask(5)
    for step_seconds in (100, 200, 400):  # Attention slows it.
        assert on_a_gpu.run(4 * step_seconds, step_seconds=step_seconds) is None


def test_clients_that_give_up_and_ask_again_do_not_hide_a_stall(on_a_gpu):
    on_a_gpu.ask(1)  # the test request
    for _ in range(4):
        watch = on_a_gpu.ask(HUGE)
        if on_a_gpu.run(60):
            return
        on_a_gpu.end(watch)
    pytest.fail("It was never noticed.")


def test_an_engine_may_finish_a_prompt_whose_client_has_left(engine):
    engine.end(engine.ask(1000))
    engine.ask(5)
    assert engine.run(3 * TIMEOUT) is None


def test_an_engine_that_counts_no_steps_is_held_to_the_speed_that_it_has_shown(engine):
    engine.prompt_timed(20, 0.04)
    engine.ask(HUGE)
    assert TIMEOUT < engine.run(3600) < 1.5 * TIMEOUT


def test_steps_for_other_clients_do_not_excuse_a_lost_request(engine):
    lost = engine.ask(5)
    for steps in range(TIMEOUT + 10):
        engine.now += 1
        engine.observe(EngineMetrics(2, 0, steps=steps))
    assert (engine.has_stalled(TIMEOUT), engine.overdue(TIMEOUT)) == (False, [lost])


def test_time_that_the_gateway_has_lost_is_given_back_and_no_more(engine):
    engine.ask(5)
    assert engine.run(100) is None
    engine.now += 3600
    engine.excuse(3600)
    assert engine.run(3600) == TIMEOUT - 100 + 1


def test_each_piece_of_a_prompt_is_a_step_of_vllms():
    page = b"vllm:prompt_tokens_total 9\nvllm:generation_tokens_total 4\nvllm:kv_cache_usage_perc "
    assert read_metrics(page + b"0.01").steps != read_metrics(page + b"0.02").steps
