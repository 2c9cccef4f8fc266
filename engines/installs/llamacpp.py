"""Finds llama-server, or installs it."""

from pathlib import Path

from engines.errors import Unavailable
from engines.installs import conda, environment
from engines.installs import native as native_build
from engines.installs.gpu import cuda_version
from engines.installs.programs import which
from engines.installs.tethered import CommandFailed, run
from engines.progress import Progress

_NAME = "llamacpp"
_PROGRAM = "llama-server"
# The oldest build that Gearshift has run. With no floor, an old driver would get an ancient one.
_SPEC = "llama.cpp >=9222"


def find(executable: str | None) -> Path | None:
    """The one that was named; else the one on PATH, a native build, or conda-forge's."""
    if found := which(executable or _PROGRAM):
        return found
    if executable:
        return None
    folder = environment.latest(native_build.NAME) or environment.latest(_NAME)
    return folder / "bin" / _PROGRAM if folder else None


def is_ready_made(program: Path) -> bool:
    """Whether this is conda-forge's build, which a native one outruns on a processor."""
    folder = environment.latest(_NAME)
    return folder is not None and program.is_relative_to(folder)


def is_for_the_cpu_alone(program: Path) -> bool:
    """Whether this is the build that was installed when no GPU could be used."""
    return program.is_relative_to(environment.home(_NAME, [_SPEC]))


def present(executable: str | None) -> Path | None:
    """Like `find`, but `None` only if `ensure` would install one. Raises `Unavailable`."""
    found = find(executable)
    if executable and not found:
        raise Unavailable(
            f"The `executable` {executable} is not a program. Correct it, or leave it out and "
            "Gearshift installs llama.cpp itself."
        )
    return found


def ensure(executable: str | None, progress: Progress) -> Path:
    if found := present(executable):
        return found
    progress.say("There is no llama-server on PATH, so conda-forge's will be installed, once.")
    return _ready_made(progress) / "bin" / _PROGRAM


def install(progress: Progress, native: bool = False) -> str:
    program = (native_build.build if native else _ready_made)(progress) / "bin" / _PROGRAM
    kind = "A native build" if native else "conda-forge's build"
    report = f"{kind} of llama.cpp is installed: {program}"
    if (preferred := find(None)) != program:
        report += f"\n{preferred} comes before it, unless a variant names it as its `executable`."
    return report


def _ready_made(progress: Progress) -> Path:
    if cuda := cuda_version():
        try:
            return _from_conda_forge(f"{_SPEC} cuda*", "llama.cpp for CUDA", progress)
        except conda.Unsolvable:
            progress.say(
                f"conda-forge has no llama.cpp for this driver's CUDA {cuda[0]}.{cuda[1]}, so the "
                "GPU will go unused. Update the driver and run `gearshift install llamacpp`, or "
                "run `gearshift install llamacpp --native`."
            )
    return _from_conda_forge(_SPEC, "llama.cpp", progress)


def _from_conda_forge(spec: str, title: str, progress: Progress) -> Path:
    def fill(folder: Path) -> None:
        conda.fill(folder, [spec], title, progress)
        try:
            run([folder / "bin" / _PROGRAM, "--version"])
        except CommandFailed as error:
            raise Unavailable(
                "conda-forge's llama-server does not run here. `gearshift install llamacpp "
                f"--native` builds one for this machine.\n{error}"
            ) from error

    return environment.make(_NAME, [spec], fill, progress)
