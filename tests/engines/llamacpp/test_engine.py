import subprocess
from dataclasses import replace
from functools import cache

import psutil
import pytest

from engines.command_line import CommandLine
from engines.errors import StartFailed, Unavailable
from engines.llamacpp import flags
from engines.llamacpp.engine import LlamaCpp
from engines.spec import Feature
from gateway.config.errors import ConfigError
from tests.support import real
from tests.support.asking import ask, chat
from tests.support.launching import launch_of, spec_of, started

OLD_HELP = """-fa,   --flash-attn     enable Flash Attention
-lv,   --verbosity, --log-verbosity N
--jinja
--no-webui
"""


@cache
def real_help():
    return subprocess.check_output([real.llama_server(), "--help"], text=True)


def command(launch, help_text=None, **build):
    line = CommandLine(help_text or real_help(), launch.spec.args)
    flags.fill(line, launch, **build)
    return " ".join(line.words()) + " "


def test_context_is_per_request_and_the_users_flags_are_not_repeated(tmp_path):
    variant = real.llamacpp_variant(context=1024, slots=3, args=["-ngl", "5", "-ctk", "q4_0"])
    words = command(launch_of(variant, tmp_path, gpus=1))
    assert "--ctx-size 3072 --parallel 3 " in words and words.endswith("-ngl 5 -ctk q4_0 ")
    assert not {"--n-gpu-layers", "--cache-type-k", "--device"} & set(words.split())


def test_a_split_and_experts_in_ram_reach_the_command_line(tmp_path):
    launch = launch_of(real.llamacpp_variant(), tmp_path, gpus=2)
    fit = replace(launch.fit, options={**launch.fit.options, "cpu_moe_layers": 4})
    split = fit.options["tensor_split"]
    assert f"--n-cpu-moe 4 --tensor-split {split} " in command(replace(launch, fit=fit))


def test_an_old_build_gets_old_spellings_and_no_verbosity_that_would_log_prompts(tmp_path):
    words = command(launch_of(real.llamacpp_variant(), tmp_path), OLD_HELP)
    assert "--flash-attn --" in words and "--no-webui" in words
    assert not {"--verbosity", "--fit", "--cache-ram"} & set(words.split())


def test_speculation_is_for_builds_whose_logprobs_survive_it(tmp_path):
    def method(help_text, options=(), alone=False, **settings):
        launch = launch_of(real.llamacpp_variant(**settings), tmp_path)
        fit = replace(launch.fit, options={**launch.fit.options, **dict(options)})
        words = command(replace(launch, fit=fit), help_text, drafts_alone=alone).split()
        return [words[n + 1] for n, word in enumerate(words) if word == "--spec-type"]

    recent, head = f"{real_help()}\n--spec-draft-sampling MODE", {"mtp_tokens": 3}
    assert method(OLD_HELP) == method(recent, speculation="off") == []
    assert method(recent) == method(recent, head) == ["ngram-simple"]
    both = ["ngram-simple,draft-mtp"]
    assert method(recent, head, alone=True) == method(recent, head, slots=1) == both
    assert method(recent, args=["--spec-type", "ngram-mod"]) == ["ngram-mod"]


def test_threads_stay_within_a_containers_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(flags, "core_limit", lambda: 3)
    assert "--threads 3 " in command(launch_of(real.llamacpp_variant(args=[]), tmp_path))
    assert "--threads 3 " not in command(launch_of(real.llamacpp_variant(), tmp_path))


def test_an_engine_that_may_sleep_is_not_polled(tmp_path):
    variant = real.llamacpp_variant(args=["--sleep-idle-seconds", "60"])
    assert "--metrics" not in command(launch_of(variant, tmp_path))


