"""The scheduler inside a real gateway, with simulated engine processes."""

from contextlib import ExitStack

from tests.support.gateway import eventually, one_model, sim_events, sim_variant
from tests.support.three_models import SIZES_GIB, most_gib_at_once, three_models
from tests.support.two_gears import users

CURVES = {"hauler": {1: 40, 8: 400}, "sprinter": {1: 200, 8: 80}}


def two_engines(folder, memory, hints):
    variants = {
        name: sim_variant(
            name,
            {"speed": speed, "device": folder / "card", "events": folder / "events"},
            device="gpu0",
            memory=memory,
            preload=True,
            **({"speed": speed, "start_time": "1s"} if hints else {}),
        )
        for name, speed in CURVES.items()
    }
    return {**one_model(**variants), "devices": {"gpu0": {"memory": "24GiB"}}}


def settles_on(gateway, name):
    def settled():
        variant = gateway.variant(name)
        return variant["chosen"] and variant["running"] and variant["samples"]

    eventually(settled, 120)


def test_with_no_hints_it_learns_which_engine_suits_which_load(serve, tmp_path):
    gateway = serve(two_engines(tmp_path, "8GiB", hints=False))
    gateway.wait_until_ready(*CURVES)
    with users(gateway, 1, max_tokens=12):
        settles_on(gateway, "sprinter")
    with users(gateway, 8, max_tokens=12):
        settles_on(gateway, "hauler")
    with users(gateway, 1, max_tokens=12):
        settles_on(gateway, "sprinter")


def test_when_only_one_fits_a_lasting_high_load_causes_exactly_one_swap(serve, tmp_path):
    gateway = serve(two_engines(tmp_path, "20GiB", hints=True))
    gateway.wait_until_ready("sprinter")
    with users(gateway, 8, max_tokens=12):
        eventually(lambda: gateway.variant("hauler")["samples"] > 60, 120)
    started = [event["name"] for event in sim_events(tmp_path / "events", "start")]
    assert started == ["sprinter", "hauler"]


def test_steady_traffic_to_one_model_starves_no_other_and_overcommits_nothing(serve, tmp_path):
    events = tmp_path / "events"
    gateway = serve(three_models(events))
    with ExitStack() as traffic:
        for model in SIZES_GIB:
            traffic.enter_context(users(gateway, 2, model=model))
        eventually(
            lambda: {e["name"] for e in sim_events(events, "request")} == set(SIZES_GIB), 120
        )
    assert most_gib_at_once(events) <= 24
