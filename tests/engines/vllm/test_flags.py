from dataclasses import replace

import pytest

from engines.command_line import CommandLine, Flags
from engines.errors import StartFailed
from engines.vllm import flags
from tests.support import configs
from tests.support.engine_sizes import H100, RTX_3090, RTX_4090, vllm_launch

OLD_HELP = "--max-model-len\n--gpu-memory-utilization"


@pytest.fixture
def llama(tmp_path):
    return configs.outline(tmp_path / "llama", configs.LLAMA_8B)


def flags_of(info, card=RTX_4090, help_text="", **settings):
    launch = vllm_launch("weights", info, card, **settings)
    line = CommandLine(help_text, launch.spec.args)
    flags.fill(line, launch)
    return Flags(line.words())


def test_the_fraction_is_low_only_beside_an_explicit_cache(llama):
    assert flags_of(llama).number("--gpu-memory-utilization") < 0.65
    assert flags_of(llama, help_text=OLD_HELP).number("--gpu-memory-utilization") > 0.95


def test_vllm_chooses_the_context_of_a_model_that_is_not_understood(llama):
    strange = replace(llama, unknown=("`kv_mystery`",))
    assert flags_of(llama).text("--max-model-len") == "32768"
    assert flags_of(strange).text("--max-model-len") == "-1"
    assert flags_of(strange, context=4096).text("--max-model-len") == "4096"
    assert flags_of(strange, help_text=OLD_HELP).text("--max-model-len") == "32768"


def test_an_fp8_cache_does_without_flashinfer_where_that_has_no_kernels(
    llama, cache, program, monkeypatch, tmp_path
):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "no-toolkit"))
    site = tmp_path / "env/lib/python3.12/site-packages"
    (site / "vllm-0.32.0.dist-info").mkdir(parents=True)
    settings = {"kv_cache": "fp8", "executable": str(program("env/bin/vllm"))}
    assert flags_of(llama, **settings).text("--attention-backend") == "triton_attn"
    assert not flags_of(llama, H100, **settings).has("--attention-backend")
    with pytest.raises(StartFailed, match="download-kernels"):
        flags_of(llama, RTX_3090, **settings)
    (site / "flashinfer_jit_cache-0.7.0.dist-info").mkdir()
    assert not flags_of(llama, RTX_3090, **settings).has("--attention-backend")
