"""Compiles the three engines. Each build carries on from the objects that it already has."""

import os
import shlex
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

from gpu_kit import card, quick, toolkit
from gpu_kit.results import Result
from gpu_kit.setup import site_packages
from gpu_kit.workspace import Mode, Workspace


def llamacpp(workspace: Workspace, result: Result) -> None:
    """Gearshift builds it, from the source that the first stage put in its cache."""
    env = _compilers(workspace, "llamacpp")
    # It runs a compiler on each core that it may use.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-workspace.jobs :])
    gearshift = workspace.python("gateway").with_name("gearshift")
    if status := subprocess.call([gearshift, "install", "llamacpp", "--native"], env=env):
        sys.exit(status)  # The report quotes the end of the log, which has the cause.
    result.note("Built by `gearshift install llamacpp --native`.")
    _say_what_was_compiled(workspace, result, "llamacpp")

    command = [str(llama_server(workspace)), "--list-devices"]
    listing = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    print(listing)
    if workspace.rehearsing:
        result.check("llama-server starts, and asks CUDA for devices.", "ggml_cuda_init" in listing)
    else:
        result.check("llama-server lists the card.", "CUDA0" in listing)


def llama_server(workspace: Workspace) -> Path:
    programs = workspace.cache.glob("engines/llamacpp*/*/bin/llama-server")
    return max(programs, key=lambda program: program.stat().st_mtime)


def extension(workspace: Workspace, result: Result, engine: str) -> None:
    """The library compiles its extension when it is first imported."""
    name, python = f"{engine}_ext", workspace.python("engines")
    env = _compilers(workspace, engine)
    env |= {
        "CUDA_HOME": str(toolkit.home()),
        "MAX_JOBS": str(workspace.jobs),
        "PYTORCH_NVCC": env["CUDACXX"],
        "TORCH_CUDA_ARCH_LIST": card.capability(),
    }
    objects = Path(env["TORCH_EXTENSIONS_DIR"], name)
    (objects / "lock").unlink(missing_ok=True)  # torch would wait for ever for a stopped build
    status = subprocess.call([python, "-c", f"import {engine}"], env=env)
    left_out = _say_what_was_compiled(workspace, result, engine)
    if left_out and (objects / f"{name}.so").exists():
        result.skip("Loading the extension, which lacks the files that were left out.")
        return
    if status:
        sys.exit(status)

    # Installed like a wheel's, it is imported with no compiler and no look at its sources.
    shutil.copy(objects / f"{name}.so", site_packages(workspace, "engines"))
    loaded = subprocess.run([python, "-c", f"import torch, {name}"], check=False)
    result.check(f"{name} is linked, and loads beside this torch.", loaded.returncode == 0)


def _compilers(workspace: Workspace, engine: str) -> dict[str, str]:
    compilers = {
        "CC": toolkit.program("gcc"),
        "CXX": toolkit.program("g++"),
        "CUDACXX": str(toolkit.home() / "bin" / "nvcc"),
    }
    if workspace.mode is Mode.QUICK:
        journal = _journal(workspace, engine)
        journal.parent.mkdir(parents=True, exist_ok=True)
        for variable, compiler in compilers.items():
            launcher = journal.with_name(Path(compiler).name)
            words = [sys.executable, "-IS", quick.__file__, str(journal), engine, compiler]
            launcher.write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
            launcher.chmod(0o755)
            compilers[variable] = str(launcher)
    return {**os.environ, **compilers}


def _journal(workspace: Workspace, engine: str) -> Path:
    return workspace.root / "launchers" / engine / "journal"


def _say_what_was_compiled(workspace: Workspace, result: Result, engine: str) -> int:
    """Return the number of files that a quick rehearsal left out."""
    if workspace.mode is not Mode.QUICK:
        return 0
    entries = {*_journal(workspace, engine).read_text().splitlines()}
    counts = Counter(quick.Depth[entry.split()[0]] for entry in entries)
    parts = "; ".join(f"{counts[depth]} {depth}" for depth in quick.Depth if counts[depth])
    result.skip(f"An optimised build. Of {len(entries)} files, without optimisation: {parts}.")
    names = sorted(Path(entry).name for entry in entries if entry.startswith("DEVICE"))
    result.note(f"Compiled with device code: {', '.join(names)}.")
    return counts[quick.Depth.NONE]
