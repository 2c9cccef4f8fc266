"""Compiles llama-server for this machine's own processor and GPU: the tuned build."""

import os
import re
import shutil
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from engines.atomic import write_atomically
from engines.cgroups import usable_cpus
from engines.errors import Unavailable
from engines.folders import cache_dir
from engines.installs import environment
from engines.installs.commands import CommandFailed, run
from engines.llamacpp import builds, source, toolchain
from engines.llamacpp.builds import NATIVE, PROGRAM, Build, GgmlBackend, Machine, program_in
from engines.progress import Progress

# One static program, with nothing that the build would have to download.
_OPTIONS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DBUILD_SHARED_LIBS=OFF",
    # Otherwise the program looks for its libraries in the current folder too.
    "-DCMAKE_BUILD_WITH_INSTALL_RPATH=ON",
    "-DCMAKE_INSTALL_RPATH_USE_LINK_PATH=ON",
    "-DGGML_NATIVE=ON",
    "-DGGML_CCACHE=OFF",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
    "-DLLAMA_BUILD_APP=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_ALL_WARNINGS=OFF",
)
_ADJUSTMENTS = Path(__file__).with_name("tuning") / "tuning.cmake"
# The largest of llama.cpp's files take a compiler between 1 and 2 GiB.
_JOB_BYTES = 2 << 30
_NINJA_STATUS = re.compile(r"\[(\d+)/(\d+)\] ")
_LISTED_GPU = re.compile(r"^ +\w+\d: .* MiB", re.M)


def wanted(machine: Machine) -> Build:
    return Build(
        native=True,
        release=source.current().version,
        backends=machine.backends,
        cuda=machine.cuda,
        capabilities=machine.nvidia.capabilities if machine.nvidia and machine.cuda else (),
        instructions=machine.instructions,
    )


def home(machine: Machine) -> Path:
    return environment.home(NATIVE, _recipe(wanted(machine)))


def build(progress: Progress, *, own_compilers: bool = False) -> Path:
    """Return the folder that holds `bin/llama-server`."""
    machine = Machine.detect()
    target = wanted(machine)

    def fill(folder: Path) -> None:
        # Kept until the build succeeds, so that another try compiles only what is left.
        objects = cache_dir() / "builds" / f"{folder.name}{'-own' if own_compilers else ''}"
        if own_compilers:
            tools = toolchain.users_own(target, progress)
        else:
            tools = toolchain.from_conda_forge(target, folder, progress)
        tree = source.llamacpp_source(progress)
        try:
            with progress.step("Configuring the build"):
                options = ["-G", "Ninja", f"-DCMAKE_MAKE_PROGRAM={tools.ninja}", *tools.options]
                options += _options(target)
                run([tools.cmake, "-S", tree, "-B", objects, *options], env=tools.env)
            _compile(tools, objects, progress)
            _check(program_in(objects), machine)
        except CommandFailed as error:
            raise Unavailable(
                "The build failed. Mend the cause and run `gearshift install llamacpp --native` "
                f"to resume it, or delete {objects} to begin afresh:\n{error}"
            ) from error
        program_in(folder).parent.mkdir(exist_ok=True)
        shutil.copy2(program_in(objects), program_in(folder))
        write_atomically(folder / builds.MANIFEST, msgspec.json.encode(target))
        shutil.rmtree(objects)

    return environment.make(NATIVE, _recipe(target), fill, progress)


def _recipe(target: Build) -> list[str]:
    return [msgspec.json.encode(target, order="sorted").decode()]


def _options(target: Build) -> list[str]:
    """Metal needs no option: llama.cpp turns it on by itself on a Mac."""
    options = list(_OPTIONS)
    if target.release == source.PINNED.version:  # They patch that release's files.
        options.append(f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={_ADJUSTMENTS}")
    if GgmlBackend.VULKAN in target.backends:
        options.append("-DGGML_VULKAN=ON")
    if GgmlBackend.CUDA in target.backends:
        cards = ";".join(f"{major}{minor}-real" for major, minor in target.capabilities)
        options += ["-DGGML_CUDA=ON", f"-DCMAKE_CUDA_ARCHITECTURES={cards}", "-DGGML_CUDA_NCCL=OFF"]
    return options


def _compile(tools: toolchain.Toolchain, objects: Path, progress: Progress) -> None:
    jobs = max(1, min(usable_cpus(), psutil.virtual_memory().available // _JOB_BYTES))
    tenths = 0

    def follow(line: str) -> bool:
        nonlocal tenths
        if status := _NINJA_STATUS.match(line):
            done, total = map(int, status.groups())
            if done * 10 // total > tenths:
                tenths = done * 10 // total
                progress.say(f"Compiled {done} of {total} files")
        return status is not None

    with progress.step(f"Compiling llama-server, {jobs} files at a time"):
        command: list[str | Path] = [tools.ninja, "-C", objects, f"-j{jobs}", PROGRAM]
        run(command, env=tools.env | {"NINJA_STATUS": "[%f/%t] "}, consume=follow)


def _check(program: Path, machine: Machine) -> None:
    """The new program must run, and must find a GPU if the present build does."""

    def finds_a_gpu(program: Path) -> bool:
        return _LISTED_GPU.search(run([program, "--list-devices"])) is not None

    present = list(builds.installed(machine))[:1] if machine.backends else []
    if not finds_a_gpu(program) and any(finds_a_gpu(program_in(folder)) for folder in present):
        raise CommandFailed("The new build finds no GPU, and the present one does.")


def build_when_idle() -> None:
    """Run `build` in a child at idle priority. It ends with this process, and resumes next time."""
    with subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        start_new_session=True,
    ) as child:
        assert child.stdout is not None
        output = child.stdout.read().strip()
        if status := child.wait():
            raise Unavailable(output or f"The build ended with status {status}.")


def _lower_priority() -> None:
    """Yield CPU, disk and memory to everything else. The compilers inherit these settings."""
    # A sandbox may forbid any of these. Where Linux shares the CPU out by session, a process's own
    # priority counts only within its session, and engines have theirs.
    for file, value in (("autogroup", "19"), ("oom_score_adj", "1000")):
        with suppress(OSError):
            Path("/proc/self", file).write_text(value)
    os.nice(19)
    if sys.platform == "linux":
        with suppress(OSError, psutil.Error):
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
            psutil.Process().ionice(psutil.IOPRIO_CLASS_IDLE)


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    _lower_priority()
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        build(Progress())
    except Unavailable as error:
        sys.exit(str(error))
