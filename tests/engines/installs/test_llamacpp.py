import subprocess

import pytest

from engines.errors import Unavailable
from engines.installs import conda, environment, llamacpp, native
from engines.progress import Progress
from tests.support.progress import Recorder


@pytest.fixture
def channel(cache, program, monkeypatch):
    """Stands in for conda-forge. Holds the specs that were asked for."""

    class Channel(list):
        has_cuda = True

    def fill(folder, specs, title, progress):
        asked.extend(specs)
        if "cuda" in specs[0] and not asked.has_cuda:
            raise conda.Unsolvable
        program(folder / "bin/llama-server")

    asked = Channel()
    monkeypatch.setattr(conda, "fill", fill)
    monkeypatch.setattr(llamacpp, "cuda_version", lambda: None)
    return asked


def test_the_order_is_named_then_path_then_native_then_conda_forge(channel, program):
    assert llamacpp.find(None) is None
    ready_made = llamacpp.ensure(None, Progress())
    assert llamacpp.find(None) == ready_made

    built = environment.make(native.NAME, [], lambda f: program(f / "bin/llama-server"), Progress())
    assert llamacpp.find(None) == built / "bin/llama-server"

    on_path, named = program("bin/llama-server"), program("mine")
    assert llamacpp.find(None) == on_path
    assert llamacpp.find(str(named)) == named
    assert llamacpp.is_ready_made(ready_made)
    assert not llamacpp.is_ready_made(on_path)
    assert f"{on_path} comes before it" in llamacpp.install(Progress())


def test_nothing_is_installed_in_place_of_an_executable_that_is_missing(channel):
    with pytest.raises(Unavailable, match="/no/llama-server is not a program"):
        llamacpp.ensure("/no/llama-server", Progress())
    assert channel == []


def test_a_gpu_that_arrives_later_gets_a_cuda_build(channel, monkeypatch):
    for_cpu = llamacpp.ensure(None, Progress())
    monkeypatch.setattr(llamacpp, "cuda_version", lambda: (12, 8))
    llamacpp.install(Progress())
    assert ["cuda" in spec for spec in channel] == [False, True]
    assert llamacpp.is_for_the_cpu_alone(for_cpu)
    assert not llamacpp.is_for_the_cpu_alone(llamacpp.find(None))


def test_a_driver_too_old_for_any_cuda_build_is_not_passed_over_in_silence(channel, monkeypatch):
    channel.has_cuda, progress = False, Recorder()
    monkeypatch.setattr(llamacpp, "cuda_version", lambda: (11, 4))
    assert llamacpp.ensure(None, progress).exists()
    assert "CUDA 11.4, so the GPU will go unused" in progress.lines[-1]


@pytest.mark.full
def test_conda_forges_build_installs_from_nothing_with_progress(cache):
    progress = Recorder()
    program = llamacpp.ensure(None, progress)
    assert b"--parallel" in subprocess.check_output([program, "--help"])
    assert "no llama-server on PATH" in progress.lines[0]
    step = progress.lines[-1]
    assert progress.counted[step] == progress.totals[step] > 0


@pytest.mark.full
def test_a_build_that_conda_forge_lacks_is_told_from_a_network_fault(cache):
    with pytest.raises(conda.Unsolvable, match="lacks the first llama"):
        conda.fill(cache, ["llama.cpp <1"], "the first llama", Progress())
