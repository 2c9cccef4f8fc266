import json
import os
import re
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from engines.sizing import GIB
from gateway.cli import app
from gateway.config.errors import ConfigError
from tests.support import made_up
from tests.support.hub import running_hub
from tests.support.made_up import LLAMA_3B, LLAMA_8B, LLAMA_70B, TINY
from tests.support.nvml import StandInCards

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def plan(capsys):
    def plan(*words):
        app(["plan", *map(str, words)], result_action="return_value", exit_on_error=False)
        return capsys.readouterr().out

    return plan


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    place, llama3 = tmp_path_factory.mktemp("weights"), replace(LLAMA_8B, context=8192)
    bert = {"model_type": "bert", "architectures": ["BertModel"], "max_position_embeddings": 512}
    return {
        "70b-Q4_K_M": made_up.gguf(place / "70b-Q4_K_M.gguf", LLAMA_70B),
        "70b-IQ2_XS": made_up.gguf(place / "70b-IQ2_XS.gguf", LLAMA_70B, "IQ2_XS"),
        "70b-awq": made_up.folder(place / "70b-awq", LLAMA_70B, "awq"),
        "8b-Q4_K_M": made_up.gguf(place / "8b-Q4_K_M.gguf", llama3),
        "8b-exl2": made_up.folder(place / "8b-exl2", llama3, "exl2"),
        "8b-awq": made_up.folder(place / "8b-awq", llama3, "awq"),
        "3b-Q4_K_M": made_up.gguf(place / "3b-Q4_K_M.gguf", LLAMA_3B),
        "encoder": made_up.folder(place / "encoder", TINY, "f32", bert),
    }


def configured(folder, variants, **sections):
    file = folder / "gearshift.yaml"
    config = {**sections, "models": {"m": {"variants": variants}}}
    file.write_text(yaml.safe_dump(config, sort_keys=False))
    return file


def by_variant(output):
    return {entry["variant"]: entry for entry in json.loads(output)["variants"]}


@pytest.fixture
def seventy(tmp_path, weights):
    variants = {
        name: {"engine": engine, "weights": str(weights[f"70b-{name}"]), "context": 8192}
        for name, engine in {"awq": "vllm", "Q4_K_M": "llamacpp", "IQ2_XS": "llamacpp"}.items()
    }
    devices = {"gpu0": {"memory": "24GiB"}, "host": {"memory": "64GiB"}}
    return configured(tmp_path, variants, devices=devices)


