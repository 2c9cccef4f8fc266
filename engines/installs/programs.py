"""A program of the user's own."""

import shutil
from pathlib import Path


def which(name: str) -> Path | None:
    """By its path, or on PATH. A link is not resolved: a Python would leave its environment."""
    found = shutil.which(Path(name).expanduser())
    return Path(found).absolute() if found else None
