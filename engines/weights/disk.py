"""Refuses work that would fill the disk, before any of it is done."""

import shutil
from pathlib import Path

from engines.errors import BadWeights
from engines.sizing import format_bytes


def require_space(folder: Path, needed_bytes: int, work: str, variable: str) -> None:
    """`variable` is the one with which the user can move `folder`, which may not exist yet."""
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if (free_bytes := shutil.disk_usage(nearest).free) < needed_bytes:
        raise BadWeights(
            f"{work} needs {format_bytes(needed_bytes)}, and {nearest} has "
            f"{format_bytes(free_bytes)} free. Make room, or set {variable} to a folder on "
            "another disk."
        )
