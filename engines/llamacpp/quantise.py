"""Makes a 16-bit GGUF smaller, with llama.cpp's own llama-quantize."""

import os
from pathlib import Path

from engines.errors import Unavailable
from engines.installs.commands import run, which
from engines.llamacpp import builds, install
from engines.progress import Progress

_PROGRAM = "llama-quantize"


def quantiser(architecture: str, progress: Progress) -> Path:
    """The user's own, or else conda-forge's, installed if need be. A tuned build has none."""
    own = which(_PROGRAM)
    if own and not builds.lacks(own, architecture):
        return own
    program = install.ready_made(builds.Machine.detect(), progress) / "bin" / _PROGRAM
    if builds.lacks(program, architecture):
        raise Unavailable(
            f"The {_PROGRAM} that is installed does not know the architecture `{architecture}`. "
            "Run `gearshift install llamacpp --upgrade`, or use a GGUF that is ready made."
        )
    return program


def quantise(
    program: Path, whole: Path, target: Path, precision: str, size_bytes: int, progress: Progress
) -> None:
    """`target` appears only when it is whole. Raises `CommandFailed`."""
    partial = target.with_suffix(".partial")
    counted_bytes = 0
    with progress.step(f"Quantising to {precision}", size_bytes) as advance:

        def follow(line: str) -> bool:
            nonlocal counted_bytes
            written_bytes = partial.stat().st_size if partial.exists() else 0
            advance(written_bytes - counted_bytes)
            counted_bytes = written_bytes
            return line.startswith(("[", "llama_model_loader:"))

        run([program, whole, partial, precision], consume=follow)
    with partial.open("rb") as file:
        os.fsync(file.fileno())
    partial.replace(target)
