import json

import pytest

from engines.spec import Spec
from gateway.runtime.profiles import Profiles
from tests.support.gateway import eventually, one_model, sim_variant

SPEC = Spec(model="m", variant="v", engine="command")


@pytest.fixture
def file():
    profiles = Profiles()
    profiles.save("identity", SPEC, {"speed": {2: 1.5, 10: 4.0}})
    return next(profiles.folder.iterdir())


def test_a_profile_is_found_by_its_identity_alone(file):
    assert Profiles().load("identity") == {"speed": {"2": 1.5, "10": 4.0}}
    assert Profiles().load("another identity") is None


@pytest.mark.parametrize(
    "damage",
    [lambda text: text[:40], lambda text: text.replace("1.5", "9.5"), lambda text: "[]"],
    ids=["cut off", "altered", "something else"],
)
def test_a_damaged_profile_is_set_aside_with_a_warning(file, damage, caplog):
    file.write_text(damaged := damage(file.read_text()))

    assert Profiles().load("identity") is None
    assert file.with_suffix(".damaged").read_text() == damaged
    assert "set aside" in caplog.text


def test_a_later_release_keeps_its_profile(file):
    file.write_text(later := json.dumps({"format": 2, "other": "things"}))
    profiles = Profiles()

    assert profiles.load("identity") is None
    profiles.save("identity", SPEC, {"speed": {}})
    assert file.read_text() == later


def test_what_one_run_learns_the_next_knows(serve):
    config = one_model(only=sim_variant(sim={"speed": {1: 200}}))
    first = serve(config)
    for _ in range(3):
        first.chat(max_tokens=32).raise_for_status()
    eventually(lambda: first.variant("only")["samples"] == 3)
    learnt = first.variant("only")
    first.stop()

    second = serve(config)
    second.wait_until_ready()
    assert second.variant("only")["speed"]["1"] == pytest.approx(learnt["speed"]["1"], rel=0.01)
    assert second.variant("only")["start_seconds"] == pytest.approx(learnt["start_seconds"])
