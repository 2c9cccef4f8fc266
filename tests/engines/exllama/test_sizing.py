from dataclasses import replace

import pytest

from engines.exllama import sizing as exllama
from engines.exllama.engine import ExLlamaV2, ExLlamaV3
from engines.model_info import Cache, Layer
from engines.sizing import GIB, MIB
from engines.spec import Speculation
from tests.support import configs
from tests.support.made_up import LLAMA_8B, LLAMA_70B


@pytest.mark.parametrize(
    ("cache", "gib"), [("fp16", 4), ("q8", 2.125), ("q6", 1.625), ("q4", 1.125)]
)
def test_the_pool_holds_every_slots_context(info_of, fit_on, cache, gib):
    fit = fit_on(exllama, info_of(LLAMA_8B, "exl2"), 23.5, context=8192, kv_cache=cache)
    assert fit.options == {"cache_tokens": 32768, "kv_cache": cache, "speculation": "ngrams"}
    assert fit.kv_bytes == gib * GIB * (32768 + 4 * 256) / 32768  # with a spare page for each


def test_settings_give_way_but_nothing_spills(info_of, fit_on):
    info = info_of(LLAMA_8B, "exl2")
    assert fit_on(exllama, info, 9.2).compromises == ("cache quantised to q8", "slots lowered to 1")
    assert fit_on(exllama, info, 5).reason.endswith("cannot run from RAM: use fewer bits.")
    assert fit_on(exllama, info, 6.8).reason.endswith("`kv_cache: q4`, or a shorter `context`.")


def test_it_needs_a_gpu(info_of, fit_on):
    refusal = fit_on(exllama, info_of(LLAMA_8B, "exl3"))
    assert refusal.no_device and "needs an NVIDIA or AMD GPU" in refusal.reason


def test_a_split_stays_within_each_card(info_of, fit_on):
    fit = fit_on(exllama, info_of(LLAMA_70B, "exl2"), 31.5, 11.5, context=8192)
    first, second = map(float, fit.options["gpu_split"].split(","))
    assert first * GIB < fit.footprint["gpu0"] <= 31.5 * GIB
    assert second * GIB < fit.footprint["gpu1"] <= 11.5 * GIB


def test_a_head_is_used_where_it_can_be_and_its_cache_is_counted(info_of, fit_on):
    info = replace(info_of(LLAMA_8B, "exl3"), mtp_layers=1)

    def plan(engine, info=info, **settings):
        fit = fit_on(engine, info, 23.5, context=8192, **settings)
        return fit.options.get("speculation"), fit.footprint["gpu0"]

    off, plain_bytes = plan(ExLlamaV3(), speculation=Speculation.OFF)
    # A page of 256 tokens is 1 MiB in each of 32 layers.
    assert (off, plan(ExLlamaV2())[0]) == (None, "ngrams")
    assert plan(ExLlamaV3()) == ("mtp", plain_bytes + 3 * 32 * MIB + 4 * 33 * MIB)
    assert plan(ExLlamaV3(), args=("--tensor-parallel",))[0] == "ngrams"
    assert plan(ExLlamaV3(), replace(info, draft=info))[0] is None


def test_states_to_go_back_to_are_counted_but_cost_no_context(info_of, fit_on):
    dense = info_of(LLAMA_8B, "exl3")
    state = Cache(state_size=2**20, conv_size=2**20)
    hybrid = replace(dense, layers=(Layer(dense.layers[0].weights_bytes, cache=state),) * 32)
    plain = fit_on(ExLlamaV3(), hybrid, 23.5, speculation=Speculation.OFF)
    roomy = fit_on(ExLlamaV3(), hybrid, 23.5)
    assert roomy.footprint["gpu0"] - plain.footprint["gpu0"] == 2 * plain.kv_bytes
    tight = fit_on(ExLlamaV3(), hybrid, plain.footprint["gpu0"] / GIB + 0.1)
    assert (tight.context, tight.slots, tight.options) == (plain.context, 4, plain.options)
    assert tight.compromises == ("speculation turned off",)


def test_v3_keeps_only_a_window_in_some_families_and_their_checkpoints_in_ram(fit_on, tmp_path):
    info = configs.outline(tmp_path, configs.GPT_OSS_20B)
    v2, v3 = (fit_on(engine(), info, 80, slots=1) for engine in (ExLlamaV2, ExLlamaV3))
    assert v3.kv_bytes == pytest.approx(v2.kv_bytes / 2, rel=0.03)
    assert (v3.footprint["host"] - v2.footprint["host"], v3.options["checkpoint_mib"]) == (
        4 * GIB,
        4096,
    )
    assert fit_on(ExLlamaV3(), info, 80, ram=4).options["checkpoint_mib"] < 512
