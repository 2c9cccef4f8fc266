"""The compilers and build tools for a native build: conda-forge's, or the user's own."""

import os
import platform
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from engines.errors import Unavailable
from engines.installs import conda, environment
from engines.llamacpp.builds import Build, GgmlBackend
from engines.progress import Progress

_CHOOSING = ("CC", "CXX", "CUDACXX", "CUDA_HOME")
# What a shell may hold for other builds, such as those of an active conda environment.
_STRAY = ("CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS", "CMAKE_TOOLCHAIN_FILE", "CUDAHOSTCXX")


@dataclass(frozen=True)
class Toolchain:
    cmake: Path
    ninja: Path
    options: list[str]
    """For CMake."""
    env: dict[str, str]


def user_has_chosen() -> bool:
    """On a Mac only Apple's compiler has the SDK."""
    return sys.platform != "linux" or any(map(os.environ.get, _CHOOSING))


def packages(build: Build) -> list[str]:
    """An older nvcc accepts only an older gcc, and its package says which."""
    system = "linux-64" if platform.machine() == "x86_64" else f"linux-{platform.machine()}"
    specs = [f"gxx_{system} >=12,<15", "cmake >=3.24", "ninja"]
    if build.cuda:
        major, minor = build.cuda
        specs += [f"cuda-version >={major},<={major}.{minor}", "cuda-nvcc", "libcublas-dev"]
        specs += ["cuda-cudart-dev", "cuda-driver-dev", "cuda-nvml-dev"]
    if GgmlBackend.VULKAN in build.backends:
        specs += ["libvulkan-headers", "libvulkan-loader", "shaderc", "spirv-headers"]
    return specs


def from_conda_forge(build: Build, folder: Path, progress: Progress) -> Toolchain:
    """Installed into the build's own folder, since the program links to its libraries."""
    conda.fill(folder, packages(build), "a compiler", progress)
    tools = folder / "bin"
    gcc, gxx = (tools / f"{platform.machine()}-conda-linux-gnu-{name}" for name in ("gcc", "g++"))
    options = [f"-DCMAKE_C_COMPILER={gcc}", f"-DCMAKE_CXX_COMPILER={gxx}"]
    options += [f"-DCMAKE_PREFIX_PATH={folder}", f"-DCMAKE_INSTALL_RPATH={folder / 'lib'}"]
    if build.cuda:
        options += [f"-DCMAKE_CUDA_COMPILER={tools / 'nvcc'}", f"-DCMAKE_CUDA_HOST_COMPILER={gxx}"]
    env = dict.fromkeys(_STRAY, "") | {"CC": str(gcc), "CXX": str(gxx)}
    env["PATH"] = os.pathsep.join([str(tools), *os.get_exec_path()])
    return Toolchain(tools / "cmake", tools / "ninja", options, env)


def users_own(build: Build, progress: Progress) -> Toolchain:
    options = [f"-DCMAKE_CUDA_COMPILER={_nvcc()}"] if build.cuda else []
    if not (os.environ.get("CXX") or any(map(shutil.which, ("c++", "g++", "clang++")))):
        raise Unavailable(
            "This build needs a C++ compiler. Install one with `sudo apt install "
            "build-essential`, `sudo dnf install gcc-c++` or `xcode-select --install`."
        )
    cmake, ninja = shutil.which("cmake"), shutil.which("ninja")
    if cmake and ninja:
        return Toolchain(Path(cmake), Path(ninja), options, {})
    python = environment.python_environment("build-tools", ["cmake>=3.21", "ninja"], progress)
    return Toolchain(python.with_name("cmake"), python.with_name("ninja"), options, {})


def _nvcc() -> str:
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda")
    nvcc = shutil.which(os.environ.get("CUDACXX") or "nvcc") or shutil.which(toolkit / "bin/nvcc")
    if nvcc is None:
        raise Unavailable(
            "This machine has an NVIDIA GPU but no CUDA toolkit, so a build with your compiler "
            "would leave the GPU unused. Put `nvcc` on PATH, or unset "
            f"{', '.join(_CHOOSING)} and Gearshift fetches a toolkit."
        )
    return nvcc
