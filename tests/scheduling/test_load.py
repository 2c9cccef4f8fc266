from gateway.scheduling.load import BatchStats, Occupancy, ShareClock


def test_a_request_knows_its_concurrency_and_its_share_of_the_device():
    card, ours, theirs = ShareClock(), Occupancy(), Occupancy()
    ours.move_to(card, 0)
    theirs.move_to(card, 0)
    first, _ = ours.enter(100, 0), ours.enter(300, 0)
    theirs.enter(100, 5)
    assert ours.leave(first, 10) == BatchStats(concurrency=2, device_share=0.75, prefill_ratio=2)


def test_a_prompt_that_arrives_later_is_shared_with_those_it_holds_up():
    engine = Occupancy()
    first = engine.enter(100, 0)
    second = engine.enter(400, 1)
    assert engine.leave(first, 2).prefill_ratio == (100 + 400 / 2) / 100
    assert engine.leave(second, 3).prefill_ratio == 1 / 2


def test_a_request_behind_a_backlog_of_prompts_is_charged_its_part_of_it():
    engine = Occupancy()
    engine.prefill.tokens_per_second = 1000
    first = engine.enter(3000, 0)
    second = engine.enter(100, 1)
    assert engine.leave(second, 10).prefill_ratio == (2000 + 100) / 2 / 100
    assert engine.leave(first, 10).prefill_ratio == (1000 + 2100 / 2) / 3000


def test_a_prompt_has_been_read_by_the_end_of_its_answer_whatever_was_predicted():
    engine = Occupancy()
    engine.prefill.tokens_per_second = 1
    assert [engine.leave(engine.enter(500, at), at + 1).prefill_ratio for at in (0, 5)] == [1, 1]


def test_a_refused_prompt_is_not_charged_to_the_others():
    engine = Occupancy()
    engine.prefill.tokens_per_second = 1000
    first = engine.enter(500, 0)
    engine.leave(engine.enter(100_000, 1), 1, answered=False)
    assert engine.leave(first, 10).prefill_ratio == 1


def test_concurrency_is_averaged_over_the_time_that_the_engine_had_the_device():
    card, ours, theirs = ShareClock(), Occupancy(), Occupancy()
    ours.move_to(card, 0)
    theirs.move_to(card, 0)
    first, rival = ours.enter(0, 0), theirs.enter(0, 0)
    theirs.leave(rival, 4)  # alone in the engine, for 2 s of the device
    ours.enter(0, 4)  # and then one of two, for 4 s of it
    assert ours.leave(first, 8).concurrency == (2 + 4) / (2 + 4 / 2)
