import socket
import sys

import pynvml
import pytest
import yaml

from engines.sizing import GIB
from gateway.cli.check import check
from tests.support import made_up
from tests.support.nvml import StandInCards

COMMAND = {"engine": "command", "command": [sys.executable, "{port}"]}


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Checks a machine with no GPU and no engine; gives the exit status and the lines."""
    monkeypatch.setenv("GEARSHIFT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def run(variants=None, **sections):
        monkeypatch.setenv("PATH", str(tmp_path))
        file, status = tmp_path / "gearshift.yaml", 0
        config = {"server": {"port": 0}, **sections, "models": {"m": {"variants": variants}}}
        file.write_text(yaml.safe_dump(config))
        try:
            check(config=file if variants else None)
        except SystemExit as error:
            status = error.code
        return status, capsys.readouterr().out.splitlines()

    return run


def marked(lines, mark):
    return "\n".join(line for line in lines if line.startswith(mark))


def test_without_a_configuration_missing_engines_are_only_advice(run):
    status, lines = run()
    assert (status, lines[-1]) == (0, "No problems.")
    for engine in ("vllm", "exllamav2", "exllamav3"):
        assert f"gearshift install {engine}" in marked(lines, "!")


@pytest.mark.skipif(sys.platform == "darwin", reason="the ready-made build uses Metal")
def test_it_says_which_build_serves_and_that_a_tuned_one_is_due(run, tmp_path, monkeypatch):
    monkeypatch.delenv("GEARSHIFT_TUNE")
    cards = StandInCards(tmp_path / "nvml", [])
    cards.break_driver(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    cards.attach(monkeypatch)
    variant = {
        "engine": "llamacpp",
        "weights": str(made_up.gguf(tmp_path / "m.gguf", made_up.TINY)),
    }
    _, lines = run({"a": variant, "b": variant})
    assert marked(lines, "!").count("gearshift install llamacpp --native") == 1
    assert marked(lines, "✓").count("llamacpp: conda-forge's build") == 1


def test_every_variants_problem_is_listed_with_its_cure(run, tmp_path):
    awq = str(made_up.folder(tmp_path / "awq", made_up.TINY, "awq"))
    status, lines = run(
        {
            "absent": {"engine": "vllm", "weights": awq},
            "big": COMMAND | {"memory": "9GiB"},
            "fine": COMMAND | {"memory": "7GiB"},
            "lost": {"engine": "llamacpp", "weights": "./nowhere.gguf"},
            "typo": COMMAND | {"device": "gpu1"},
        },
        devices={"gpu0": {"memory": "8GiB"}},
    )
    absent, big, lost, typo = marked(lines, "✗").splitlines()
    assert "gearshift install vllm" in absent
    assert "needs 9.0 GiB" in big
    assert "nowhere.gguf" in lost
    assert "no device `gpu1`" in typo
    assert "m/fine" in marked(lines, "✓")
    assert (status, lines[-1]) == (1, "4 problems to mend.")


def test_a_bad_configuration_does_not_stop_the_other_checks(run):
    status, lines = run({"v": COMMAND | {"slot": 2}})
    assert "did you mean `slots`?" in marked(lines, "✗")
    assert (status, "Devices" in lines) == (1, True)


def test_a_failed_driver_is_a_problem_and_not_a_missing_gpu(run, tmp_path, monkeypatch):
    cards = StandInCards(tmp_path / "nvml", [24 * GIB])
    cards.attach(monkeypatch)
    cards.break_driver(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)
    status, lines = run({"v": COMMAND})
    assert (status, "version mismatch" in marked(lines, "✗")) == (1, True)
    assert "No GPU" not in marked(lines, "!")


def test_a_server_open_to_all_is_a_problem(run):
    assert "no API key" in marked(run({"v": COMMAND}, server={"host": "0.0.0.0"})[1], "✗")


def test_a_port_in_use_is_pointed_out(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        status, lines = run({"v": COMMAND}, server={"port": port})
    assert (status, f"Port {port} is in use" in marked(lines, "!")) == (0, True)


def test_an_address_is_read_as_serve_reads_it(run):
    server = {"host": "[127.0.0.1]", "port": 0, "api_keys": ["key-0123456789abcdef"]}
    assert marked(run({"v": COMMAND}, server=server)[1], "✗") == ""


def test_a_folder_that_cannot_be_made_is_a_problem(run, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("GEARSHIFT_STATE_DIR", str(tmp_path / "file" / "state"))
    assert "Set GEARSHIFT_STATE_DIR" in marked(run({"v": COMMAND})[1], "✗")


def test_one_of_the_engines_inferred_for_some_weights_is_enough(run, tmp_path):
    made_up.folder(tmp_path / "tiny", made_up.TINY)
    status, lines = run({"v": "./tiny"})
    assert status == 0 and any(line.startswith("! m/v-vllm") for line in lines)
    assert run({"v": {"weights": "./tiny", "engine": "vllm"}})[0] == 1
