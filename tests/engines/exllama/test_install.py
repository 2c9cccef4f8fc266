import shutil
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import parse_wheel_filename

from engines.cards import Nvidia
from engines.errors import Unavailable
from engines.exllama import install as exllama
from engines.exllama.install import V2, V3
from engines.progress import Progress

both = pytest.mark.parametrize("release", [V2, V3], ids=lambda release: release.name)


@pytest.fixture
def machine(monkeypatch, tmp_path, program):
    """Linux with the given driver, and compilers. Returns the environments that were asked for."""
    asked = []
    monkeypatch.setenv("CC", str(program("cc")))
    monkeypatch.setenv("CUDA_HOME", str(program("cuda/bin/nvcc").parents[1]))

    def python_environment(name, requirements, progress, check, python, require):
        require(Path(sys.executable))
        asked.append((name, requirements, check, python))
        return tmp_path / "env" / "bin" / "python"

    def machine(cuda, cards=((8, 9),)):
        monkeypatch.setenv("GEARSHIFT_CACHE_DIR", str(tmp_path))
        monkeypatch.setattr(exllama.platform, "system", lambda: "Linux")
        monkeypatch.setattr(exllama.platform, "machine", lambda: "x86_64")
        monkeypatch.setattr(exllama, "cuda_version", lambda: cuda)
        monkeypatch.setattr(exllama, "nvidia", lambda: cuda and Nvidia(cuda, cards, "A card"))
        monkeypatch.setattr(exllama.environment, "python_environment", python_environment)
        return asked

    return machine


@both
def test_every_wheel_is_for_the_pinned_torch_and_python(machine, release):
    asked = machine((12, 4))
    assert release.version in exllama.install(release, Progress())
    [(name, requirements, check, python)] = asked
    wheels = [parse_wheel_filename(r.rpartition("/")[2]) for r in requirements if "/" in r]
    pins = {r.name: r.specifier for r in map(Requirement, requirements[len(wheels) + 1 :])}
    assert requirements[0] == f"torch=={release.torch}"
    assert (name, wheels[0][0], wheels[0][1].public) == (release.name, name, release.version)
    for _, version, _, (tag,) in wheels:
        assert f"torch{release.torch.removesuffix('.0')}" in version.local
        assert tag.interpreter == f"cp{python.replace('.', '')}"
    assert "0.22" in pins["tokenizers"] and "1.0" not in pins["tokenizers"]
    assert f"import {name}, tokenizers" in check


@both
def test_a_native_install_takes_the_source_package(machine, release):
    asked = machine((13, 0))
    exllama.install(release, Progress(), native=True)
    assert f"{release.name}=={release.version}" in asked[0][1]
    assert not [requirement for requirement in asked[0][1] if "/" in requirement]


@both
def test_nothing_is_downloaded_for_a_native_install_without_nvcc(machine, release, tmp_path):
    asked = machine((12, 8))
    (tmp_path / "cuda/bin/nvcc").unlink()
    with pytest.raises(Unavailable, match=f"nvcc, which is not in {tmp_path}/cuda/bin"):
        exllama.install(release, Progress(), native=True)
    assert not asked


def test_nothing_is_downloaded_for_triton_without_pythons_headers(machine, program):
    asked = machine((12, 8))
    program("cc", "exit 1")
    with pytest.raises(Unavailable, match=r"Python\.h.*python3-dev"):
        exllama.install(V3, Progress())
    assert not asked
    assert V2.version in exllama.install(V2, Progress())


@pytest.mark.parametrize(("cuda", "remedy"), [(None, "nvidia-smi"), ((11, 8), "Update the NVIDIA")])
def test_nothing_is_downloaded_for_a_machine_that_cannot_run_it(machine, cuda, remedy):
    asked = machine(cuda)
    with pytest.raises(Unavailable, match=remedy):
        exllama.install(V2, Progress())
    assert not asked


@pytest.mark.parametrize(
    ("release", "cuda", "card", "refusal"),
    [
        (V2, (12, 2), (6, 1), r"A card has compute capability 6\.1.* needs 7\.0.*that card\.$"),
        (V3, (13, 0), (6, 1), r"needs 8\.0 .*`engine: llamacpp` on that card\.$"),
        (V3, (12, 4), (7, 5), r"needs 8\.0 .*Or add --native"),
    ],
)
def test_nothing_is_downloaded_for_a_card_that_is_too_old(machine, release, cuda, card, refusal):
    asked = machine(cuda, (card,))
    with pytest.raises(Unavailable, match=refusal):
        exllama.install(release, Progress())
    assert not asked


@pytest.mark.parametrize(
    ("cuda", "cards", "flash"),
    [((12, 2), ((7, 5),), False), ((12, 4), ((6, 1), (8, 6)), True), ((13, 0), ((12, 0),), True)],
)
def test_flash_attention_comes_only_for_a_card_that_runs_it(machine, cuda, cards, flash):
    asked = machine(cuda, cards)
    exllama.install(V2, Progress())
    assert any("flash_attn" in requirement for requirement in asked[0][1]) is flash


@both
def test_a_missing_install_names_the_command(machine, release):
    machine(None)
    with pytest.raises(Unavailable, match=f"`gearshift install {release.name}`.*NVIDIA GPU"):
        exllama.find(release, None)


def test_an_executable_keeps_its_environment_though_it_is_a_link(tmp_path):
    (tmp_path / "python").symlink_to(sys.executable)
    assert exllama.find(V2, str(tmp_path / "python")) == tmp_path / "python"


def test_an_executable_that_is_no_python_is_explained(tmp_path):
    with pytest.raises(Unavailable, match="cannot be run"):
        exllama.find(V2, str(tmp_path / "absent"))
    with pytest.raises(Unavailable, match="does not run as a Python"):
        exllama.versions(V2, shutil.which("true"), {})
