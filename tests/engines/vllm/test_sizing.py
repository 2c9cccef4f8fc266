from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engines.fit import Budget, Device, DeviceKind, Fit, NoFit, Room
from engines.sizing import GIB
from engines.spec import Spec
from engines.vllm import sizing as vllm
from tests.support.made_up import LLAMA_8B, LLAMA_70B, TINY

TOKEN_BYTES = 128 * 1024  # of Llama 3 8B


def test_the_fraction_is_of_the_total_and_within_what_is_free(info_of, fit_on):
    fit = fit_on(vllm, info_of(LLAMA_8B, "awq"), 14, card_total=24)
    assert fit.footprint["gpu0"] == 14 * GIB
    assert fit.options["memory_fraction"] == 0.222  # the weights
    assert fit.options["whole_fraction"] == 0.562  # 14 GiB, less the driver's half, of 24


def test_it_takes_no_more_cache_than_its_slots_can_use(info_of, fit_on):
    fit = fit_on(vllm, info_of(LLAMA_8B, "awq"), 80, context=4096, slots=8)
    assert fit.kv_bytes == pytest.approx(8 * 4096 * TOKEN_BYTES, rel=0.01)


def test_a_smaller_cache_is_no_compromise_while_it_is_useful(info_of, fit_on):
    large, small, tight = (
        fit_on(vllm, info_of(LLAMA_8B, "awq"), card, context=8192) for card in (23, 12, 9.5)
    )
    assert large.kv_bytes > 3 * small.kv_bytes
    assert large.compromises == small.compromises == ()
    assert tight.compromises == (f"slots lowered to {tight.slots}",)


def test_slots_are_a_power_of_two_so_that_a_restart_finds_its_compiled_model(info_of, fit_on):
    fits = (fit_on(vllm, info_of(LLAMA_8B, "awq"), 8 + n / 10, context=2048) for n in range(40))
    assert {fit.slots for fit in fits} == {8, 16, 32, 64}


def test_context_and_then_graphs_go_before_it_gives_up(info_of, fit_on):
    info = info_of(LLAMA_8B, "awq")
    assert fit_on(vllm, info, 10).context == 16384
    eager = fit_on(vllm, info, 8)
    assert (eager.context, eager.options["enforce_eager"]) == (8192, 1)
    assert "a shorter `context`" in fit_on(vllm, info, 7).reason


def test_what_the_user_set_stays(info_of, fit_on):
    info = info_of(LLAMA_8B, "awq")
    fit = fit_on(vllm, info, 9.5, context=8192, slots=64)
    assert (fit.slots, fit.compromises) == (64, ("cache too small to keep 64 slots busy",))
    assert isinstance(fit_on(vllm, info, 10, context=32768), NoFit)
    assert fit_on(vllm, info, 10, context=32768, kv_cache="fp8").options["kv_cache"] == "fp8"
    refusal = fit_on(vllm, info, 14, card_total=24, args=("--gpu-memory-utilization", "0.9"))
    assert "needs 22.1 GiB, and gpu0 has 14.0 GiB" in refusal.reason


@pytest.mark.parametrize(("text", "tokens"), [("64K", 65536), ("64k", 64000), ("25.6k", 25600)])
def test_sizes_in_args_may_have_a_suffix_as_vllm_reads_it(info_of, fit_on, text, tokens):
    args = ("--max-model-len", text, "--kv-cache-memory-bytes=10G")
    fit = fit_on(vllm, info_of(LLAMA_8B, "awq"), 80, args=args)
    assert (fit.context, fit.kv_bytes) == (tokens, 10 * GIB)


def test_an_apple_gpu_is_no_device_for_it(info_of):
    host = Room(Device("host", DeviceKind.CPU, 64 * GIB), 64 * GIB)
    budget = Budget((Room(Device("gpu0", DeviceKind.METAL, 48 * GIB), 48 * GIB),), host)
    spec = Spec(model="m", variant="v", engine="vllm")
    assert vllm.fit(spec, info_of(LLAMA_8B, "awq"), budget).no_device


@pytest.mark.parametrize(
    ("nodes", "tensor", "pipeline"),
    [(["", ""], 2, 1), (["", "", ""], 1, 3), (["a", "a", "b", "b"], 2, 2)],
)
def test_several_cards_share_layers_where_they_can(info_of, fit_on, nodes, tensor, pipeline):
    info = info_of(LLAMA_70B, "awq")
    fit = fit_on(vllm, info, *[23.5] * len(nodes), nodes=nodes, context=4096)
    assert (fit.options["tensor_parallel"], fit.options["pipeline_parallel"]) == (tensor, pipeline)
    assert len({fit.footprint[device.name] for device in fit.devices}) == 1


def test_cards_share_a_layer_only_if_they_divide_its_kv_heads_too(info_of, fit_on):
    info = info_of(replace(LLAMA_8B, heads=24, feed_forward=12288), "bf16")
    options = fit_on(vllm, info, 10, 10, 10).options
    assert (options["tensor_parallel"], options["pipeline_parallel"]) == (1, 3)


def test_parallelism_that_the_user_set_decides_how_many_cards(info_of, fit_on):
    info, args = info_of(LLAMA_8B, "awq"), ("--pipeline-parallel-size", "2")
    assert "asks for 2 devices" in fit_on(vllm, info, 23.5, args=args).reason
    options = fit_on(vllm, info, 23.5, 23.5, args=args).options
    assert (options["tensor_parallel"], options["pipeline_parallel"]) == (1, 2)


def test_weights_that_the_user_offloads_are_a_spill(info_of, fit_on):
    fit = fit_on(vllm, info_of(LLAMA_70B, "awq"), 23.5, args=("--cpu-offload-gb", "20"))
    assert fit.spilled_bytes == 20 * GIB < fit.footprint["host"]
    assert fit.pace < 0.2
    assert "20.0 GiB of weights in RAM" in fit.compromises


def test_on_a_cpu_the_cache_is_bounded_or_as_the_user_says(info_of, fit_on):
    info = info_of(LLAMA_8B, "bf16")
    assert fit_on(vllm, info, context=8192).kv_bytes == 4 * GIB
    env, args = {"VLLM_CPU_KVCACHE_SPACE": "1"}, ("--dtype", "float32")
    fit = fit_on(vllm, info, context=2048, env=env, args=args)
    assert (fit.kv_bytes, fit.weights_bytes) == (GIB, 2 * info.weights_bytes)
    assert "set to 1.0 GiB" in fit_on(vllm, info, context=8192, env=env, args=args).reason


@given(card=st.floats(0.1, 40), model=st.sampled_from([TINY, LLAMA_8B]))
def test_a_fit_stays_within_its_room_and_holds_one_request(info_of, fit_on, card, model):
    fit = fit_on(vllm, info_of(model, "awq"), card, card_total=40)
    if isinstance(fit, Fit):
        assert fit.options["whole_fraction"] * 40 * GIB < fit.footprint["gpu0"] <= card * GIB
        assert fit.kv_bytes >= fit.context * model.layers * model.kv_heads * 512
