from importlib import import_module
from inspect import signature

import numpy as np
import pytest

from gpu_kit import pack, settings, weights
from gpu_kit.__main__ import with_prerequisites
from gpu_kit.quantise import repeated
from gpu_kit.stages import COMPARISONS, STAGES
from tests.support.launching import spec_of


@pytest.mark.parametrize("stage", STAGES, ids=lambda stage: stage.name)
def test_a_stage_follows_its_prerequisites_and_names_a_function_that_takes_its_args(stage):
    earlier = {each.name for each in STAGES[: STAGES.index(stage)]}
    assert {*stage.needs, *stage.after} <= earlier
    module, name = stage.entry.split(".")
    function = getattr(import_module(f"gpu_kit.{module}"), name)
    assert len(signature(function).parameters) == 2 + len(stage.args)


def test_one_stage_brings_only_what_it_needs():
    assert [stage.name for stage in with_prerequisites({"conformance-llamacpp"})] == [
        "setup",
        "weights",
        "build-llamacpp",
        "quantise-llamacpp-tiny",
        "conformance-llamacpp",
    ]


def test_every_comparison_has_a_stage_and_two_variants_that_the_configuration_takes():
    comparisons = settings.comparisons(layers=32)
    assert set(comparisons) == set(COMPARISONS)
    for comparison in comparisons.values():
        first, second = (
            spec_of({"engine": "llamacpp", "weights": "/m.gguf", **keys})
            for keys in comparison.sides.values()
        )
        assert first != second


def test_one_layer_repeated_has_the_tensors_of_the_whole_model():
    vocabulary = {"Ġword": 0, "!": 1}
    one, whole = (weights.tensors(weights.TINY, layers, vocabulary) for layers in (1, 12))
    copies = {new: one[old].shape for new, old in repeated(one, "model.layers.", 12)}
    assert copies == {name: tensor.shape for name, tensor in whole.items()}
    word, mark = np.linalg.norm(one["lm_head.weight"], axis=1)
    assert word > 3 * mark


def test_a_kit_of_56_mib_is_refused_with_its_largest_file(tmp_path):
    with (tmp_path / "large.whl").open("wb") as file:
        file.truncate(56 * 2**20 - 1)
    assert pack.require_small(tmp_path) == 56 * 2**20 - 1
    (tmp_path / "run").write_text("#")
    with pytest.raises(SystemExit, match=r"must be under 56.*large\.whl"):
        pack.require_small(tmp_path)
