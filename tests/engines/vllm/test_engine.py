"""What differs by release and hardware. The conformance suite runs the real vLLM."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from engines.command_line import CommandLine
from engines.errors import BadWeights, Fault, Refused, StartFailed, Unavailable
from engines.messages import Generation
from engines.sizing import GIB
from engines.spec import Feature
from engines.vllm import flags
from engines.vllm.engine import Vllm
from tests.support import real
from tests.support.launching import launch_of, started
from tests.support.lora import noisy_adapter
from tests.support.scripted import answer, chat

COMMON = "--max-model-len --enable-sleep-mode --reasoning-parser"
HELP = {
    "0.8.3": f"{COMMON} --enable-reasoning --disable-log-requests",
    "0.32.0": f"{COMMON} --uds --kv-cache-memory-bytes --enable-log-requests --runner",
}


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """Installs the stand-in as some release, and plans a variant on it."""
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "")
    monkeypatch.setattr("platform.release", lambda: "6.1")

    def plan(version="0.32.0", *, gpus=1, env=None, **settings):
        (tmp_path / version / f"lib/python3.12/site-packages/vllm-{version}.dist-info").mkdir(
            parents=True, exist_ok=True
        )
        (program := tmp_path / version / "bin/vllm").parent.mkdir(exist_ok=True)
        script = Path(__file__).with_name("stand_in.py")
        program.write_text(f"#!/bin/sh\nexec '{sys.executable}' '{script}' \"$@\"")
        program.chmod(0o755)
        env = {"HELP": HELP.get(version.removesuffix("+cpu"), "").replace(" ", "\n"), **(env or {})}
        variant = {"engine": "vllm", "weights": str(real.smol_folder()), "env": env} | settings
        launch = launch_of(variant | {"executable": str(program)}, tmp_path, gpus)
        found = [replace(card, selector=f"GPU-{n}") for n, card in enumerate(launch.fit.devices)]
        return replace(launch, fit=replace(launch.fit, devices=tuple(found)))

    return plan


def values(launch):
    """Each flag, and the words that follow it."""
    line, found = CommandLine(launch.spec.env["HELP"], launch.spec.args), {}
    flags.fill(line, launch)
    for word in line.words():
        if word.startswith("--"):
            assert word not in found
            found[word] = last = []
        else:
            last.append(word)
    return found


def test_a_release_that_is_too_old_or_absent_says_what_to_do(plan, tmp_path):
    with pytest.raises(Unavailable, match=r"0\.6\.6, which is too old.*0\.8\.3"):
        plan("0.6.6")
    absent = {"engine": "vllm", "weights": real.SMOL, "executable": str(tmp_path / "none")}
    with pytest.raises(Unavailable, match="gearshift install vllm"):
        launch_of(absent, tmp_path)


def test_gguf_is_refused(plan):
    with pytest.raises(BadWeights, match="GGUF"):
        plan(weights=str(real.smol_gguf()))


def test_memory_is_given_both_ways_and_remote_code_only_when_asked(plan):
    given = values(launch := plan())
    assert given["--gpu-memory-utilization"] == [str(launch.fit.options["memory_fraction"])]
    assert given["--kv-cache-memory-bytes"] == [str(launch.fit.kv_bytes)]
    assert "--trust-remote-code" not in given
    assert "--trust-remote-code" in values(plan(trust_remote_code=True))
    theirs = values(plan(args=["--gpu-memory-utilization", "0.5"]))
    assert theirs["--gpu-memory-utilization"] == ["0.5"] and "--kv-cache-memory-bytes" not in theirs


def test_parsers_follow_the_template_in_each_releases_spelling(plan):
    template = str(real.tool_template().with_name("Qwen-Qwen3-0.6B.jinja"))
    new, old = (values(plan(version, chat_template=template)) for version in ("0.32.0", "0.8.3"))
    assert (new["--tool-call-parser"], new["--reasoning-parser"]) == (["hermes"], ["qwen3"])
    assert new.keys() ^ old.keys() == {
        *("--enable-reasoning", "--disable-log-requests", "--kv-cache-memory-bytes")
    }


def test_tools_need_a_parser_which_the_user_may_name(plan):
    plain, named = plan(), plan(args=["--tool-call-parser", "pythonic"])
    assert Feature.TOOLS not in Vllm().features(plain.spec, plain.info)
    assert Feature.TOOLS in Vllm().features(named.spec, named.info)
    assert "--enable-auto-tool-choice" in values(named).keys() - values(plain).keys()


def test_adapters_and_a_draft_are_passed_as_json(plan, tmp_path):
    adapter = str(noisy_adapter(tmp_path / "a=b"))
    given = values(plan(lora={"poet": adapter}, draft=str(real.smol_folder())))
    assert [*map(json.loads, given["--lora-modules"])] == [{"name": "poet", "path": adapter}]
    assert given["--max-lora-rank"] == ["8"]
    assert json.loads(*given["--speculative-config"])["model"] == str(real.smol_folder())


def test_it_does_not_speculate_unasked_even_with_an_mtp_head(plan):
    launch = plan()
    headed = replace(launch, info=replace(launch.info, mtp_layers=1))
    assert "--speculative-config" not in values(headed)
    theirs = values(plan(args=["--speculative-config", '{"method": "mtp"}']))
    assert theirs["--speculative-config"] == ['{"method": "mtp"}']


async def test_devices_on_several_nodes_make_a_pipeline_on_ray(plan):
    launch = plan(gpus=2)
    assert "--distributed-executor-backend" not in values(launch)
    near, far = launch.fit.devices
    fit = replace(launch.fit, devices=(near, replace(far, name="far/gpu0")))
    given = values(replace(launch, fit=fit))
    assert given["--distributed-executor-backend"] == ["ray"]
    assert given["--pipeline-parallel-size"] == ["2"]
    async with started(replace(launch, fit=fit)) as instance:
        variables = psutil.Process(instance.pid).environ()
    assert not instance.can_sleep and "VLLM_HOST_IP" not in variables
    assert "0.32.0/bin/python" in variables["RAY_JOB_CONFIG_JSON_ENV_VAR"]


async def test_on_a_gpu_it_sleeps_and_wakes_and_its_cache_is_read_back(plan):
    async with started(plan(env={"PRINT": "Available KV cache memory: 1.5 GiB"})) as instance:
        variables = psutil.Process(instance.pid).environ()
        assert instance.can_sleep and variables["VLLM_SERVER_DEV_MODE"] == "1"
        assert (variables["CUDA_VISIBLE_DEVICES"], variables["HF_HUB_OFFLINE"]) == ("GPU-0", "1")
        assert (instance.loaded.kv_bytes, instance.loaded.context) == (1.5 * GIB, 2048)
        for turn, asleep in ((instance.sleep, True), (instance.wake, False)):
            await turn()
            assert (await instance.client.look_up("/is_sleeping"))["is_sleeping"] is asleep


async def test_a_sleep_that_did_not_happen_is_a_fault(plan):
    async with started(plan(env={"INSOMNIA": "1"})) as instance:
        with pytest.raises(Fault, match="did not go to sleep"):
            await instance.sleep()


async def test_a_release_without_sockets_gets_a_key_and_no_sleep_routes(plan):
    async with started(plan("0.8.3")) as instance:
        engine = psutil.Process(instance.pid)
        assert engine.environ()["VLLM_API_KEY"] not in " ".join(engine.cmdline())
        assert not instance.can_sleep and "VLLM_SERVER_DEV_MODE" not in engine.environ()


async def test_a_cpu_build_given_a_gpu_says_so_and_does_not_sleep(plan):
    async with started(plan("0.32.0+cpu", env={"PRINT": "device_config=cpu"})) as instance:
        assert not instance.can_sleep and "CPU build" in instance.loaded.warnings[0]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, every build is for the CPU")
async def test_a_gpu_build_is_not_started_on_the_cpu(plan):
    with pytest.raises(StartFailed, match="built for GPUs"):
        await Vllm().start(plan(gpus=0))


@pytest.mark.full
@pytest.mark.timeout(3600)  # The first run builds vLLM.
async def test_speculation_makes_the_real_vllm_refuse_common_requests(tmp_path):
    """This is why it is off. Once a release serves these, it could be on."""
    variant = real.vllm_variant(slots=2)
    ngrams = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_max": 4}
    variant["args"] += ["--speculative-config", json.dumps(ngrams)]
    copy = {"prompt": "The fox jumps over the dog.\n" * 8, "temperature": 0, "max_tokens": 20}
    async with started(replace(launch_of(variant, tmp_path), timeout_seconds=900)) as instance:
        for field in ({"min_p": 0.05}, {"logit_bias": {"100": 1}}):
            with pytest.raises(Refused, match="not yet supported with speculative decoding"):
                await answer(instance, chat(max_tokens=2, temperature=1, **field))
        *deltas, finish = [e async for e in instance.generate(Generation("completion", copy))]
    # A chunk then holds several tokens, and each is counted.
    assert len(deltas) < finish.usage.completion_tokens == 20
