"""Finds vLLM and tells which release it is, or installs its official wheel."""

import os
import shutil
import sys
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Self

from engines import cards
from engines.cards import nvidia
from engines.command_line import fingerprint
from engines.errors import Unavailable
from engines.installs import environment, packages
from engines.installs.commands import CommandFailed, run, which
from engines.installs.environment import remove_superseded
from engines.installs.packages import numbers
from engines.progress import Progress

VERSION = "0.32.0"
OLDEST = "0.8.3"  # The oldest whose flags, metrics and errors the adapter was written for.
OLDEST_CARD = cards.TURING  # of the official wheel
NAME = "vllm"
_CUDA = (13, 0)  # what `VERSION`'s torch is built for
_COHERE_PARSERS = "cohere-melody>=0.14"  # vLLM's parsers for Cohere's models need it
_DRIVERS = {12: 525, 13: 580}  # the first release for each CUDA


def find(executable: str | None) -> Path | None:
    """The program that `executable` names, else Gearshift's install, else the one on PATH."""
    if not executable and (python := environment.installed(NAME)):
        return python.with_name("vllm")
    return which(executable or "vllm")


def install(progress: Progress, *, upgrade: bool = False) -> str:
    if sys.platform != "linux":
        raise Unavailable("vLLM's official wheel is for Linux and WSL2. Use llama.cpp here.")
    python, gpus = environment.installed(NAME), nvidia()
    if gpus and (best := gpus.capabilities[-1]) < OLDEST_CARD:
        raise Unavailable(cards.too_old(gpus.best_name, best, "vLLM", OLDEST_CARD))
    present = packages.version_in(python.parents[1], NAME) if python else None
    runs = python is not None and not _driver_warning(python.parents[1])
    if upgrade:
        wanted = [f"vllm>={OLDEST}", *requirements()[1:]]
        version = packages.newest(NAME, wanted, gpus.cuda if gpus else _CUDA)
        if present and runs and numbers(present) >= numbers(version):
            return f"vLLM {present} is already the newest release for this machine."
        remove_superseded(NAME)
    elif present and (numbers(present) > numbers(VERSION) or (runs and _driver_warning(None))):
        version = present
    else:
        version = VERSION
    # It is installed all the same: an image is often built on a machine other than its own.
    if version == VERSION and (warning := hardware_warning(None) or toolchain_warning()):
        progress.say(warning)
    if version != present:
        progress.say(f"vLLM {version}, with torch and CUDA, takes about 8 GB of disk.")
    python = environment.python_environment(
        NAME, requirements(version), progress, check="import vllm"
    )
    lack = _add_extras(python, progress)
    warning = hardware_warning(python.parents[1]) or toolchain_warning() or lack
    return f"vLLM {version} is installed: {python.with_name('vllm')}\n{warning or ''}".rstrip()


def _add_extras(python: Path, progress: Progress) -> str | None:
    """What its wheel leaves out, and most models do without. Returns a warning on failure."""
    from uv import find_uv_bin

    vllm = VllmInstall.at(python.with_name("vllm"))
    if numbers(vllm.version or "") < numbers(VERSION):
        return None
    # FlashInfer installs its kernels with whichever uv is on PATH.
    path = os.pathsep.join([str(Path(find_uv_bin()).parent), *os.get_exec_path()])
    steps: dict[str, Callable[[], str]] = {
        "Cohere's parsers": lambda: packages.uv(
            "pip", "install", "--python", python, _COHERE_PARSERS
        ),
        "FlashInfer's kernels": lambda: run(
            [vllm.program, "download-kernels"], env={**packages.installer_variables(), "PATH": path}
        ),
    }
    warnings = []
    for name, step in steps.items():
        try:
            with progress.step(f"Downloading {name}"):
                step()
        except CommandFailed as error:
            warnings.append(
                f"{name} could not be downloaded, and most models run without them. Run "
                f"`gearshift install vllm` to try again.\n{error}"
            )
    return "\n".join(warnings) or None


def requirements(version: str = VERSION) -> tuple[str, ...]:
    """To span nodes it needs Ray, and a cluster admits only its own version."""
    wheel = (f"vllm=={version}", "--only-binary=vllm")
    try:
        return (*wheel, f"ray=={metadata.version('ray')}")
    except metadata.PackageNotFoundError:
        return wheel


def is_official(program: Path) -> bool:
    python = environment.installed(NAME)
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


def hardware_warning(prefix: Path | None) -> str | None:
    """For the official wheel in this environment; with none, for the pinned release."""
    if nvidia() is None:
        return (
            "No working NVIDIA GPU was found, and vLLM's official wheel has no CPU kernels, so it "
            "cannot serve on this machine. Use llama.cpp, or name a build of vLLM for this "
            "hardware as the variant's `executable`."
        )
    return _driver_warning(prefix)


def _driver_warning(prefix: Path | None) -> str | None:
    major, gpus = ((prefix and packages.torch_cuda(prefix)) or _CUDA)[0], nvidia()
    if gpus is None or gpus.cuda[0] >= major:
        return None
    release = f" to release {_DRIVERS[major]} or later" if major in _DRIVERS else ""
    return (
        f"This vLLM needs CUDA {major}, and the driver goes up to {gpus.cuda[0]}.{gpus.cuda[1]}. "
        f"Update the driver{release}, or run `gearshift install vllm --upgrade` for the newest "
        "vLLM that it can run."
    )


@dataclass(frozen=True)
class VllmInstall:
    program: Path
    version: str | None
    """`None` for a program outside any Python environment, such as a wrapper script."""

    @classmethod
    def find(cls, executable: str | None) -> Self:
        program = find(executable)
        if program is None and executable:
            raise Unavailable(
                f"The `executable` {executable} is not a program. Correct it, or remove it and run "
                "`gearshift install vllm`."
            )
        if program is None:
            raise Unavailable(
                "vLLM is not installed. Run `gearshift install vllm`, or name your own `vllm` "
                "program as the variant's `executable`."
            )
        version = (release := cls.at(program)).version
        # A build from a checkout without tags calls itself 0.1.dev, however new it is.
        if version and "dev" not in version and numbers(version) < numbers(OLDEST):
            step = "remove `executable` and run" if executable else "run"
            raise Unavailable(
                f"{program} is vLLM {version}, which is too old: Gearshift needs {OLDEST} or "
                f"later. Upgrade it, or {step} `gearshift install vllm`."
            )
        return release

    @classmethod
    def at(cls, program: Path) -> Self:
        return cls(program, packages.version_in(program.resolve().parent.parent, NAME))

    @property
    def identity(self) -> str:
        return self.version or fingerprint(self.program)

    @property
    def prefix(self) -> Path:
        return self.program.resolve().parent.parent

    @property
    def oldest_card(self) -> cards.Capability:
        if is_official(self.program):
            return OLDEST_CARD
        torch = numbers(packages.version_in(self.prefix, "torch") or "")
        oldest = cards.oldest_for_torch(packages.torch_cuda(self.prefix), torch)
        # No release has had kernels for Pascal, but a build from source can be made to.
        is_release = self.version and "dev" not in self.version
        return max(oldest, cards.VOLTA) if is_release else oldest

    @property
    def can_use_flashinfer(self) -> bool:
        """Nothing is known of a program outside a Python environment, so it is trusted to."""
        toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
        nvcc = which("nvcc") or which(f"{toolkit}/bin/nvcc")
        compiled = packages.version_in(self.prefix, "flashinfer_jit_cache")
        return self.version is None or bool(compiled or nvcc)

    @property
    def is_cpu_build(self) -> bool:
        return "cpu" in (self.version or "")
