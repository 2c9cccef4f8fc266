"""A Python environment for each engine that pins its own torch."""

import hashlib
import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from engines.atomic import is_whole, make_once
from engines.errors import Unavailable
from engines.folders import cache_dir
from engines.installs.index import uv
from engines.installs.tethered import CommandFailed, run
from engines.progress import Progress

HAS_RUN = "has-run"
REJECTED = "rejected"


def home(name: str, recipe: Sequence[str]) -> Path:
    """Each recipe has its own folder, so an upgrade that fails leaves the old install working."""
    return (
        cache_dir() / "engines" / name / hashlib.sha256("\0".join(recipe).encode()).hexdigest()[:8]
    )


def installs(name: str) -> list[Path]:
    """The folders of `name` that are whole and not rejected, from the one last asked for."""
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
    """A file beside the folder, since one inside would change the order of installs."""
    return folder.with_name(f".{folder.name}.{kind}")


def make(
    name: str, recipe: Sequence[str], fill: Callable[[Path], None], progress: Progress
) -> Path:
    """Have `fill` make this recipe's folder if need be, and make it the one that is used."""
    folder = home(name, recipe)
    try:
        make_once(folder, lambda: fill(folder), progress)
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
) -> Path:
    """Return the interpreter of a virtual environment, made if need be.

    `requirements` are arguments of `uv pip install`. `check` is Python source that must run in
    the new environment for it to be kept. `python` is a version range, for packages that cannot
    run on every Python that the gateway can.
    """

    def relay(line: str) -> bool:
        if is_news := line.startswith("Downloading "):  # uv says this of large packages only
            progress.say(line)
        return is_news or line.startswith((" Downloaded ", " + "))

    def fill(folder: Path) -> None:
        interpreter = folder / "bin" / "python"
        try:
            with progress.step(f"Installing {name}"):
                uv("venv", "--no-project", "--python", python or sys.executable, folder)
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
