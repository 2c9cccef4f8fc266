"""Packages from conda-forge, which need neither conda nor a compiler on the machine."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from engines.errors import Unavailable
from engines.installs.commands import CommandFailed, run
from engines.installs.packages import installer_variables
from engines.progress import Progress

_CHILD = Path(__file__).with_name("conda_child.py")


class Unsolvable(Unavailable):
    """The channel has no such packages for this machine."""


def fill(folder: Path, specs: Sequence[str], title: str, progress: Progress) -> None:
    """Install `specs` into the empty `folder`. `title` names them for the user."""
    unsolvable = False
    with ExitStack() as step:
        advance = step.enter_context(progress.step(f"Looking up {title} on conda-forge"))

        def follow(line: str) -> bool:
            nonlocal advance, unsolvable
            match line.split():
                case ["@total", count]:
                    step.close()
                    advance = step.enter_context(progress.step(f"Installing {title}", int(count)))
                case ["@bytes", count]:
                    advance(int(count))
                case ["@unsolvable"]:
                    unsolvable = True
                case _:
                    return False
            return True

        try:
            command: list[str | Path] = [sys.executable, "-P", _CHILD, folder, *specs]
            run(command, env=installer_variables(), consume=follow)
        except CommandFailed as error:
            if unsolvable:
                raise Unsolvable(f"conda-forge lacks {title} for this machine:\n{error}") from error
            raise Unavailable(
                f"Could not install {title} from conda-forge. Check the network and the free "
                f"space in {folder.parent}, and try again:\n{error}"
            ) from error
