"""Ray's logical GPUs over stand-in cards: who holds which, and one engine across nodes."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from engines.sizing import GIB
from tests.cluster.loopback import RAY_ENV, ray_cluster
from tests.support import made_up
from tests.support.gateway import alive, eventually, one_model, sim_variant
from tests.support.nvml import StandInCards

pytestmark = pytest.mark.full

OTHER_JOB = [sys.executable, "-P", str(Path(__file__).with_name("other_job.py"))]
VLLM_STAND_IN = Path(__file__).parents[1] / "engines" / "vllm" / "stand_in.py"


@contextmanager
def other_job(cluster, gpus):
    """Gives a function that waits for the GPUs, and names them."""
    env = os.environ | RAY_ENV | {"RAY_ADDRESS": cluster.address}
    with subprocess.Popen([*OTHER_JOB, str(gpus)], env=env, stdout=subprocess.PIPE) as job:
        try:
            yield lambda: json.loads(job.stdout.readline())
        finally:
            job.kill()


def gpus(gateway):
    return {d["name"]: d for d in gateway.status()["devices"] if "gpu" in d["name"]}


def ask(gateway, action, variant):
    gateway.http.post(
        f"/admin/{action}", json={"model": "m", "variant": variant}
    ).raise_for_status()


def test_the_very_gpu_in_use_is_reserved_and_those_of_other_jobs_are_not_offered(serve, tmp_path):
    cards = StandInCards(tmp_path / "nvml", [24 * GIB] * 3)
    # Ray has two of the three, and its first is the card that Gearshift calls gpu1.
    env = cards.env | {"CUDA_VISIBLE_DEVICES": "2,1"}

    def on_card(name):
        variant = sim_variant(name, device="box/gpu0", memory="8GiB", role="pinned")
        return variant | {"command": cards.holding(6 * GIB, variant["command"], index=1)}

    with ray_cluster() as cluster:
        cluster.add("box", gpus=2, env=env)
        config = cluster.config(one_model(one=on_card("one"), two=on_card("two")))
        gateway = serve(config, env=RAY_ENV)
        assert gpus(gateway).keys() == {"box/gpu0", "box/gpu1"}
        ask(gateway, "load", "one")
        ask(gateway, "load", "two")
        assert gateway.variant("two")["memory_bytes"] == {"box/gpu0": 6 * GIB}  # as measured there
        assert gpus(gateway)["box/gpu0"]["free_bytes"] == 12 * GIB

        ask(gateway, "unload", "one")
        with other_job(cluster, 1) as first:
            assert first() == ["box:2"]
            eventually(lambda: gpus(gateway).keys() == {"box/gpu0"})
            assert "Another Ray job holds box/gpu1" in gateway.log()
            assert gateway.chat(pin="two").is_success

            with other_job(cluster, 1) as second:
                ask(gateway, "unload", "two")
                assert second() == ["box:1"]
                eventually(lambda: not gpus(gateway))
        eventually(lambda: gpus(gateway).keys() == {"box/gpu0", "box/gpu1"})
        gateway.stop()


def test_a_model_too_large_for_a_node_spans_two_on_the_gpus_that_were_planned(serve, tmp_path):
    """A stand-in for vLLM asks Ray for its GPUs as the real one does. No model runs."""
    (tmp_path / "lib/python3.12/site-packages/vllm-0.32.0.dist-info").mkdir(parents=True)
    (tmp_path / "bin").mkdir()
    program, python = tmp_path / "bin/vllm", tmp_path / "bin/python"
    python.write_text(f'#!/bin/sh\necho >> {tmp_path}/workers\nexec {sys.executable} "$@"\n')
    python.chmod(0o755)
    program.write_text(
        f'#!/bin/sh\necho "$@"\nvllm="{sys.executable} {VLLM_STAND_IN}"\n'
        'case "$2" in --help*) exec $vllm "$@";; esac\n'
        f'exec {" ".join(OTHER_JOB)} 2 $vllm "$@"\n'
    )
    program.chmod(0o755)
    variant = {
        "engine": "vllm",
        "weights": str(made_up.folder(tmp_path / "8b", made_up.LLAMA_8B, "bf16")),
        "executable": str(program),
        "context": 2048,
        "env": {"HELP": "--max-model-len --uds --kv-cache-memory-bytes"},
    }
    here = StandInCards(tmp_path / "here", [1 * GIB, 14 * GIB])
    there = StandInCards(tmp_path / "there", [1 * GIB, 14 * GIB])
    with ray_cluster(name="head", gpus=2, env=here.env) as cluster:
        box = cluster.add("box", gpus=2, env=there.env)
        gateway = serve(cluster.config(one_model(big=variant)), env=RAY_ENV | here.env)
        assert gpus(gateway).keys() == {"gpu0", "gpu1", "box/gpu0", "box/gpu1"}
        ask(gateway, "load", "big")

        big = gateway.variant("big")
        assert big["devices"] == ["gpu1", "box/gpu1"]
        assert all(gpus(gateway)[name]["promised_bytes"] > 8 * GIB for name in big["devices"])
        log = gateway.http.get("/admin/log", params={"model": "m", "variant": "big"}).text
        assert "--pipeline-parallel-size 2 --distributed-executor-backend ray" in log
        assert '["box:1", "head:1"]' in log
        assert len((tmp_path / "workers").read_text()) >= 2  # Ray ran them in vLLM's environment
        with other_job(cluster, 2) as given:
            assert given() == ["box:0", "head:0"]

        engine = gateway.descendants()
        box.kill()
        eventually(lambda: not any(map(alive, engine)))
        gateway.stop()
