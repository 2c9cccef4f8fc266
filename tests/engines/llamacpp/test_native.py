"""With real cmake, ninja and a compiler, on a tiny tree in place of llama.cpp's."""

import os
import shutil
import subprocess

import pytest

from engines.cards import Nvidia
from engines.errors import Unavailable
from engines.installs import environment
from engines.llamacpp import install as llamacpp
from engines.llamacpp import native
from engines.llamacpp.builds import READY_MADE, Machine
from engines.progress import Progress
from tests.support import real
from tests.support.progress import Recorder

PATH = os.environ["PATH"]
PROJECT = """
cmake_minimum_required(VERSION 3.14)
project(tiny CXX)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
add_executable(llama-server core.cpp main.cpp)
add_executable(llama-cli never.cpp)
"""


@pytest.fixture
def tree(tmp_path, cache, monkeypatch):
    folder = tmp_path / "tree"
    folder.mkdir()
    (folder / "CMakeLists.txt").write_text(PROJECT)
    (folder / "core.cpp").write_text("int core() { return 0; }")
    (folder / "main.cpp").write_text("int core(); int main() { return core(); }")
    (folder / "never.cpp").write_text("#error only the server is wanted")
    monkeypatch.setattr(native.source, "llamacpp_source", lambda _: folder)
    monkeypatch.setattr(Machine, "detect", lambda: Machine())
    return folder


@pytest.mark.full
def test_a_failed_build_gives_the_compilers_words_and_later_resumes(tree, cache, monkeypatch):
    monkeypatch.setenv("PATH", PATH)
    sound = (tree / "main.cpp").read_text()
    (tree / "main.cpp").write_text("#error out of petrol")
    with pytest.raises(Unavailable, match="out of petrol"):
        native.build(Progress(), own_compilers=True)
    assert not list(cache.glob("engines/llamacpp-native/*/bin"))

    (tree / "main.cpp").write_text(sound)
    progress = Recorder()
    assert (native.build(progress, own_compilers=True) / "bin" / "llama-server").exists()
    assert progress.lines[-1] == "Compiled 2 of 2 files"  # main.cpp and the link, not core.cpp
    assert not list((cache / "builds").iterdir())


@pytest.mark.full
def test_cmake_and_ninja_are_fetched_where_they_are_missing(tree, monkeypatch):
    monkeypatch.setenv("PATH", PATH)
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name: None if name == "ninja" else which(name))
    progress = Recorder()
    assert (native.build(progress, own_compilers=True) / "bin" / "llama-server").exists()
    assert "Installing build-tools" in progress.lines


def test_a_missing_compiler_is_explained_before_any_download(tree, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("CC", "cc")
    progress = Recorder()
    with pytest.raises(Unavailable, match="apt install build-essential"):
        llamacpp.install(progress, compiled=True)
    assert progress.lines == []


def test_a_gpu_is_never_left_unused_for_want_of_a_toolkit(tree, tmp_path, monkeypatch):
    monkeypatch.setattr(Machine, "detect", lambda: Machine(Nvidia((13, 0), ((8, 9),))))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.delenv("CUDACXX", raising=False)
    with pytest.raises(Unavailable, match="no CUDA toolkit"):
        native.build(Progress(), own_compilers=True)


def test_a_gpu_and_a_toolkit_make_a_cuda_build(tree, program, monkeypatch):
    monkeypatch.setattr(Machine, "detect", lambda: Machine(Nvidia((13, 0), ((8, 9),))))
    monkeypatch.delenv("CUDACXX", raising=False)
    nvcc, *_ = (program(f"bin/{name}") for name in ("nvcc", "c++", "ninja"))
    program("bin/cmake", 'echo "$@"; exit 1')
    with pytest.raises(Unavailable, match=f"-DCMAKE_CUDA_COMPILER={nvcc} .*-DGGML_CUDA=ON"):
        native.build(Progress(), own_compilers=True)


@pytest.mark.full
def test_no_compiler_of_the_users_is_needed(tree):
    folder = native.build(Progress())
    assert subprocess.call([folder / "bin" / "llama-server"]) == 0


@pytest.mark.full
def test_a_build_that_loses_the_gpu_is_not_kept(tree, program, monkeypatch):
    def fill(folder):
        program(folder / "bin/llama-server", "echo '  Vulkan0: A card (8192 MiB, 8000 MiB free)'")

    monkeypatch.setenv("PATH", PATH)
    monkeypatch.setattr(Machine, "detect", lambda: Machine(amd=True))
    present = environment.make(READY_MADE, [], fill, Progress())
    with pytest.raises(Unavailable, match="finds no GPU, and the present one does"):
        native.build(Progress(), own_compilers=True)
    assert llamacpp.folders() == [present]


@pytest.mark.full
@pytest.mark.timeout(7200)
def test_llamacpp_itself_builds():
    assert b"--parallel" in subprocess.check_output([real.native_llama_server(), "--help"])
