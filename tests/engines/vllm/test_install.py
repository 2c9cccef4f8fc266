import re
import sys
from importlib import metadata

import pytest

from engines.cards import Nvidia
from engines.installs import environment
from engines.installs.packages import uv
from engines.vllm import install as vllm
from tests.support.progress import Recorder


@pytest.fixture
def wheel(cache, program, monkeypatch):
    """Stands in for the 8 GB that uv would install."""

    def fill(folder):
        program(folder / "bin/python")
        program(folder / "bin/vllm")

    def install(name, requirements, progress, check):
        return environment.make(name, requirements, fill, progress) / "bin/python"

    monkeypatch.setattr(environment, "python_environment", install)
    monkeypatch.setattr(sys, "platform", "linux")


@pytest.mark.parametrize(
    ("cuda", "warning"), [(None, "has no CPU kernels"), ((12, 4), "driver goes up to 12.4")]
)
def test_a_machine_that_cannot_run_the_wheel_is_told_first_and_last(
    wheel, monkeypatch, cuda, warning
):
    monkeypatch.setattr(vllm, "nvidia", lambda: cuda and Nvidia(cuda, ((8, 9),)))
    progress = Recorder()
    assert warning in vllm.install(progress)
    assert warning in progress.lines[0]


def test_the_install_that_was_asked_for_comes_before_one_on_path(wheel, program, monkeypatch):
    monkeypatch.setattr(vllm, "nvidia", lambda: Nvidia((13, 1), ((8, 9),)))
    assert vllm.find(None) is None
    on_path = program("bin/vllm")
    assert vllm.find(None) == on_path
    assert vllm.install(Recorder()).splitlines()[0].endswith(f"is installed: {vllm.find(None)}")
    assert vllm.find(None) != on_path
    assert vllm.find("vllm") == on_path


def test_it_gets_the_gateways_own_version_of_ray_if_there_is_one(monkeypatch):
    monkeypatch.setattr(metadata, "version", {"ray": "2.99.1"}.get)
    wheel = (f"vllm=={vllm.VERSION}", "--only-binary=vllm")
    assert vllm.requirements() == (*wheel, "ray==2.99.1")
    monkeypatch.setattr(metadata, "version", lambda _: metadata.distribution("not-installed"))
    assert vllm.requirements() == wheel


@pytest.mark.full
def test_the_pinned_wheel_resolves(tmp_path):
    python = tmp_path / "venv" / "bin" / "python"
    uv("venv", "--python", sys.executable, tmp_path / "venv")
    plan = []
    uv("pip", "install", "--dry-run", "--python", python, *vllm.requirements(), consume=plan.append)
    assert f" + vllm=={vllm.VERSION}" in plan


@pytest.mark.parametrize("status", [0, 1])
def test_extras_are_downloaded_if_they_can_be(wheel, program, monkeypatch, tmp_path, status):
    monkeypatch.setattr(vllm, "nvidia", lambda: Nvidia((13, 1), ((8, 9),)))
    monkeypatch.setattr(vllm, "toolchain_warning", lambda: None)
    installed = []
    vllm.install(Recorder())
    site = vllm.find(None).parents[1] / "lib/python3.12/site-packages"
    (site / f"vllm-{vllm.VERSION}.dist-info").mkdir(parents=True)
    monkeypatch.setattr(vllm.packages, "uv", lambda *words: installed.append(words[-1]))
    program(vllm.find(None), f'echo "$1 $(command -v uv)" > {tmp_path}/ran; exit {status}')
    report = vllm.install(Recorder())
    assert "is installed" in report and installed == ["cohere-melody>=0.14"]
    assert ("could not be downloaded" in report) == bool(status)
    assert re.fullmatch(r"download-kernels /.*/uv\n", (tmp_path / "ran").read_text())
