"""`make gpu-kit-rehearsal`: runs the packed kit without a GPU, as the GPU machine would run it.

It gets a Python with only the packages in machine.txt, an empty home folder, and a network
namespace with nothing but loopback. Arguments go to the kit's `run`.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from uv import find_uv_bin

from gpu_kit.pack import KEPT, KIT, PYTHON
from gpu_kit.workspace import Mode

_OFFLINE = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
]


def main(args: list[str]) -> None:
    mode = Mode.QUICK if "--quick" in args else Mode.REHEARSAL
    if (nvcc := shutil.which("nvcc")) is None:
        sys.exit("The rehearsal compiles CUDA code. Put the nvcc of CUDA 13 on PATH.")
    work = KEPT / mode
    (work / "home").mkdir(parents=True, exist_ok=True)
    folders = [_machine() / "bin", Path(nvcc).parent, "/usr/bin", "/bin", "/usr/sbin", "/sbin"]
    env = {"PATH": os.pathsep.join(map(str, folders)), "HOME": str(work / "home")}
    run = [str(KIT / "run"), f"--mode={mode}", f"--work={work}", "--budget=inf"]
    os.execvpe(_OFFLINE[0], [*_OFFLINE, *run, *(arg for arg in args if arg != "--quick")], env)


def _machine() -> Path:
    """Packages come without their dependencies, so that one that the machine lacks is missed."""
    folder, uv = KEPT / "machine", find_uv_bin()
    if not folder.exists():
        subprocess.run([uv, "-q", "venv", "--no-project", "--python", PYTHON, folder], check=True)
    packages = Path(__file__).with_name("machine.txt")
    subprocess.run([uv, "-q", "pip", "sync", "--python", folder, packages], check=True)
    return folder


if __name__ == "__main__":
    main(sys.argv[1:])
