"""What a Python environment holds, and the newest release that an index offers for one."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from engines.errors import Unavailable
from engines.installs.index import uv
from engines.installs.tethered import CommandFailed

_SITE = "lib*/python3*/*-packages"


def version_in(prefix: Path, name: str) -> str | None:
    """Read from the package's metadata, since importing an engine takes many seconds."""
    record = next(prefix.glob(f"{_SITE}/{name}-*.dist-info"), None)
    return record.stem.removeprefix(f"{name}-") if record else None


def torch_cuda(prefix: Path) -> tuple[int, int] | None:
    """The CUDA that its torch was built for, if it was built for any."""
    file = next(prefix.glob(f"{_SITE}/torch/version.py"), None)
    found = file and re.search(r"^cuda\b.*= ['\"](\d+)\.(\d+)", file.read_text(), re.MULTILINE)
    return (int(found[1]), int(found[2])) if found else None


def numbers(version: str) -> tuple[int, ...]:
    """For comparing releases. A local part, such as +cu128, does not count."""
    return tuple(map(int, re.findall(r"\d+", version.partition("+")[0])))


def newest(
    name: str, requirements: Sequence[str], cuda: tuple[int, int], python: str | None = None
) -> str:
    """The newest release of `name` that suits the requirements, the Python and a driver's CUDA."""
    # torch depends on one of these from CUDA 13 on. A driver runs any CUDA of its major version.
    limits = [f"{runtime}<{cuda[0] + 1}" for runtime in ("cuda-toolkit", "nvidia-cuda-runtime")]
    interpreter = ("--python-version", python) if python else ("--python", sys.executable)
    with TemporaryDirectory() as folder:
        wanted, allowed, chosen = (Path(folder, file) for file in ("in", "limits", "out"))
        wanted.write_text("\n".join(requirements))
        allowed.write_text("\n".join(limits))
        try:
            # Without --refresh, uv would go by a listing that it fetched earlier.
            options = ("--refresh-package", name, "--constraint", allowed, "--output-file", chosen)
            uv("pip", "compile", "--quiet", *interpreter, *options, wanted)
        except CommandFailed as error:
            raise Unavailable(f"Found no release of {name} for this machine:\n{error}") from error
        version: str = re.findall(rf"^{name}==([^\s+]+)", chosen.read_text(), re.MULTILINE)[0]
    return version
