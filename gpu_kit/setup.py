"""The first stage: two Python environments, llama.cpp's source, and a whole CUDA toolkit."""

import os
import platform
import shutil
import site
import socket
import subprocess
import sys
import tarfile
import venv
from importlib.metadata import distribution, version
from pathlib import Path

from gpu_kit import toolkit
from gpu_kit.results import Result
from gpu_kit.workspace import Workspace

_STAND_IN_CARD = """
import sys
from tests.support.nvml import StandInCards
StandInCards(sys.argv[1], [80 * 2**30], cuda=13000, capability=90)
"""


def run(workspace: Workspace, result: Result) -> None:
    packages = ("torch", "triton", "transformers", "tokenizers", "numpy")
    result.note(f"Python {platform.python_version()}, {len(os.sched_getaffinity(0))} cores.")
    result.note(", ".join(f"{name} {version(name)}" for name in packages) + ".")
    result.note(f"Network interfaces: {', '.join(name for _, name in socket.if_nameindex())}.")

    # The gateway has its own pins, and borrows only numpy and Pillow, which are large.
    borrowed = _environment(workspace, "gateway")
    for package, module in (("numpy", "numpy"), ("pillow", "PIL")):
        for name in (module, f"{package}.libs"):
            (borrowed / name).unlink(missing_ok=True)
            (borrowed / name).symlink_to(str(distribution(package).locate_file(name)))
    # The engines and converters see all the machine's packages, torch among them.
    (_environment(workspace, "engines") / "machine.pth").write_text(
        "".join(f"{folder}\n" for folder in site.getsitepackages())
    )

    if not workspace.llamacpp_source.exists():
        draft = workspace.root / "unpacking"
        shutil.rmtree(draft, ignore_errors=True)
        with tarfile.open(workspace.kit / "llama.cpp.tar.xz") as archive:
            archive.extractall(draft, filter="data")
        workspace.llamacpp_source.parent.mkdir(parents=True, exist_ok=True)
        draft.rename(workspace.llamacpp_source)

    toolkit.complete(workspace, result)
    if workspace.rehearsing:
        python = workspace.python("gateway")
        subprocess.run([python, "-c", _STAND_IN_CARD, workspace.card], check=True)


def site_packages(workspace: Workspace, environment: str) -> Path:
    return next((workspace.root / environment).glob("lib/python*/site-packages"))


def _environment(workspace: Workspace, name: str) -> Path:
    """Install the wheels that were carried for it, and return its site-packages."""
    venv.create(workspace.root / name, symlinks=True)
    wheels = sorted((workspace.kit / "wheels" / name).glob("*.whl"))
    own = [wheel for wheel in wheels if wheel.name.startswith("gearshift-")]
    pip = [sys.executable, "-m", "pip", "--isolated", "--python", str(workspace.python(name))]
    pip += ["install", "--quiet", "--no-index", "--no-deps", "--no-compile"]
    # Installing ExLlama again would touch its sources, and so have them compiled again.
    subprocess.run([*pip, *(wheel for wheel in wheels if wheel not in own)], check=True)
    if own:
        subprocess.run([*pip, "--force-reinstall", *own], check=True)
    return site_packages(workspace, name)
