"""Finds vLLM, or installs its official wheel."""

import shutil
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

from engines.errors import Unavailable
from engines.installs import environment
from engines.installs.gpu import cuda_version
from engines.installs.programs import which
from engines.progress import Progress

VERSION = "0.32.0"
REQUIREMENTS = (f"vllm=={VERSION}", "--only-binary=vllm")
_CUDA = (13, 0)  # what that release's torch is built for
_NAME = "vllm"


def find(executable: str | None) -> Path | None:
    """The one that was named; else the one that Gearshift installed, or the one on PATH."""
    if not executable and (python := environment.installed(_NAME)):
        return python.with_name("vllm")
    return which(executable or "vllm")


def install(progress: Progress) -> str:
    if sys.platform != "linux":
        raise Unavailable("vLLM's official wheel is for Linux and WSL2. Use llama.cpp here.")
    # It is installed all the same: an image is often built on a machine other than its own.
    if warning := hardware_warning() or toolchain_warning():
        progress.say(warning)
    if not environment.installed(_NAME):
        progress.say(f"vLLM {VERSION}, with torch and CUDA, takes about 8 GB of disk.")
    python = environment.python_environment(_NAME, requirements(), progress, check="import vllm")
    return f"vLLM {VERSION} is installed: {python.with_name('vllm')}\n{warning or ''}".rstrip()


def requirements() -> tuple[str, ...]:
    """To span nodes it needs Ray, and a cluster admits only its own version."""
    try:
        return (*REQUIREMENTS, f"ray=={metadata.version('ray')}")
    except metadata.PackageNotFoundError:
        return REQUIREMENTS


def is_official(program: Path) -> bool:
    python = environment.installed(_NAME)
    return python is not None and program == python.with_name("vllm")


def toolchain_warning() -> str | None:
    """Triton compiles a small Python extension when vLLM first uses a GPU."""
    compiler = shutil.which("gcc") or shutil.which("clang")
    if compiler and Path(sysconfig.get_path("include"), "Python.h").exists():
        return None
    return (
        "vLLM needs a C compiler and Python's headers to start on a GPU. On Debian or Ubuntu: "
        "`sudo apt-get install gcc python3-dev`."
    )


def hardware_warning() -> str | None:
    cuda = cuda_version()
    if cuda is None:
        return (
            "No working NVIDIA GPU was found, and vLLM's official wheel has no CPU kernels, so it "
            "cannot serve on this machine. Use llama.cpp, or name a build of vLLM for this "
            "hardware as the variant's `executable`."
        )
    if cuda < _CUDA:
        return (
            f"vLLM {VERSION} needs CUDA {_CUDA[0]}, and this driver goes up to "
            f"{cuda[0]}.{cuda[1]}. Update it to release 580 or later."
        )
    return None
