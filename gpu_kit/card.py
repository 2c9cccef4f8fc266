"""The card as NVML shows it, read apart from Gearshift, and the stage that compares the two."""

import os
import shlex
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import pynvml

from gpu_kit import suite
from gpu_kit.results import Result, StageFailed
from gpu_kit.workspace import Workspace
from tests.support import nvml as stand_in
from tests.support.gateway import eventually, one_model, running_gateway, sim_variant

MIB, GIB = 2**20, 2**30
STAND_IN = "NVML is the tests' stand-in library, with one made-up 80 GiB card."

_SAMPLE_SECONDS = 0.02
# A CUDA context takes some hundreds of MiB beside what its program asks for.
_CONTEXT_BYTES = GIB


@cache
def _handle() -> Any:
    pynvml.nvmlInit()
    card = os.environ["CUDA_VISIBLE_DEVICES"]
    if card.isdecimal():
        return pynvml.nvmlDeviceGetHandleByIndex(int(card))
    return pynvml.nvmlDeviceGetHandleByUUID(card)


def capability() -> str:
    return "{}.{}".format(*pynvml.nvmlDeviceGetCudaComputeCapability(_handle()))


def memory() -> Any:
    """Its `total`, `used` and `free` bytes."""
    return pynvml.nvmlDeviceGetMemoryInfo(_handle())


def gib(size_bytes: float) -> str:
    return f"{size_bytes / GIB:.2f}"


@contextmanager
def watching() -> Iterator[list[int]]:
    """Yields readings of the bytes in use, which grow in number until the block ends."""
    readings, done = [memory().used], threading.Event()

    def watch() -> None:
        while not done.wait(_SAMPLE_SECONDS):
            readings.append(memory().used)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield readings
    finally:
        done.set()
        watcher.join()


@contextmanager
def another_program(workspace: Workspace, size_bytes: int) -> Iterator[int]:
    """Takes memory, or all but `-size_bytes`, until the block ends. Yields its process id."""
    command = [sys.executable, "-m", "gpu_kit.hog", str(size_bytes)]
    if workspace.rehearsing:
        size_bytes += memory().free if size_bytes < 0 else 0
        command = [*_holding(workspace, size_bytes), "sh", "-c", "echo holding; cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        if not process.stdout.readline():
            raise StageFailed("The other program could not take its memory; see the stage's log.")
        yield process.pid


def holder(workspace: Workspace, program: str, size_bytes: int, script: Path) -> str:
    """Write a script that runs `program` while it holds memory on the stand-in card."""
    script.write_text(
        f'#!/bin/sh\nexec {shlex.join([*_holding(workspace, size_bytes), program])} "$@"\n'
    )
    script.chmod(0o755)
    return str(script)


def _holding(workspace: Workspace, size_bytes: int) -> list[str]:
    return [sys.executable, "-P", stand_in.__file__, str(workspace.card), "0", str(size_bytes)]


def check_nvml(workspace: Workspace, result: Result) -> None:
    """A gateway with no engine running must see the card, and what another program takes."""
    folder = workspace.scratch("nvml")
    name, idle = pynvml.nvmlDeviceGetName(_handle()), memory()
    result.note(
        f"{name}, capability {capability()}: {gib(idle.free)} of {gib(idle.total)} GiB free."
    )
    with running_gateway(folder, one_model(unused=sim_variant())) as gateway:

        def seen() -> Any:
            return next(d for d in gateway.status()["devices"] if d["name"] == "gpu0")

        result.check("Gearshift reports no fault of the driver.", not gateway.status()["problems"])
        card = seen()
        same = (card["label"], card["total_bytes"]) == (name, idle.total)
        result.check("It has the card's name and size.", same)
        with another_program(workspace, 2 * GIB) as pid:
            eventually(lambda: seen()["others_bytes"] >= card["others_bytes"] + 2 * GIB, 15)
            taken = seen()["others_bytes"] - card["others_bytes"]
            result.note(f"Another program asked for 2 GiB, and Gearshift saw {gib(taken)} GiB go.")
            result.check("It sees what another program takes.", taken <= 2 * GIB + _CONTEXT_BYTES)
            processes = pynvml.nvmlDeviceGetComputeRunningProcesses(_handle())
            share = next((each.usedGpuMemory for each in processes if each.pid == pid), None)
            result.note(f"Its share by NVML: {f'{gib(share)} GiB' if share else 'not told'}.")
        eventually(lambda: seen()["others_bytes"] <= card["others_bytes"] + 64 * MIB, 15)
        result.check("It sees the memory come back.", seen()["free_bytes"] >= idle.free - 64 * MIB)

    if workspace.rehearsing:
        result.stand_in(f"{STAND_IN} The other program only tells it what it holds.")
        result.skip("The comparison with nvidia-smi, and real allocations.")
    else:
        suite.run(result, folder, ["tests/memory/test_real_gpu.py"])
