"""No engine is planned on a card that its build cannot run on."""

import sys
from dataclasses import replace

import pytest

from engines.cards import nvidia
from engines.command_line import CommandLine
from engines.fit import Device, DeviceKind, NoFit
from engines.registry import engine_named
from engines.sizing import GIB
from engines.vllm import flags
from gateway.config.load import parse_config
from gateway.config.schema import specs_of
from gateway.memory.variant import resolve
from tests.support import made_up
from tests.support.launching import HOST, launch_of
from tests.support.nvml import StandInCards

PASCAL, VOLTA, TURING, AMPERE, BLACKWELL = (6, 1), (7, 0), (7, 5), (8, 6), (12, 0)
FORMATS = {"vllm": "awq", "exllamav2": "exl2", "exllamav3": "exl3"}


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """Nothing is installed. Each card has less memory than the one before it."""
    monkeypatch.setenv("GEARSHIFT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", str(tmp_path))

    def plan(engine, *capabilities, architecture=None, **settings):
        engine_named.cache_clear()
        made_up.folder(tmp_path / engine, made_up.TINY, FORMATS[engine])
        variant = {"engine": engine, "weights": str(tmp_path / engine), **settings}
        [(spec, config)] = specs_of(parse_config({"models": {"m": {"variants": {"v": variant}}}}))
        cards = [
            Device(f"gpu{n}", DeviceKind.CUDA, (24 - n) * GIB, f"Card {n}", capability=capability)
            for n, capability in enumerate(capabilities)
        ]
        resolved = resolve(spec, config, {device.name: device for device in (*cards, HOST.device)})
        if architecture:
            resolved.info = replace(resolved.info, architecture=architecture)
        return resolved.fit({name: d.total_bytes for name, d in resolved.devices.items()})

    yield plan
    engine_named.cache_clear()


def own_environment(prefix, cuda, **versions):
    site = prefix / "lib/python3.12/site-packages"
    for name, version in versions.items():
        (record := site / f"{name}-{version}.dist-info").mkdir(parents=True)
        (record / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (site / "torch").mkdir()
    (site / "torch/version.py").write_text(f"cuda = '{cuda}'")
    (prefix / "bin").mkdir()
    for name in ("vllm", "python"):
        script = f'#!/bin/sh\nPYTHONPATH={site} exec {sys.executable} "$@"'
        (prefix / "bin" / name).write_text(script)
        (prefix / "bin" / name).chmod(0o755)
    return prefix / "bin"


@pytest.mark.parametrize(
    ("engine", "oldest"), [("vllm", TURING), ("exllamav2", VOLTA), ("exllamav3", AMPERE)]
)
@pytest.mark.parametrize("card", [PASCAL, TURING, BLACKWELL, None])
def test_a_card_that_is_too_old_is_named_with_the_remedy(plan, engine, oldest, card):
    fit = plan(engine, card)
    if card is None or card >= oldest:
        assert fit.devices[0].name == "gpu0"
    else:
        assert fit.no_device
        assert fit.reason.startswith(f"gpu0 (Card 0) has compute capability {card[0]}.{card[1]}")
        assert "`engine: llamacpp`" in fit.reason


@pytest.mark.parametrize("engine", FORMATS)
def test_among_mixed_cards_the_old_one_is_passed_over_though_it_is_larger(plan, engine):
    assert [device.name for device in plan(engine, PASCAL, AMPERE).devices] == ["gpu1"]
    assert "gpu0 (Card 0)" in plan(engine, PASCAL, AMPERE, device=["gpu1", "gpu0"]).reason


@pytest.mark.parametrize(
    ("engine", "versions", "cuda", "runs", "too_old"),
    [
        ("vllm", {"vllm": "0.9.2", "torch": "2.7.0"}, "12.6", VOLTA, PASCAL),
        ("vllm", {"vllm": "0.32.0", "torch": "2.13.0"}, "13.0", TURING, VOLTA),
        ("exllamav2", {"exllamav2": "0.3.2+cu124", "torch": "2.6.0"}, "12.4", PASCAL, (5, 2)),
        ("exllamav2", {"exllamav2": "0.3.2+cu128", "torch": "2.8.0"}, "12.8", VOLTA, PASCAL),
        ("exllamav3", {"exllamav3": "1.6.5", "torch": "2.10.0"}, "12.8", TURING, VOLTA),
        ("exllamav3", {"exllamav3": "1.6.5+cu128", "torch": "2.10.0"}, "12.8", AMPERE, TURING),
    ],
)
def test_the_users_own_build_is_judged_by_what_it_is(
    plan, tmp_path, engine, versions, cuda, runs, too_old
):
    programs = own_environment(tmp_path / "own", cuda, tokenizers="0.22", **versions)
    executable = str(programs / ("vllm" if engine == "vllm" else "python"))
    assert plan(engine, runs, executable=executable).devices
    assert isinstance(plan(engine, too_old, executable=executable), NoFit)


def test_exllamav2_takes_one_request_at_a_time_before_ampere(plan):
    assert (plan("exllamav2", AMPERE).slots, (old := plan("exllamav2", TURING)).slots) == (4, 1)
    assert "flash-attn needs an Ampere" in old.reason


def test_vllm_never_computes_in_bfloat16_on_turing(plan, tmp_path):
    assert "dtype" not in plan("vllm", AMPERE).options
    assert "dtype" not in plan("vllm", TURING, args=["--dtype", "float32"]).options
    assert "Remove `--dtype`" in plan("vllm", TURING, args=["--dtype", "bfloat16"]).reason
    half = plan("vllm", AMPERE, TURING, device=["gpu0", "gpu1"])
    gemma, llama = (plan("vllm", TURING, architecture=name) for name in ("gemma3", "llama"))
    assert (gemma.options["dtype"], gemma.kv_bytes) == ("float32", 2 * llama.kv_bytes)

    program = own_environment(tmp_path / "own", "13.0", vllm="0.32.0") / "vllm"
    variant = {"engine": "vllm", "weights": str(tmp_path / "vllm"), "executable": str(program)}
    flags.fill(line := CommandLine("", ()), replace(launch_of(variant, tmp_path, 1), fit=half))
    assert "--dtype float16" in " ".join(line.words())


def test_the_driver_names_the_newest_card(tmp_path, monkeypatch):
    cards = StandInCards(tmp_path, [GIB] * 3, capability=61)
    cards.set(1, capability=75)
    cards.attach(monkeypatch)
    assert (nvidia().capabilities, nvidia().best_name) == ((PASCAL, TURING), "Stand-in GPU 1")
