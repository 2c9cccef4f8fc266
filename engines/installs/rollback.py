"""A new install is on trial until it has started a model, and the one before it stands by."""

import shutil
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from engines.base import Instance
from engines.errors import OutOfMemory, StartFailed
from engines.installs.environment import HAS_RUN, REJECTED, installs, mark


async def start_or_roll_back(
    folders: Sequence[Path], start: Callable[[Path], Awaitable[Instance]]
) -> Instance:
    """Start from the first of these installs, which are in order of preference.

    If it has never run, and fails where an earlier one succeeds, it is rejected. If both fail,
    the fault is the variant's, and the install stays.
    """
    new, *older = folders
    try:
        instance = await start(new)
    except StartFailed as error:
        if isinstance(error, OutOfMemory) or mark(new, HAS_RUN).exists() or not older:
            raise
        old = next((folder for folder in older if mark(folder, HAS_RUN).exists()), older[0])
        try:
            instance = await start(old)
        except StartFailed:
            raise error from None
        _note(new, REJECTED, str(error))
        warning = f"A newer install did not start, so the one before it serves: {error}"
        instance.loaded = replace(instance.loaded, warnings=(*instance.loaded.warnings, warning))
    else:
        _note(new, HAS_RUN)
    return instance


def remove_superseded(name: str) -> None:
    """Delete the installs that are older than the latest one to have run. For an upgrade."""
    superseded = False
    for folder in installs(name):
        if superseded:
            shutil.rmtree(folder)
            mark(folder, HAS_RUN).unlink(missing_ok=True)
        superseded |= mark(folder, HAS_RUN).exists()


def _note(folder: Path, kind: str, text: str = "") -> None:
    with suppress(OSError):  # An image's cache may be read-only.
        mark(folder, kind).write_text(text)
