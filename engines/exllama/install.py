"""Finds ExLlamaV2 or V3, or installs it beside the torch that its extension was built for."""

import json
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from engines import cards, worker
from engines.cards import Nvidia, cuda_version, nvidia
from engines.errors import Unavailable
from engines.installs import environment, packages
from engines.installs.commands import which
from engines.installs.environment import remove_superseded
from engines.installs.packages import numbers
from engines.progress import Progress

_CUDA = (12, 8)  # of the prebuilt wheels, and of the usual builds of the torch versions below
_PROBE_SECONDS = 60
_USUAL_CUDA_FOLDER = "/usr/local/cuda/bin"
# Prints each package's version without importing it, which for torch takes seconds.
_PROBE = """
import importlib.metadata, json, sys
found = {"python": "%d.%d" % sys.version_info[:2]}
for name in sys.argv[1:]:
    try:
        found[name] = importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        pass
print(json.dumps(found))
"""
# Triton compiles a small Python extension when it first uses a GPU. This tries the same compiler.
_COMPILES = """
import os, shutil, subprocess, sys, sysconfig
compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang") or "cc"
flags = ["-E", "-I", sysconfig.get_path("include"), "-x", "c", "-"]
subprocess.run([compiler, *flags], input=b"#include <Python.h>", check=True)
"""
# Importing the library loads its extension, or compiles it with the environment's own ninja.
_CHECK = """
import os, sys
os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ.get("PATH", "")
import torch
if not torch.cuda.is_available():
    sys.exit(f"torch {{torch.__version__}} finds no GPU.")
import {modules}
"""


@dataclass(frozen=True, kw_only=True)
class Release:
    """A prebuilt extension loads only in the Python and torch that it was built for."""

    name: str
    version: str
    python: str
    torch: str
    tokenizers: str
    flash_attention: str | None = None
    uses_triton: bool = False
    oldest_prebuilt: cards.Capability
    """The oldest card that its wheels have kernels for."""
    oldest_compiled: cards.Capability
    """The oldest that its source supports."""

    @property
    def companions(self) -> list[str]:
        # ExLlamaV2 imports tokenizers, and both import setuptools, without declaring them.
        return [f"tokenizers{self.tokenizers}", "setuptools", *worker.REQUIREMENTS]

    @property
    def check(self) -> str:
        return _CHECK.format(modules=", ".join([self.name, *_names(self.companions)]))

    def oldest_card(self, *, native: bool) -> cards.Capability:
        """The oldest card that Gearshift's own install runs on."""
        own = self.oldest_compiled if native else self.oldest_prebuilt
        return max(own, cards.oldest_for_torch(_CUDA, numbers(self.torch)))

    def requirements(self, *, native: bool) -> list[str]:
        built = [f"{self.name}=={self.version}"] if native else self._wheels()
        return [f"torch=={self.torch}", *built, *self.companions]

    def _wheels(self) -> list[str]:
        python = "cp" + self.python.replace(".", "")
        ending = f"{python}-{python}-linux_x86_64.whl"
        wheels = [
            f"https://github.com/turboderp-org/{self.name}/releases/download/v{self.version}/"
            f"{self.name}-{self.version}+cu{_CUDA[0]}{_CUDA[1]}.torch{self.torch}-{ending}"
        ]
        if flash := self.flash_attention:
            build = f"cu{_CUDA[0]}torch{self.torch.rpartition('.')[0]}cxx11abiTRUE"
            wheels.append(
                f"https://github.com/Dao-AILab/flash-attention/releases/download/v{flash}/"
                f"flash_attn-{flash}+{build}-{ending}"
            )
        return wheels


V2 = Release(
    name="exllamav2",
    version="0.3.2",
    python="3.11",
    torch="2.8.0",
    tokenizers=">=0.21,<1",
    flash_attention="2.8.3",
    oldest_prebuilt=cards.PASCAL,
    oldest_compiled=cards.PASCAL,
)
V3 = Release(
    name="exllamav3",
    version="1.6.5",
    python="3.12",
    torch="2.10.0",
    tokenizers=">=0.21.1,<1",
    uses_triton=True,
    oldest_prebuilt=cards.AMPERE,
    oldest_compiled=cards.TURING,
)


def find(release: Release, executable: str | None) -> Path:
    """The Python that was named, else the one that Gearshift installed. Raises `Unavailable`."""
    if executable:
        if found := which(executable):
            return found
        raise Unavailable(
            f"`executable` should be a Python that has {release.name}, but {executable} cannot "
            f"be run. Correct it, or remove it and run `gearshift install {release.name}`."
        )
    if python := environment.installed(release.name):
        return python
    needs = "" if cuda_version() else " on a machine with an NVIDIA GPU; none was found here"
    raise Unavailable(
        f"{release.name} is not installed. Run `gearshift install {release.name}`{needs}."
    )


