"""Finds llama-server, or installs it: conda-forge's build at once, and a tuned one after it."""

import os
import sys
import threading
from pathlib import Path

from engines.errors import Unavailable
from engines.installs import conda, environment
from engines.installs.commands import CommandFailed, run, which
from engines.llamacpp import builds, native, source, toolchain
from engines.llamacpp.builds import NATIVE, PROGRAM, READY_MADE, GgmlBackend, Machine, program_in
from engines.progress import Progress

# The oldest build that Gearshift has run. With no floor, an old driver would get an ancient one.
_FLOOR = ">=9222"
_UPGRADE = "`gearshift install llamacpp --upgrade`"

_tuning = threading.Lock()
_given_up: set[object] = set()
"""What failed in the background or had a fallback. This process does not try it again."""


def users_own(executable: str | None) -> Path | None:
    """The llama-server that `executable` names, else the one on PATH. Raises `Unavailable`."""
    found = which(executable or PROGRAM)
    if executable and not found:
        raise Unavailable(
            f"The `executable` {executable} is not a program. Correct it, or leave it out and "
            "Gearshift installs llama.cpp itself."
        )
    return found


def folders(architecture: str = "") -> list[Path]:
    """Gearshift's installs that can run here, and can load this architecture, the best first."""
    return [
        folder
        for folder in builds.installed(Machine.detect())
        if not (architecture and builds.lacks(program_in(folder), architecture))
    ]


def find(executable: str | None) -> Path | None:
    """`None` if `ensure` would install one."""
    return users_own(executable) or next(map(program_in, folders()), None)


def ensure(executable: str | None, progress: Progress) -> Path:
    """Install conda-forge's build, unless one that is here suits the machine as well."""
    if own := users_own(executable):
        return own
    machine = Machine.detect()
    best = next(iter(builds.installed(machine).values()), None)
    needed = machine.backends - (set() if machine.ready_made_cuda else {GgmlBackend.CUDA})
    if best is None:
        progress.say("There is no llama-server on PATH, so conda-forge's will be installed, once.")
        ready_made(machine, progress)
    elif (not needed <= best.backends or (machine.nvidia and not best.backends)) and (
        machine not in _given_up
    ):
        _given_up.add(machine)
        progress.say("The llama.cpp that is installed was not made for this machine's GPU.")
        try:
            ready_made(machine, progress)
        except Unavailable as error:
            progress.say(f"It stays in use. {error}")
    return program_in(folders()[0])


def ensure_architecture(executable: str | None, architecture: str, progress: Progress) -> None:
    """Raise `Unavailable` unless there is a build that loads it, made now if need be."""
    if own := users_own(executable):
        if builds.lacks(own, architecture):
            remedy = "remove `executable`" if executable else "take it off PATH"
            raise Unavailable(
                f"{own} does not know the architecture `{architecture}`. Update it, or {remedy} "
                "and Gearshift installs llama.cpp itself."
            )
        return
    if not folders(architecture) and is_tuning_due() and source.knows(architecture, progress):
        progress.say(f"conda-forge's llama.cpp predates `{architecture}`, so this must wait.")
        native.build(progress)
    if not folders(architecture):
        raise Unavailable(
            f"The llama.cpp that is installed does not know the architecture `{architecture}`. "
            f"Run {_UPGRADE}."
        )


def may_tune() -> bool:
    """On a Mac, conda-forge's build has Metal and the vector instructions of every such chip."""
    refused = os.environ.get("GEARSHIFT_TUNE", "").lower() in ("off", "0", "false", "no")
    return sys.platform == "linux" and not refused


def is_tuning_due() -> bool:
    machine = Machine.detect()
    target = native.wanted(machine)
    return (
        may_tune()
        and not environment.mark(native.home(machine), environment.REJECTED).exists()
        and not any(
            build.native
            and (build.release, build.instructions) == (target.release, target.instructions)
            and build.backends >= target.backends
            for build in builds.installed(machine).values()
        )
    )


def tune(progress: Progress) -> None:
    """Make the tuned build at idle priority, if it is due. Blocks for minutes."""
    if not _tuning.acquire(blocking=False):
        return
    try:
        if (home := native.home(Machine.detect())) not in _given_up and is_tuning_due():
            _given_up.add(home)
            progress.say("Compiling a llama.cpp tuned for this machine, in the background.")
            native.build_when_idle()
    finally:
        _tuning.release()


def install(progress: Progress, *, compiled: bool = False, upgrade: bool = False) -> str:
    machine = Machine.detect()
    before = folders()
    if upgrade:
        folder = _upgrade(machine, progress, compiled=compiled)
    elif compiled:
        folder = native.build(progress, own_compilers=toolchain.user_has_chosen())
    else:
        folder = ready_made(machine, progress)
    state = "is already the newest" if upgrade and folder in before else "is installed"
    lines = [f"llama.cpp, {builds.Build.read(folder)}, {state}: {program_in(folder)}"]
    if (preferred := find(None)) != program_in(folder):
        lines.append(f"{preferred} comes before it, unless a variant names it as its `executable`.")
    elif is_tuning_due():
        lines.append("A tuned build follows in the background once a model is served.")
    return "\n".join(lines)


def _upgrade(machine: Machine, progress: Progress, *, compiled: bool) -> Path:
    for name in (READY_MADE, NATIVE):
        environment.remove_superseded(name)
    folder = ready_made(machine, progress)
    try:
        folder = _from_conda_forge(machine, f">{builds.Build.read(folder).release}", progress)
    except conda.Unsolvable:
        progress.say("conda-forge has no newer llama.cpp for this machine.")
    with source.upgraded(progress):
        if compiled or may_tune():
            return native.build(progress, own_compilers=compiled and toolchain.user_has_chosen())
    return folder


def ready_made(machine: Machine, progress: Progress) -> Path:
    """Install conda-forge's build. A suitable one that is here stays, as it may be newer."""
    present = {f: b for f, b in builds.installed(machine).items() if not b.native}
    for folder, build in present.items():
        if build.cuda or not machine.ready_made_cuda:
            return folder
    if machine.ready_made_cuda:
        try:
            return _from_conda_forge(machine, _FLOOR, progress)
        except conda.Unsolvable:
            pass
    if machine.nvidia:
        major, minor = machine.nvidia.cuda
        progress.say(
            f"conda-forge has no CUDA build of llama.cpp for this card and this driver's CUDA "
            f"{major}.{minor}, so Vulkan is used"
            + (" until the tuned build is ready." if machine.cuda and may_tune() else ".")
        )
    return next(iter(present), None) or _from_conda_forge(Machine(), _FLOOR, progress)


def _from_conda_forge(machine: Machine, versions: str, progress: Progress) -> Path:
    if machine.ready_made_cuda:
        specs = [f"llama.cpp {versions} cuda*", f"cuda-version <{machine.ready_made_cuda + 1}"]
    else:  # On Linux these have Vulkan too. Unasked, the solver prefers CUDA wherever it is found.
        specs = [f"llama.cpp {versions}{' cpu*' if sys.platform == 'linux' else ''}"]

    def fill(folder: Path) -> None:
        conda.fill(folder, specs, "llama.cpp", progress)
        try:
            run([program_in(folder), "--version"])
        except CommandFailed as error:
            raise Unavailable(
                "conda-forge's llama-server does not run here. `gearshift install llamacpp "
                f"--native` builds one for this machine.\n{error}"
            ) from error

    return environment.make(READY_MADE, specs, fill, progress)