def test_a_70b_on_24_gib(plan, seventy, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    awq, q4, iq2 = by_variant(plan("--config", seventy, "--json")).values()
    assert not awq["fits"]
    assert "vLLM cannot load it" in awq["reason"]

    assert (q4["fits"], q4["context"]) == (True, 8192)
    assert f"{81 - q4['options']['gpu_layers']} of 81 layers in RAM" in q4["reason"]
    assert 23 * GIB < q4["device_bytes"] <= 24 * GIB
    assert 16 * GIB < q4["host_bytes"] < 18 * GIB

    assert (iq2["fits"], iq2["context"], iq2["host_bytes"]) == (True, 8192, 0)
    assert iq2["weights_bytes"] + iq2["kv_bytes"] < iq2["device_bytes"] <= 24 * GIB


def test_the_table_has_a_bar_for_each_device_and_fits_a_terminal(plan, seventy, monkeypatch):
    for name, value in {"TTY_COMPATIBLE": "1", "COLUMNS": "80"}.items():
        monkeypatch.setenv(name, value)
    text = re.sub(r"\x1b\[[\d;]*m", "", plan("--config", seventy, "--vram", "24GiB"))
    assert re.search(r"^! Q4_K_M +llamacpp +Q4_K_M +39\.6 GiB +8,192 +4 +1\.3 GiB$", text, re.M)
    assert len(re.findall(r"^    (gpu0|host) [█▓▒·░]{32} ", text, re.M)) == 4
    assert max(map(len, text.splitlines())) <= 80


def test_a_second_card_can_be_asked_about(plan, weights):
    words = ("--vram", "24GiB", "--vram", "24 GB", weights["70b-Q4_K_M"], "--ram", "8GiB", "--json")
    (entry,) = by_variant(plan(*words)).values()
    assert (entry["devices"], entry["host_bytes"]) == (["gpu0", "gpu1"], 0)


def test_a_size_without_a_unit_is_refused(plan, weights):
    with pytest.raises(ConfigError, match=r"--vram: .* write it like 24GiB"):
        plan(weights["8b-Q4_K_M"], "--vram", "24")


def test_memory_in_use_is_counted_and_said(plan, weights, tmp_path, monkeypatch):
    cards = StandInCards(tmp_path, [24 * GIB])
    cards.attach(monkeypatch)
    cards.set(0, others=20 * GIB)
    (entry,) = by_variant(plan(weights["8b-Q4_K_M"], "--ram", "32GiB", "--json")).values()
    assert entry["host_bytes"] > 0
    assert "Some memory is in use now. Without that: Fits wholly on gpu0." in entry["reason"]


def test_conversion_is_announced_with_its_cost(plan, tmp_path):
    words = (made_up.folder(tmp_path, LLAMA_8B), "--vram", "24GiB", "--ram", "32GiB")
    assert "converted once to Q8_0, which takes 7.9 GiB of disk" in plan(*words)


def test_a_missing_engine_is_sized_and_named(plan, weights, tmp_path):
    variant = {"engine": "vllm", "weights": str(weights["8b-awq"]), "executable": "/no/vllm"}
    file = configured(tmp_path, {"v": variant})
    entry = by_variant(plan("--config", file, "--vram", "24GiB", "--ram", "32GiB", "--json"))["v"]
    assert entry["fits"]
    assert "/no/vllm" in entry["unavailable"]


def test_a_context_beyond_the_trained_one_is_pointed_out(plan, weights, tmp_path):
    variant = {"engine": "llamacpp", "weights": str(weights["8b-Q4_K_M"]), "context": 16384}
    assert "above the 8,192 tokens" in plan("--config", configured(tmp_path, {"v": variant}))


def test_names_are_printed_as_text(plan, tmp_path):
    variant = {"engine": "command", "command": [sys.executable, "{port}"], "memory": "1MiB"}
    assert "[red]a[/b]" in plan("--config", configured(tmp_path, {"[red]a[/b]": variant}))


def test_it_fails_if_no_weights_can_be_read(plan, tmp_path, capsys):
    file = made_up.gguf(tmp_path / "m.gguf", TINY)
    os.truncate(file, 4096)
    with pytest.raises(SystemExit, match="1"):
        plan("--config", configured(tmp_path, {"v": {"engine": "llamacpp", "weights": "m.gguf"}}))
    assert "cut off at 4,096 bytes" in capsys.readouterr().out


@pytest.fixture
def example(plan, weights, tmp_path, monkeypatch):
    """Runs the `plan` command in an example's own comment, against made-up repositories."""

    def files(*names):
        paths = [weights[name] for name in names]
        return {file.name: file for p in paths for file in (p.iterdir() if p.is_dir() else [p])}

    def example(name):
        command = re.search(r"gearshift plan (.*)", (EXAMPLES / name).read_text())[1]
        variants = json.loads(plan(*command.split(), "--json"))["variants"]
        assert all(entry["fits"] for entry in variants), variants
        return variants

    monkeypatch.chdir(EXAMPLES.parent)
    monkeypatch.setenv("GEARSHIFT_CACHE_DIR", str(tmp_path / "cache"))
    with running_hub(tmp_path, monkeypatch) as hub:
        hub.publish("bartowski/Llama-3.3-70B-Instruct-GGUF", files("70b-Q4_K_M", "70b-IQ2_XS"))
        hub.publish("bartowski/Meta-Llama-3-8B-Instruct-GGUF", files("8b-Q4_K_M"))
        hub.publish("bartowski/Llama-3.2-3B-Instruct-GGUF", files("3b-Q4_K_M"))
        hub.publish("turboderp/Llama-3-8B-Instruct-exl2", files("8b-exl2"), revision="4.0bpw")
        hub.publish("casperhansen/llama-3-8b-instruct-awq", files("8b-awq"))
        hub.publish("sentence-transformers/all-MiniLM-L6-v2", files("encoder"))
        yield example


def test_the_laptop_example_leaves_most_of_the_ram_free(example):
    chat, embedder, _ = example("laptop.yaml")
    assert (chat["task"], embedder["task"]) == ("chat", "embedding")
    assert chat["device_bytes"] + embedder["device_bytes"] < 5 * GIB


def test_the_8b_example_keeps_both_fast_engines_loaded(example):
    solo, batch, lean = example("8b-on-24gb.yaml")
    assert solo["compromises"] == batch["compromises"] == lean["compromises"] == []
    assert solo["device_bytes"] + batch["device_bytes"] <= 23.5 * GIB


def test_the_70b_example_spills_only_the_careful_variant(example):
    quick, careful = example("70b-on-24gb.yaml")
    assert quick["host_bytes"] == 0
    assert 0.4 < careful["host_bytes"] / careful["weights_bytes"] < 0.5


def test_the_two_gpu_example_holds_the_70b_wholly(example):
    variants = example("two-gpus.yaml")
    assert [entry["devices"] for entry in variants] == [["gpu0"], ["gpu1"], ["gpu0", "gpu1"]]
    assert not any(entry["host_bytes"] for entry in variants)
