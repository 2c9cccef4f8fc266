import pytest

from gateway.scheduling.load import BatchStats, Occupancy, ShareClock


def test_a_request_knows_its_concurrency_and_its_share_of_the_device():
    card, ours, theirs = ShareClock(), Occupancy(), Occupancy()
    ours.move_to(card, 0)
    theirs.move_to(card, 0)
    first, _ = ours.enter(100, 0), ours.enter(300, 0)
    theirs.enter(100, 5)
    assert ours.leave(first, 10, 100) == BatchStats(
        concurrency=2, device_share=0.75, prefill_ratio=2
    )


def test_a_prompt_that_arrives_later_is_shared_with_those_it_holds_up():
    engine = Occupancy()
    first = engine.enter(100, 0)
    second = engine.enter(400, 1)
    assert engine.leave(first, 2, 100).prefill_ratio == (100 + 400 / 2) / 100
    assert engine.leave(second, 3, 400).prefill_ratio == 1 / 2


def test_a_request_behind_a_backlog_of_prompts_is_charged_its_part_of_it():
    engine = Occupancy()
    engine.prefill.tokens_per_second = 1000
    first = engine.enter(3000, 0)
    second = engine.enter(100, 1)
    assert engine.leave(second, 10, 100).prefill_ratio == (2000 + 100) / 2 / 100
    assert engine.leave(first, 10, 3000).prefill_ratio == (1000 + 2100 / 2) / 3000


def test_a_prompt_has_been_read_by_the_end_of_its_answer_whatever_was_predicted():
    engine = Occupancy()
    engine.prefill.tokens_per_second = 1
    assert [engine.leave(engine.enter(500, at), at + 1, 500).prefill_ratio for at in (0, 5)] == [
        1,
        1,
    ]


def test_a_refused_prompt_is_not_charged_to_the_others():
    engine = Occupancy()
    engine.prefill.tokens_per_second = 1000
    first = engine.enter(500, 0)
    engine.leave(engine.enter(100_000, 1), 1, None)
    assert engine.leave(first, 10, 500).prefill_ratio == 1


def test_concurrency_is_averaged_over_the_time_that_the_engine_had_the_device():
    card, ours, theirs = ShareClock(), Occupancy(), Occupancy()
    ours.move_to(card, 0)
    theirs.move_to(card, 0)
    first, rival = ours.enter(0, 0), theirs.enter(0, 0)
    theirs.leave(rival, 4, 0)  # alone in the engine, for 2 s of the device
    ours.enter(0, 4)  # and then one of two, for 4 s of it
    assert ours.leave(first, 8, 0).concurrency == (2 + 4) / (2 + 4 / 2)


def test_a_prompt_that_was_not_cached_after_all_is_charged_to_those_that_it_held_up():
    engine = Occupancy()
    first, second = engine.enter(100, 0), engine.enter(100, 0)
    assert engine.leave(second, 10, 5100).prefill_ratio == pytest.approx(0.5, abs=0.02)
    assert engine.leave(first, 10, 100).prefill_ratio == pytest.approx(26, abs=1)
