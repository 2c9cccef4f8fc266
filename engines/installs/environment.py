"""The folders that engines are installed in, which of them is used, and rolling back a new one."""

import hashlib
import shutil
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from engines.atomic import is_whole, make_once
from engines.base import Instance
from engines.errors import OutOfMemory, StartFailed, Unavailable
from engines.folders import cache_dir
from engines.installs.commands import CommandFailed, run
from engines.installs.packages import uv
from engines.progress import Progress

HAS_RUN = "has-run"
REJECTED = "rejected"


def home(name: str, recipe: Sequence[str]) -> Path:
    """Each recipe has its own folder, so an upgrade that fails leaves the old install working."""
    return (
        cache_dir() / "engines" / name / hashlib.sha256("\0".join(recipe).encode()).hexdigest()[:8]
    )


def installs(name: str) -> list[Path]:
    """The folders of `name` that are complete and not rejected, the most recently used first."""
    whole = filter(is_whole, (cache_dir() / "engines" / name).glob("*"))
    usable = [folder for folder in whole if not mark(folder, REJECTED).exists()]
    return sorted(usable, key=lambda folder: folder.stat().st_mtime_ns, reverse=True)


def latest(name: str) -> Path | None:
    return next(iter(installs(name)), None)


def revision() -> frozenset[Path]:
    """Changes whenever an install comes into use or leaves it."""
    with suppress(OSError):
        names = [folder.name for folder in (cache_dir() / "engines").iterdir()]
        return frozenset(filter(None, map(latest, names)))
    return frozenset()


def mark(folder: Path, kind: str) -> Path:
    """A marker file. It is beside the folder, whose modification time orders the installs."""
    return folder.with_name(f".{folder.name}.{kind}")


def make(
    name: str, recipe: Sequence[str], fill: Callable[[Path], None], progress: Progress
) -> Path:
    """Have `fill` make this recipe's folder if need be, and make it the one that is used."""
    folder = home(name, recipe)
    try:
        make_once(folder, lambda: fill(folder), progress)
        if mark(folder, REJECTED).exists():  # On a read-only cache, any unlink fails.
            mark(folder, REJECTED).unlink(missing_ok=True)
        if latest(name) != folder:
            folder.touch()
    except OSError as error:
        raise Unavailable(
            f"Could not install {name}: {error}. "
            "GEARSHIFT_CACHE_DIR can name another folder for engines."
        ) from error
    return folder


def python_environment(
    name: str,
    requirements: Sequence[str],
    progress: Progress,
    check: str | None = None,
    *,
    python: str | None = None,
    require: Callable[[Path], None] = lambda _: None,
) -> Path:
    """Return the interpreter of a virtual environment, made if need be.

    `requirements` are arguments of `uv pip install`. `check` is Python source that must run in
    the new environment for it to be kept. `python` is a version range, for packages that cannot
    run on every Python that the gateway can. `require` is given the interpreter before anything
    is downloaded for it, and may raise.
    """

    def relay(line: str) -> bool:
        if is_download := line.startswith("Downloading "):  # uv says this of large packages only
            progress.say(line)
        return is_download or line.startswith((" Downloaded ", " + "))

    def fill(folder: Path) -> None:
        interpreter = folder / "bin" / "python"
        try:
            with progress.step(f"Installing {name}"):
                uv("venv", "--no-project", "--python", python or sys.executable, folder)
                require(interpreter)
                uv("pip", "install", "--python", interpreter, *requirements, consume=relay)
        except CommandFailed as error:
            raise Unavailable(f"Could not install {name}:\n{error}") from error
        if check is None:
            return
        try:
            with progress.step(f"Checking {name}"):
                run([interpreter, "-I", "-c", check])
        except CommandFailed as error:
            raise Unavailable(f"{name} installed, but does not work here:\n{error}") from error

    folder = home(name, requirements)
    if is_whole(folder) and not (folder / "bin" / "python").exists():
        shutil.rmtree(folder)  # the Python that it was made from has been removed
    return make(name, requirements, fill, progress) / "bin" / "python"


def installed(name: str) -> Path | None:
    """The interpreter that `python_environment` last returned for `name`, if it is still there."""
    folder = latest(name)
    return folder / "bin" / "python" if folder and (folder / "bin" / "python").exists() else None


async def start_or_roll_back(
    folders: Sequence[Path], start: Callable[[Path], Awaitable[Instance]]
) -> Instance:
    """Start from the first of these installs, which are in order of preference.

    If it fails where an earlier one succeeds, that one serves, and the first is rejected unless
    it has run before. If both fail, the fault is the variant's, and the install stays.
    """
    new, *older = folders
    try:
        instance = await start(new)
    except StartFailed as error:
        if isinstance(error, OutOfMemory) or not older:
            raise
        old = next((folder for folder in older if mark(folder, HAS_RUN).exists()), older[0])
        try:
            instance = await start(old)
        except StartFailed:
            raise error from None
        if not mark(new, HAS_RUN).exists():
            _write_mark(new, REJECTED, str(error))
        elif instance.loaded.warnings:  # The failure may pass, and a GPU must not be lost to it.
            await instance.stop()
            raise
        warning = f"A newer install did not start, so the one before it serves: {error}"
        instance.loaded = replace(instance.loaded, warnings=(*instance.loaded.warnings, warning))
    else:
        _write_mark(new, HAS_RUN)
    return instance


def remove_superseded(name: str) -> None:
    """Delete the installs that are older than the latest one to have run. For an upgrade."""
    superseded = False
    for folder in installs(name):
        if superseded:
            shutil.rmtree(folder)
            mark(folder, HAS_RUN).unlink(missing_ok=True)
        superseded |= mark(folder, HAS_RUN).exists()


def _write_mark(folder: Path, kind: str, text: str = "") -> None:
    with suppress(OSError):  # An image's cache may be read-only.
        mark(folder, kind).write_text(text)