def test_tools_are_a_feature_only_if_the_template_shows_them():
    def features(**settings):
        spec = spec_of(real.llamacpp_variant(**settings))
        return LlamaCpp().features(spec, LlamaCpp().inspect(spec))

    assert features() == set(Feature) - {
        Feature.TOOLS,
        Feature.VISION,
        Feature.INFILL,
        Feature.PROMPT_LOGPROBS,
    }
    assert Feature.TOOLS in features(chat_template=str(real.tool_template()))


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"kv_cache": "fp8"}, "q8_0"), ({"args": ["--host", "0.0.0.0"]}, "private socket")],
)
def test_a_setting_that_it_cannot_take_is_an_error_in_the_configuration(settings, words):
    with pytest.raises(ConfigError, match=words):
        spec_of(real.llamacpp_variant(**settings))


def test_a_wrong_executable_is_unavailable(tmp_path):
    with pytest.raises(Unavailable, match="not a program"):
        launch_of(real.llamacpp_variant(executable=str(tmp_path / "none")), tmp_path)


async def test_a_real_start_reads_back_its_buffers_and_listens_on_no_port(tmp_path):
    launch = launch_of(real.llamacpp_variant(context=1000), tmp_path)
    async with started(launch) as instance:
        assert psutil.Process(instance.pid).net_connections("inet") == []
    loaded = instance.loaded
    assert (loaded.context, loaded.spilled_bytes, loaded.warnings) == (1000, 0, ())
    assert loaded.kv_bytes == pytest.approx(launch.fit.kv_bytes, rel=0.001)
    assert loaded.buffers["host"] > launch.fit.weights_bytes + loaded.kv_bytes


async def test_running_on_the_cpu_when_a_gpu_was_planned_is_not_silent(tmp_path):
    variant = real.llamacpp_variant(args=["--threads", "1", "--device", "none"])
    async with started(launch_of(variant, tmp_path, gpus=1)) as instance:
        assert "found no GPU" in instance.loaded.warnings[0]
        assert instance.loaded.spilled_bytes > 100e6


async def test_a_real_failure_gives_llama_cpps_own_reason(tmp_path):
    args = ["--override-kv", "general.architecture=str:novel"]
    with pytest.raises(StartFailed, match="unknown model architecture: 'novel'"):
        async with started(launch_of(real.llamacpp_variant(args=args), tmp_path)):
            pass


async def test_a_start_that_fails_without_a_word_is_tried_again_for_its_cause(tmp_path):
    (program := tmp_path / "llama-server").write_text(
        f"""#!/bin/sh
[ "$1" != --help ] || exit 0
mkdir '{tmp_path}/tried' 2>/dev/null || echo 'E the real cause'
exit 1
"""
    )
    program.chmod(0o755)
    with pytest.raises(StartFailed, match="the real cause"):
        async with started(launch_of(real.llamacpp_variant(executable=str(program)), tmp_path)):
            pass


async def test_a_build_without_sockets_gets_a_port_and_a_key_that_is_not_in_its_argv(tmp_path):
    (program := tmp_path / "llama-server").write_text(
        f"""#!/bin/sh
[ "$1" != --help ] || {{ '{real.llama_server()}' --help | sed 's/[.]sock//'; exit; }}
exec '{real.llama_server()}' "$@"
"""
    )
    program.chmod(0o755)
    async with started(launch_of(real.llamacpp_variant(executable=str(program)), tmp_path)) as ours:
        engine = psutil.Process(ours.pid)
        assert ours.client.address.startswith("http://127.0.0.1:")
        assert engine.environ()["LLAMA_API_KEY"] not in " ".join(engine.cmdline())
        assert (await ask(ours, chat("Hi", max_tokens=1))).text


async def test_reasoning_comes_apart_from_the_answer(tmp_path):
    """This template opens the thinking itself, so that even SmolLM2 thinks."""
    template = real.tool_template().with_name("Qwen-QwQ-32B.jinja")
    launch = launch_of(real.llamacpp_variant(chat_template=str(template)), tmp_path)
    async with started(launch) as instance:
        reply = await ask(instance, chat("Hi", max_tokens=4))
    assert reply.reasoning and not reply.text