def versions(release: Release, python: Path, env: Mapping[str, str]) -> dict[str, str]:
    """The versions of Python and the packages needed. Raises `Unavailable` if any is missing."""
    needed = [release.name, "torch", *release.companions]
    command = [str(python), "-c", _PROBE, *_names(needed), "flash-attn", "triton"]
    try:
        output = subprocess.run(
            command, env=env, cwd="/", capture_output=True, timeout=_PROBE_SECONDS, check=True
        )
        found: dict[str, str] = json.loads(output.stdout.splitlines()[-1])
    except (OSError, ValueError, IndexError, subprocess.SubprocessError):
        raise Unavailable(
            f"{python} does not run as a Python. `executable` should name the interpreter of the "
            f"environment that has {release.name}."
        ) from None
    remedy = f"or remove `executable` and run `gearshift install {release.name}`"
    for name, least in (("python", "3.11"), (release.name, release.version)):
        if name in found and numbers(found[name]) < numbers(least):
            raise Unavailable(
                f"{python} has {name} {found[name]}, and {least} or later is needed. "
                f"Upgrade it, {remedy}."
            )
    if missing := [r for r, name in zip(needed, _names(needed), strict=True) if name not in found]:
        raise Unavailable(f"{python} lacks {', '.join(missing)}. Install that there, {remedy}.")
    if release.uses_triton and "triton" in found:
        _require_compiler(release, python, env)
    return found


def oldest_card(release: Release, python: Path, found: Mapping[str, str]) -> cards.Capability:
    """The oldest card that an environment runs on, given its `versions`."""
    torch = cards.oldest_for_torch(packages.torch_cuda(python.parents[1]), numbers(found["torch"]))
    prebuilt = _is_prebuilt(found[release.name])
    return max(torch, release.oldest_prebuilt if prebuilt else release.oldest_compiled)


def install(
    release: Release, progress: Progress, *, native: bool = False, upgrade: bool = False
) -> str:
    """With `native`, the extension is compiled here in place of being downloaded."""
    name, python = release.name, environment.installed(release.name)
    present = packages.version_in(python.parents[1], name) if python else None
    native |= upgrade and present is not None and not _is_prebuilt(present)
    gpus = _suitable_gpus(release, native=native)
    if gpus.capabilities[-1] < cards.AMPERE:
        release = replace(release, flash_attention=None)
    known = [release.version, *([present.partition("+")[0]] if present else [])]
    if upgrade:
        wanted = [name, f"torch=={release.torch}", *release.companions]
        known.append(packages.newest(name, wanted, gpus.cuda, release.python))
    release = replace(release, version=max(known, key=numbers))
    if upgrade and present:
        if numbers(present) == numbers(release.version) and native != _is_prebuilt(present):
            return f"{name} {release.version} is already the newest release for this machine."
        remove_superseded(name)
    if native:
        _require_nvcc()
        progress.say("Checking will compile the extension with nvcc, which takes many minutes.")

    def require_compiler(python: Path) -> None:
        if native or release.uses_triton:
            _require_compiler(release, python, os.environ)

    try:
        python = environment.python_environment(
            name,
            release.requirements(native=native),
            progress,
            check=release.check,
            python=release.python,
            require=require_compiler,
        )
    except Unavailable as error:
        if native or not upgrade:
            raise
        raise Unavailable(
            f"{error}\nIf {release.version} has no wheel for torch {release.torch}, add --native."
        ) from error
    return f"{name} {release.version} with torch {release.torch}, in {python.parents[1]}"


def _suitable_gpus(release: Release, *, native: bool) -> Nvidia:
    """Raises `Unavailable` unless this machine has a card that the install could run on."""
    own = "For an install of your own, such as one for ROCm, set the variant's `executable`."
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise Unavailable(f"{release.name} can be installed on x86-64 Linux only. {own}")
    if (gpus := nvidia()) is None:
        raise Unavailable(
            f"{release.name} needs an NVIDIA GPU, and none was found. Check that nvidia-smi lists "
            f"one; llamacpp runs without. {own}"
        )
    best = gpus.capabilities[-1]
    if best < (least := release.oldest_card(native=native)):
        compiles = best >= release.oldest_card(native=True)
        hint = " Or add --native, which compiles it for that card." if compiles else ""
        raise Unavailable(cards.too_old(gpus.best_name, best, release.name, least) + hint)
    if gpus.cuda[0] < _CUDA[0]:
        raise Unavailable(
            f"{release.name} needs a driver for CUDA {_CUDA[0]}, and this one is for "
            f"{gpus.cuda[0]}.{gpus.cuda[1]}. Update the NVIDIA driver."
        )
    return gpus


def _require_compiler(release: Release, python: Path, env: Mapping[str, str]) -> None:
    command = [str(python), "-I", "-c", _COMPILES]
    if subprocess.run(command, env=env, cwd="/", capture_output=True, check=False).returncode:
        raise Unavailable(
            f"{release.name} needs a C compiler, and the headers (Python.h) of {python.resolve()}. "
            "On Debian or Ubuntu: `sudo apt-get install build-essential python3-dev`."
        )


def _require_nvcc() -> None:
    """It is looked for where torch will look."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    places = [f"{home}/bin"] if home else [*os.get_exec_path(), _USUAL_CUDA_FOLDER]
    if not shutil.which("nvcc", path=os.pathsep.join(places)):
        raise Unavailable(
            f"--native compiles with nvcc, which is not in {places[0] if home else 'PATH'}. "
            f"Install the CUDA {_CUDA[0]} toolkit, or set CUDA_HOME to its folder."
        )


def _is_prebuilt(version: str) -> bool:
    return "+cu" in version


def _names(requirements: list[str]) -> list[str]:
    return [re.split(r"[<>=]", requirement)[0] for requirement in requirements]
