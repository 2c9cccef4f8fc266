"""Installs and runs llama.cpp's own converters."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TypeAlias

from engines.installs import conda, environment
from engines.installs.source import llamacpp_source
from engines.installs.tethered import run
from engines.progress import Progress

# conda-forge has torch for the CPU on every platform; the package index's is 3 GB with CUDA.
_PACKAGES = (
    "python=3.12",
    "pytorch-cpu>=2.6",
    "transformers>=4.57",
    "sentencepiece",
    "protobuf",
    "pyyaml",
    "requests",
)
_CHILD = Path(__file__).with_name("converter_child.py")

Check: TypeAlias = Callable[[str], None]
"""Hears llama.cpp's name for the architecture before anything is written, and may raise."""


def converter(script: str, progress: Progress) -> list[str | Path]:
    """The command that runs one of llama.cpp's scripts, installed if need be."""

    def fill(folder: Path) -> None:
        progress.say("llama.cpp's converter needs an environment of its own: about 2 GB, once.")
        conda.fill(folder, _PACKAGES, "the converter", progress)

    python = environment.make("converter", _PACKAGES, fill, progress) / "bin" / "python"
    return [python, "-I", _CHILD, llamacpp_source(progress) / script]


def write(
    command: Sequence[str | Path], target: Path, size_bytes: int, progress: Progress, check: Check
) -> None:
    """Have a converter write `target`, which appears only when whole. Raises `CommandFailed`."""
    partial = target.with_suffix(".partial")
    counted_bytes = 0
    with ExitStack() as step:
        # It writes nothing until it has imported torch and read the tokenizer.
        advance = step.enter_context(progress.step("Starting the converter"))

        def follow(line: str) -> bool:
            nonlocal advance, counted_bytes
            if line.startswith("@architecture "):
                check(line.split()[1])
                return True
            if written_bytes := partial.stat().st_size if partial.exists() else 0:
                if not counted_bytes:
                    step.close()
                    advance = step.enter_context(
                        progress.step(f"Writing {target.name}", size_bytes)
                    )
                advance(written_bytes - counted_bytes)
                counted_bytes = written_bytes
            return line.startswith(("INFO:", "Writing:"))

        run([*command, "--outfile", partial], env={"HF_HUB_OFFLINE": "1"}, consume=follow)
        with partial.open("rb") as file:
            os.fsync(file.fileno())
    partial.replace(target)
