"""Finds the CUDA toolkit, and makes up what it lacks from NVIDIA's wheels."""

import ctypes
import os
import re
import shutil
import subprocess
from importlib.metadata import distribution
from pathlib import Path

from gpu_kit.results import Result, StageFailed
from gpu_kit.workspace import Workspace

_HEADERS = ("cublas_v2.h", "cusparse.h", "cusolverDn.h", "curand_kernel.h", "nvml.h")
_LIBRARIES = ("cudart", "cublas", "cublasLt")
_DRIVER = "libcuda.so.1"
_CUDA_ERROR_STUB_LIBRARY = 34


def program(name: str) -> str:
    if found := shutil.which(name):
        return found
    raise StageFailed(f"The kit needs {name}, and it is not on PATH.")


def home() -> Path:
    """nvcc is asked, since the one on PATH may be a script that stands outside the toolkit."""
    command = [program("nvcc"), "--dryrun", "-E", "-x", "cu", os.devnull]
    steps = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return Path(re.findall(r"#\$ TOP=(.*)", steps)[0]).resolve()


def complete(workspace: Workspace, result: Result) -> None:
    tools = (_version(name) for name in ("nvcc", "g++", "cmake", "ninja"))
    result.note(f"{', '.join(tools)}.")
    root, include, lib = home(), workspace.cuda / "include", workspace.cuda / "lib"
    wheels = Path(str(distribution("torch").locate_file("nvidia")))
    carried = workspace.root / "headers"
    for wheel in (workspace.kit / "wheels" / "headers").glob("*.whl"):
        shutil.unpack_archive(wheel, carried, "zip")
    for header in [*wheels.glob("cu[0-9]*/include/*.h"), *carried.rglob("*.h")]:
        if not (root / "include" / header.name).exists():
            _link(include / header.name, header)
    for name in _HEADERS:
        if not any((folder / name).exists() for folder in (root / "include", include)):
            raise StageFailed(f"Neither the toolkit in {root} nor NVIDIA's wheels have {name}.")

    lacking = [name for name in _LIBRARIES if not any(root.glob(f"lib*/lib{name}.so"))]
    for name in lacking:
        if (library := next(wheels.glob(f"cu[0-9]*/lib/lib{name}.so.*"), None)) is None:
            raise StageFailed(f"Neither the toolkit in {root} nor torch's wheels have lib{name}.")
        _link(lib / library.name, library)
        _link(lib / f"lib{name}.so", library)
    if lacking:
        result.note(f"The toolkit lacks {' and '.join(lacking)}, so torch's are used.")

    if workspace.rehearsing:
        _make_stub_driver(root / "include" / "cuda.h", lib / _DRIVER)
        result.stand_in(f"{_DRIVER} is a stub: programs link to it, and find no GPU.")
    _link(lib / "libcuda.so", lib / _DRIVER if workspace.rehearsing else _driver())


def _version(name: str) -> str:
    text = subprocess.check_output([program(name), "--version"], text=True)
    return f"{name} {re.findall(r'[0-9]+[.][0-9]+[.][0-9]+', text)[0]}"


def _link(link: Path, target: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(target)


def _driver() -> Path:
    """Wherever the loader finds it. A container often has it without the name that links."""
    try:
        ctypes.CDLL(_DRIVER)
    except OSError as error:
        raise StageFailed(f"There is no NVIDIA driver: {error}. Check nvidia-smi.") from error
    return Path(re.findall(r"/\S*/libcuda\.so\S*", Path("/proc/self/maps").read_text())[0])


def _make_stub_driver(header: Path, target: Path) -> None:
    """Like the stub in a full toolkit: every function exists, and returns an error."""
    if target.exists():
        return
    declarations = subprocess.check_output([program("gcc"), "-E", header], text=True)
    names = sorted(set(re.findall(r"^CUresult\s+(cu\w+)\s*\(", declarations, re.MULTILINE)))
    code = "".join(f"int {name}(void) {{ return {_CUDA_ERROR_STUB_LIBRARY}; }}\n" for name in names)
    target.parent.mkdir(parents=True, exist_ok=True)
    flags = ["-shared", "-fPIC", f"-Wl,-soname,{_DRIVER}", "-x", "c", "-", "-o", str(target)]
    subprocess.run([program("gcc"), *flags], input=code, text=True, check=True)
