"""Finds vLLM, or installs its official wheel."""

import shutil
from pathlib import Path

from engines.installs import environment
from engines.progress import Progress

VERSION = "0.32.0"
_NAME = "vllm"


def find(executable: str | None) -> Path | None:
    """The one that was named; else the one that Gearshift installed, or the one on PATH."""
    if not executable and (python := environment.installed(_NAME)):
        return python.with_name("vllm")
    found = shutil.which(Path(executable).expanduser() if executable else "vllm")
    return Path(found).absolute() if found else None


def install(progress: Progress) -> str:
    raise NotImplementedError
