"""A real gateway on a stand-in card, whose simulated engines hold its memory or die trying."""

import json

import pynvml

from engines.sizing import GIB
from tests.support.gateway import eventually, one_model, sim_variant
from tests.support.nvml import StandInCards


def on_card(cards, name, gib, speed, **settings):
    variant = sim_variant(name, {"speed": {1: speed}}, speed={1: speed}, start_time=1, **settings)
    return variant | {
        "command": cards.holding(gib * GIB, variant["command"]),
        "memory": f"{gib}GiB",
    }


def answered_by(gateway):
    return gateway.chat(max_tokens=32).raise_for_status().headers["x-gearshift-variant"]


def card(gateway):
    return next(device for device in gateway.status()["devices"] if device["name"] == "gpu0")


def test_it_steps_down_while_another_program_holds_10_gib_and_back_up_after(serve, tmp_path):
    cards = StandInCards(tmp_path / "nvml", [24 * GIB])
    config = one_model(fast=on_card(cards, "fast", 18, 400), small=on_card(cards, "small", 8, 100))
    cards.set(0, others=10 * GIB)
    gateway = serve(config, env=cards.env)
    assert {answered_by(gateway) for _ in range(5)} == {"small"}
    assert (card(gateway)["others_bytes"], card(gateway)["free_bytes"]) == (10 * GIB, 6 * GIB)

    cards.set(0, others=0)
    eventually(lambda: answered_by(gateway) == "fast")
    assert {answered_by(gateway) for _ in range(5)} == {"fast"}
    assert cards.failed_allocations() == 0


def test_a_running_engine_makes_way_for_another_program(serve, tmp_path):
    cards = StandInCards(tmp_path / "nvml", [24 * GIB])
    config = one_model(
        fast=on_card(cards, "fast", 14, 400, preload=True), small=on_card(cards, "small", 10, 100)
    )
    gateway = serve(config, env=cards.env)
    assert answered_by(gateway) == "fast"

    cards.set(0, others=10 * GIB)  # all that was left, the reserve included
    eventually(lambda: answered_by(gateway) == "small")
    assert gateway.variant("fast")["state"] == "stopped"

    cards.set(0, others=0)
    eventually(lambda: answered_by(gateway) == "fast")
    assert cards.failed_allocations() == 0


def test_what_a_load_took_is_remembered_by_the_next_gateway(serve, tmp_path):
    cards = StandInCards(tmp_path / "nvml", [24 * GIB])
    unsized = on_card(cards, "unsized", 16, 400) | {"memory": None}
    first = serve(one_model(unsized=unsized), env=cards.env)
    assert answered_by(first) == "unsized"
    eventually(lambda: list(tmp_path.glob("state/memory/*.json")))
    first.stop()

    cards.set(0, others=10 * GIB)
    refusal = serve(one_model({"max_wait": 1}, unsized=unsized), env=cards.env).chat()
    assert refusal.status_code == 503
    assert "last took 16.1 GiB" in refusal.json()["error"]["message"]
    assert cards.failed_allocations() == 0


def test_a_game_that_starts_during_a_load_is_not_held_against_the_model(serve, tmp_path):
    cards = StandInCards(tmp_path / "nvml", [24 * GIB])
    cards.set(0, process_error=pynvml.NVML_ERROR_NOT_SUPPORTED)  # as under WSL2
    quiet = on_card(cards, "unsized", 10, 400) | {"memory": None}
    # The game takes its memory as the engine starts, if the file `playing` is there.
    game = f'[ -e {tmp_path}/playing ] && echo {13 * GIB} > {cards.folder}/0/others; exec "$@"'
    config = one_model(unsized=quiet | {"command": ["sh", "-c", game, "sh", *quiet["command"]]})
    (tmp_path / "playing").touch()
    first = serve(config, env=cards.env)
    assert answered_by(first) == "unsized"
    eventually(lambda: list(tmp_path.glob("state/memory/*.json")))
    first.stop()

    (tmp_path / "playing").unlink()
    cards.set(0, others=2 * GIB)
    assert answered_by(serve(config, env=cards.env)) == "unsized"
    [stored] = tmp_path.glob("state/memory/*.json")
    assert json.loads(stored.read_text())["error_bytes"]["gpu0"] < 11 * GIB
