"""Compiles llama-server for this machine's own processor and GPU."""

import os
import re
import shutil
from pathlib import Path

import psutil

from engines.errors import Unavailable
from engines.folders import cache_dir
from engines.installs import environment, source
from engines.installs.gpu import cuda_version
from engines.installs.tethered import CommandFailed, run
from engines.progress import Progress

NAME = "llamacpp-native"

# One static program, with nothing that the build would have to download.
_OPTIONS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DBUILD_SHARED_LIBS=OFF",
    "-DGGML_NATIVE=ON",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
    "-DLLAMA_BUILD_APP=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_ALL_WARNINGS=OFF",
)
# The largest of llama.cpp's files take a compiler between 1 and 2 GiB.
_JOB_BYTES = 2 << 30
_NINJA_STATUS = re.compile(r"\[(\d+)/(\d+)\] ")


def build(progress: Progress) -> Path:
    """Return the folder that holds `bin/llama-server`."""
    options = [*_OPTIONS, *_gpu_options()]
    recipe = [source.VERSION, *options]

    def fill(folder: Path) -> None:
        # Kept until the build succeeds, so that another try compiles only what is left.
        objects = cache_dir() / "builds" / folder.name
        _require_compiler()
        cmake, ninja = _build_tools(progress)
        tree = source.llamacpp_source(progress)
        try:
            with progress.step("Configuring the build"):
                generator = ["-G", "Ninja", f"-DCMAKE_MAKE_PROGRAM={ninja}"]
                run([cmake, "-S", tree, "-B", objects, *generator, *options])
            _compile(ninja, objects, progress)
            run([objects / "bin" / "llama-server", "--version"])
        except CommandFailed as error:
            raise Unavailable(
                f"The build failed. Mend the cause and run the command again to resume it, or "
                f"delete {objects} to begin afresh:\n{error}"
            ) from error
        (folder / "bin").mkdir()
        shutil.copy2(objects / "bin" / "llama-server", folder / "bin")
        shutil.rmtree(objects)

    return environment.make(NAME, recipe, fill, progress)


def _gpu_options() -> list[str]:
    """Metal needs no option: llama.cpp turns it on by itself on a Mac."""
    if cuda_version() is None:
        return []
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda")
    nvcc = shutil.which(os.environ.get("CUDACXX") or "nvcc") or shutil.which(toolkit / "bin/nvcc")
    if nvcc is None:
        raise Unavailable(
            "This machine has an NVIDIA GPU but no CUDA toolkit, so a native build would leave the "
            "GPU unused. Install the toolkit and put `nvcc` on PATH, or run `gearshift install "
            "llamacpp` for a CUDA build that is ready made."
        )
    return ["-DGGML_CUDA=ON", f"-DCMAKE_CUDA_COMPILER={nvcc}"]


def _require_compiler() -> None:
    if not (os.environ.get("CXX") or any(map(shutil.which, ("c++", "g++", "clang++")))):
        raise Unavailable(
            "A native build needs a C++ compiler. Install one with `sudo apt install "
            "build-essential`, `sudo dnf install gcc-c++` or `xcode-select --install`."
        )


def _build_tools(progress: Progress) -> tuple[Path, Path]:
    cmake, ninja = shutil.which("cmake"), shutil.which("ninja")
    if cmake and ninja:
        return Path(cmake), Path(ninja)
    python = environment.python_environment("build-tools", ["cmake>=3.21", "ninja"], progress)
    return python.with_name("cmake"), python.with_name("ninja")


def _compile(ninja: Path, objects: Path, progress: Progress) -> None:
    jobs = max(1, min(os.cpu_count() or 1, psutil.virtual_memory().available // _JOB_BYTES))
    tenths = 0

    def follow(line: str) -> bool:
        nonlocal tenths
        if status := _NINJA_STATUS.match(line):
            done, total = map(int, status.groups())
            if done * 10 // total > tenths:
                tenths = done * 10 // total
                progress.say(f"Compiled {done} of {total} files")
        return status is not None

    with progress.step(f"Compiling llama-server, {jobs} files at a time (about 20 CPU minutes)"):
        command: list[str | Path] = [ninja, "-C", objects, f"-j{jobs}", "llama-server"]
        run(command, env={"NINJA_STATUS": "[%f/%t] "}, consume=follow)
