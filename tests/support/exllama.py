"""The pinned ExLlama packages, in an environment where they run without a GPU."""

import subprocess
import sys
from functools import cache
from pathlib import Path

from engines.atomic import make_once
from engines.exllama.install import V2, V3
from engines.progress import Progress
from engines.weights.base import fingerprint
from tests.support import DEV_CACHE

NO_GPU = Path(__file__).with_name("no_gpu")

# All as `gearshift install` pins it, but for torch, whose build need not match any extension here.
# A CUDA build of torch would have brought Triton, which V3 imports.
_REQUIREMENTS = ["torch==2.13.0", "triton"] + [
    requirement
    for release in (V2, V3)
    for requirement in release.requirements(native=True)
    if not requirement.startswith("torch")
]


@cache
def exllama_python() -> Path:
    folder = DEV_CACHE / "exllama" / fingerprint(_REQUIREMENTS)
    python = folder / "bin" / "python"

    def fill():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *_REQUIREMENTS], check=True)
        # The stand-in plays flash-attn too, and a probe looks only for its record.
        record = next(folder.glob("lib/*/site-packages")) / "flash_attn-0.dist-info"
        record.mkdir()
        (record / "METADATA").write_text("Name: flash-attn\nVersion: 0\n")

    make_once(folder, fill, Progress())
    return python


def exllama_variant(engine: str, weights: Path, *, env=None, **overrides) -> dict:
    return {
        "engine": engine,
        "weights": str(weights),
        "executable": str(exllama_python()),
        "env": {"PYTHONPATH": str(NO_GPU), **(env or {})},
        **overrides,
    }
