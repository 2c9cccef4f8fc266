import pytest

from engines.sizing import GIB, exllama
from tests.support.made_up import LLAMA_8B, LLAMA_70B


@pytest.mark.parametrize(
    ("cache", "gib"), [("fp16", 4), ("q8", 2.125), ("q6", 1.625), ("q4", 1.125)]
)
def test_the_pool_holds_every_slots_context(shape_of, fit_on, cache, gib):
    fit = fit_on(exllama, shape_of(LLAMA_8B, "exl2"), 23.5, context=8192, kv_cache=cache)
    assert fit.options == {"cache_tokens": 32768, "kv_cache": cache}
    assert fit.kv_bytes == gib * GIB


def test_settings_give_way_but_nothing_spills(shape_of, fit_on):
    shape = shape_of(LLAMA_8B, "exl2")
    assert fit_on(exllama, shape, 8).compromises == ("cache quantised to q8", "slots lowered to 1")
    assert "cannot run from RAM" in fit_on(exllama, shape, 5).reason


def test_it_needs_a_gpu(shape_of, fit_on):
    refusal = fit_on(exllama, shape_of(LLAMA_8B, "exl3"))
    assert refusal.no_device and "needs an NVIDIA or AMD GPU" in refusal.reason


def test_a_split_stays_within_each_card(shape_of, fit_on):
    fit = fit_on(exllama, shape_of(LLAMA_70B, "exl2"), 31.5, 11.5, context=8192)
    first, second = map(float, fit.options["gpu_split"].split(","))
    assert first * GIB < fit.footprint["gpu0"] <= 31.5 * GIB
    assert second * GIB < fit.footprint["gpu1"] <= 11.5 * GIB
