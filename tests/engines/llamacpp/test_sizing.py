from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engines.fit import Fit, NoFit
from engines.headers import converted
from engines.llamacpp import sizing as llamacpp
from engines.sizing import GIB
from engines.spec import Speculation, Task
from tests.support import configs
from tests.support.made_up import LLAMA_3B, LLAMA_8B, LLAMA_70B, QWEN3_30B_A3B, TINY


@pytest.mark.parametrize(
    ("card", "cache", "context", "layers"),
    [
        (23.5, "f16", 32768, 33),
        (11.5, "f16", 32768, 33),
        (7.5, "q8_0", 32768, 33),
        (6.5, "q8_0", 16384, 33),
        (5.7, "q8_0", 8192, 33),
        (5.2, "q8_0", 8192, 30),
    ],
)
def test_settings_give_way_in_order(info_of, fit_on, card, cache, context, layers):
    fit = fit_on(llamacpp, info_of(LLAMA_8B), card)
    assert (fit.options["kv_cache"], fit.slots, fit.context) == (cache, 4, context)
    assert (fit.options["gpu_layers"], fit.options["total_context"]) == (layers, context)
    assert bool(fit.spilled_bytes) == (fit.pace < 1) == (layers < 33)


def test_everything_given_up_is_told(info_of, fit_on):
    assert fit_on(llamacpp, info_of(LLAMA_8B), 23.5).compromises == ()
    assert fit_on(llamacpp, info_of(replace(LLAMA_8B, context=8192)), 3.5).compromises == (
        "cache shared between slots",
        "cache quantised to q8_0",
        "18 of 33 layers in RAM (2.2 GiB)",
    )


def test_slots_share_a_long_context_unless_their_number_is_chosen(info_of, fit_on):
    def cache(**settings):
        fit = fit_on(llamacpp, info_of(LLAMA_8B), 23.5, **settings)
        return fit.slots, "shared_cache" in fit.options, fit.kv_bytes / GIB

    assert cache() == (4, True, 4)
    assert cache(slots=4) == cache(args=("--no-kv-unified",)) == (4, False, 16)
    assert cache(context=8192) == (4, False, 4)
    assert cache(args=("-c", "16384", "-np", "8", "-kvu")) == (8, True, 2)


def test_a_model_that_spills_anyway_keeps_its_context_and_reads_in_large_batches(info_of, fit_on):
    info = info_of(QWEN3_30B_A3B)
    fit, leanest = fit_on(llamacpp, info, 9.5), fit_on(llamacpp, info, 9.5, context=8192)
    assert (fit.context, fit.options["batch"]) == (32768, 2048)
    assert 0.8 * leanest.pace < fit.pace < leanest.pace


def test_flash_attention_is_forced_only_for_a_quantised_cache(info_of, fit_on):
    def flash(model, **settings):
        return fit_on(llamacpp, info_of(model), 23.5, **settings).options["flash_attention"]

    assert (flash(LLAMA_8B), flash(LLAMA_8B, kv_cache="q8_0")) == ("auto", "on")
    assert flash(replace(LLAMA_8B, head_size=32), context=512) == "off"


def test_a_head_is_planned_for_only_on_a_gpu_with_room_for_it(info_of, fit_on):
    plain = info_of(LLAMA_8B)
    info = replace(plain, mtp_layers=1)
    with_head, without = fit_on(llamacpp, info, 23.5), fit_on(llamacpp, plain, 23.5)
    assert with_head.options["mtp_tokens"] and with_head.kv_bytes == without.kv_bytes * 33 // 32
    tight = fit_on(llamacpp, info, without.footprint["gpu0"] / GIB + 0.01)
    assert tight.compromises == ("MTP head left unused",)
    assert "mtp_tokens" not in fit_on(llamacpp, info).options
    off = fit_on(llamacpp, info, 23.5, speculation=Speculation.OFF)
    assert not {"mtp_tokens", "ngram_tokens"} & off.options.keys()


def test_what_the_user_set_stays_and_weights_spill_instead(info_of, fit_on):
    fit = fit_on(llamacpp, info_of(LLAMA_8B), 7.5, context=20000, slots=3, kv_cache="f16")
    assert (fit.context, fit.slots, fit.options["kv_cache"]) == (20000, 3, "f16")
    assert fit.options["total_context"] == 3 * 20224
    assert fit.spilled_bytes > 0


def test_the_users_own_flags_are_followed(info_of, fit_on):
    args = ("--n_gpu_layers=10", "-c", "8192", "-np", "2")
    fit = fit_on(llamacpp, info_of(LLAMA_8B), 23.5, args=args)
    assert (fit.options["gpu_layers"], fit.context, fit.slots) == (10, 4096, 2)
    assert fit.compromises == ("23 of 33 layers in RAM (2.8 GiB)",)
    refusal = fit_on(llamacpp, info_of(LLAMA_70B), 23.5, args=("-ngl", "99"))
    assert "no room for the 81 layers that `args` asks for" in refusal.reason


