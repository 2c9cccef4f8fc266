"""What is learnt from a load where the driver cannot say what a process holds."""

import json
import os
import time

import pytest

from engines.base import Loaded
from engines.fit import NoFit
from engines.folders import state_dir
from engines.sizing import GIB, MIB
from tests.memory.test_variant import COMMAND, room, variant_with
from tests.support import made_up

GROWTH = 128 * MIB


@pytest.fixture(scope="module")
def llamacpp(tmp_path_factory):
    weights = made_up.gguf(tmp_path_factory.mktemp("weights") / "8b.gguf", made_up.LLAMA_8B)
    return {"engine": "llamacpp", "weights": str(weights), "context": 8192, "slots": 1}


def load(resolved, more_gib, *, by_process=False, loaded=None):
    """A load during which so much more than the estimate was taken. Returns the estimate."""
    fit = resolved.fit(room(gpu0=40))
    estimate = fit.footprint["gpu0"] - fit.corrections.get("gpu0", 0)
    held = {"gpu0": estimate + int(more_gib * GIB)}
    resolved.correct(fit, loaded or Loaded(), held, {} if by_process else held)
    return estimate


def footprint(variant, gib=40):
    """As a gateway that has just started would plan it."""
    return variant_with(variant).fit(room(gpu0=gib)).footprint["gpu0"]


def file_of(variant):
    (folder := state_dir() / "memory").mkdir(exist_ok=True)
    return folder / f"{variant_with(variant).identity}.json"


@pytest.mark.parametrize("gib", [12, -4], ids=["starts", "ends"])
def test_a_game_that_starts_or_ends_during_loads_changes_nothing(llamacpp, gib):
    resolved = variant_with(llamacpp)
    load(resolved, gib)
    estimate = load(resolved, gib)
    assert resolved.fit(room(gpu0=40)).footprint["gpu0"] == footprint(llamacpp) == estimate


def test_the_engines_own_report_is_preferred_to_such_a_reading(llamacpp):
    load(variant_with(llamacpp), 12, loaded=Loaded(buffers={"gpu0": 6 * GIB}))
    assert footprint(llamacpp) == 6.5 * GIB


def test_a_plausible_rise_is_used_but_causes_no_spill_and_lasts_one_load(llamacpp):
    estimate = load(variant_with(llamacpp), 1.5)
    assert footprint(llamacpp) == estimate + 1.5 * GIB + GROWTH
    assert variant_with(llamacpp).fit(room(gpu0=estimate / GIB)).spilled_bytes == 0
    load(variant_with(llamacpp), 0)
    assert footprint(llamacpp) == estimate + GROWTH


def test_with_no_estimate_it_is_refused_only_once_two_loads_agree():
    load(variant_with(COMMAND), 20)
    assert footprint(COMMAND, 10) == 10 * GIB
    load(variant_with(COMMAND), 12)
    assert footprint(COMMAND, 10) == 10 * GIB
    load(variant_with(COMMAND), 12.1)
    assert "last took 12.2 GiB" in variant_with(COMMAND).fit(room(gpu0=10)).reason


def test_even_the_drivers_word_does_not_refuse_it_for_ever():
    load(variant_with(COMMAND), 12, by_process=True)
    assert isinstance(variant_with(COMMAND).fit(room(gpu0=10)), NoFit)
    os.utime(file_of(COMMAND), (time.time() - 31 * 24 * 3600,) * 2)
    assert (footprint(COMMAND, 10), footprint(COMMAND)) == (10 * GIB, 12 * GIB + GROWTH)


@pytest.mark.parametrize(("stored_gib", "used_gib"), [(1, 1), (-1, -1), (12, 0)])
def test_a_file_of_format_1_is_used_as_far_as_it_is_plausible(llamacpp, stored_gib, used_gib):
    estimate = footprint(llamacpp)
    stored = {"version": 1, "error_bytes": {"gpu0": stored_gib * GIB}}
    file_of(llamacpp).write_text(json.dumps(stored))
    assert footprint(llamacpp) == estimate + used_gib * GIB
