"""Servers of the user's own, whose size only a start can show."""

import sys

import pynvml
import pytest

from engines.sizing import GIB, MIB
from tests.support.gateway import eventually, sim_variant
from tests.support.nvml import StandInCards

HOLD_RAM = (
    "import runpy, sys; held = b'x' * int(sys.argv[1]); del sys.argv[:2]; "
    "runpy.run_path(sys.argv[0], run_name='__main__')"
)


def ready(gateway):
    models = gateway.status()["models"]
    return {model["name"] for model in models if model["variants"][0]["state"] == "ready"}


def after(gateway, *models):
    for model in models:
        gateway.chat(model=model, max_tokens=1).raise_for_status()
    return ready(gateway)


@pytest.mark.full
@pytest.mark.parametrize("by_process", [True, False], ids=["by process", "by difference"])
def test_they_swap_on_a_gpu_until_they_are_known_to_fit_together(serve, tmp_path, by_process):
    cards = StandInCards(tmp_path / "nvml", [24 * GIB])
    if not by_process:  # as in a container
        cards.set(0, process_error=pynvml.NVML_ERROR_NOT_SUPPORTED)
    models = {
        name: {"command": cards.holding(gib * GIB, sim_variant(name)["command"])}
        for name, gib in {"a": 14, "b": 14, "small": 4}.items()
    }
    gateway = serve({"models": models}, env=cards.env)
    assert after(gateway, "small", "a", "b") == {"b"}
    assert after(gateway, "small") == {"b", "small"}
    assert after(gateway, "a") == {"a", "small"}
    assert cards.failed_allocations() == 0


def test_on_a_card_that_cannot_be_read_they_take_turns(serve):
    models = {name: sim_variant(name) for name in "ab"}
    gateway = serve({"devices": {"gpu0": {"memory": "24GiB"}}, "models": models})
    assert [after(gateway, name) for name in "aba"] == [{"a"}, {"b"}, {"a"}]


@pytest.mark.full
def test_one_that_proves_too_large_for_the_ram_left_displaces_another(serve):
    def holding(mib):
        return {
            "command": [sys.executable, "-c", HOLD_RAM, mib * MIB, *sim_variant()["command"][1:]]
        }

    models = {"small": holding(100), "large": holding(300)}
    config = {"devices": {"host": {"memory": "420MiB"}}, "models": models}
    gateway = serve(config, env={"CUDA_VISIBLE_DEVICES": ""})
    after(gateway, "small", "large")
    eventually(lambda: ready(gateway) == {"large"} and "host is over its limit" in gateway.log())
    assert after(gateway, "small") == {"small"}