def test_experts_go_to_ram_before_whole_layers(info_of, fit_on):
    info = info_of(QWEN3_30B_A3B)
    fit = fit_on(llamacpp, info, 11.5)
    count = fit.options["cpu_moe_layers"]
    assert fit.options["gpu_layers"] == 49
    assert fit.spilled_bytes == sum(layer.expert_bytes for layer in info.layers[:count])
    assert fit.footprint["gpu0"] + info.layers[count - 1].expert_bytes > 11.5 * GIB
    assert f"the experts of {count} layers in RAM" in fit.reason
    assert fit_on(llamacpp, info, 1.5).options["gpu_layers"] < 49


def test_a_split_follows_the_room_on_each_card(info_of, fit_on):
    fit = fit_on(llamacpp, info_of(LLAMA_8B), 20, 10, context=8192)
    first, second = map(int, fit.options["tensor_split"].split(","))
    assert first + second == 33
    assert fit.footprint["gpu0"] / fit.footprint["gpu1"] == pytest.approx(2, rel=0.3)


def test_a_tied_table_is_counted_on_the_gpu_and_in_ram(info_of, fit_on):
    info = info_of(LLAMA_3B)
    fit = fit_on(llamacpp, info, 23.5)
    assert fit.footprint["gpu0"] > info.weights_bytes + fit.kv_bytes
    assert fit.footprint["host"] > info.embedding_bytes
    assert fit.spilled_bytes == 0


def test_a_draft_brings_its_weights_and_its_cache(info_of, fit_on):
    info, draft = info_of(LLAMA_8B), info_of(LLAMA_3B)
    alone, both, small = (
        fit_on(llamacpp, each, 23.5, context=8192)
        for each in (info, replace(info, draft=draft), draft)
    )
    assert both.kv_bytes == alone.kv_bytes + small.kv_bytes
    assert both.footprint["gpu0"] > alone.footprint["gpu0"] + draft.weights_bytes + small.kv_bytes


def test_heads_that_are_not_whole_blocks_keep_a_plain_cache(info_of, fit_on):
    fit = fit_on(llamacpp, info_of(replace(LLAMA_8B, head_size=80)), 7.5)
    assert fit.options["kv_cache"] == "f16"


def test_an_embedding_input_is_read_in_one_batch(info_of, fit_on):
    fit = fit_on(llamacpp, replace(info_of(TINY), task=Task.EMBEDDING))
    assert fit.options["batch"] == fit.context == 4096


def test_too_little_ram_is_a_refusal_with_the_numbers(info_of, fit_on):
    assert "of RAM beside" in fit_on(llamacpp, info_of(LLAMA_70B), 23.5, ram=8).reason
    assert fit_on(llamacpp, info_of(LLAMA_70B), ram=16) == NoFit(
        "It needs 41.2 GiB of RAM for 4 slots of 8,192 tokens (39.6 GiB is weights), and host has "
        "16.0 GiB."
    )


@given(
    model=st.sampled_from([LLAMA_8B, LLAMA_70B, QWEN3_30B_A3B]),
    cards=st.lists(st.floats(0, 30), max_size=3),
    ram=st.floats(0, 64),
)
def test_a_fit_stays_within_its_room_and_loses_no_weights(info_of, fit_on, model, cards, ram):
    fit = fit_on(llamacpp, info_of(model), *cards, ram=ram)
    if isinstance(fit, Fit):
        room = {f"gpu{index}": free for index, free in enumerate(cards)} | {"host": ram}
        assert all(size <= room[name] * GIB for name, size in fit.footprint.items())
        assert sum(fit.footprint.values()) > fit.weights_bytes + fit.kv_bytes
        assert fit_on(llamacpp, info_of(model), *[c + 1 for c in cards], ram=99).pace >= fit.pace


def test_checkpoints_are_few_and_are_counted_in_ram(info_of, fit_on, tmp_path):
    gemma = converted(configs.outline(tmp_path, configs.GEMMA_3_27B))
    fit = fit_on(llamacpp, gemma, 80)
    each_bytes = 52 * 1536 * 16 * 512  # windowed layers, tokens, heads, and bytes for a head
    assert (fit.options["checkpoints"], fit.deferred_bytes) == (2, 2 * 4 * each_bytes)
    assert fit.footprint["host"] > fit.deferred_bytes
    chosen = fit_on(llamacpp, gemma, 80, args=("--ctx-checkpoints", "5"))
    assert chosen.deferred_bytes == 5 * 4 * each_bytes
    tight = fit_on(llamacpp, gemma, 80, ram=4)
    assert tight.options["checkpoints"] == 0 and "too little RAM" in tight.compromises[0]
    assert "checkpoints" not in fit_on(llamacpp, info_of(LLAMA_8B), 80).options


def test_a_window_is_counted_in_full_until_llamacpp_is_known_to_apply_it(fit_on, tmp_path):
    known = converted(configs.outline(tmp_path, configs.GEMMA_3_27B))
    new = replace(known, architecture="new_family")
    assert fit_on(llamacpp, new, 80).kv_bytes == 62 * 32768 * 16 * 512
    assert fit_on(llamacpp, known, 80).kv_bytes < fit_on(llamacpp, new, 80).kv_bytes / 3
