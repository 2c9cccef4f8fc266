"""Made-up NVIDIA cards behind the real NVML binding, by way of a stand-in shared library.

    cards = StandInCards(tmp_path / "nvml", [24 * GIB])
    gateway = serve(config, env=cards.env)      # or, in this process: cards.attach(monkeypatch)
    cards.set(0, others=10 * GIB)               # another program takes memory

The library reads a folder at every call: `count`, `cuda` and `init_error`, and for each card a
numbered folder with `total`, `others`, `bus`, `capability` (89 for 8.9), `memory_error`,
`process_error` and one file for each process that holds memory, named by its id. Errors and the
CUDA version (12080 for 12.8) are in NVML's codes.
"""

import ctypes
import json
import os
import subprocess
import sys
from pathlib import Path

import pynvml

_LIBRARY = "libnvidia-ml.so.1"


class StandInCards:
    def __init__(self, folder, totals, *, cuda=12080, capability=89):
        from tests.support.tools import common_tool  # not at the top: this is a script too

        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        source, define = Path(__file__).with_suffix(".c"), f"-DFOLDER={json.dumps(str(folder))}"
        command = [
            common_tool("gcc"),
            "-shared",
            "-fPIC",
            define,
            source,
            "-o",
            self.folder / _LIBRARY,
        ]
        subprocess.run(command, check=True)
        _write(self.folder / "count", len(totals))
        _write(self.folder / "cuda", cuda)
        for index, total in enumerate(totals):
            self.set(index, total=total, bus=index + 1, capability=capability)

    @property
    def env(self):
        """Makes a child process find these cards, and no others."""
        visible = ",".join(str(index) for index in range(int((self.folder / "count").read_text())))
        return {"LD_LIBRARY_PATH": str(self.folder), "CUDA_VISIBLE_DEVICES": visible}

    def attach(self, monkeypatch):
        """Makes this process find them, until the test ends."""
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(str(self.folder / _LIBRARY)))
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})

    def set(self, index, **numbers):
        for name, value in numbers.items():
            _write(self.folder / str(index) / name, value)

    def break_driver(self, code):
        _write(self.folder / "init_error", code)

    def holding(self, size, command, index=0):
        """`command`, made to hold memory while it lives, or to die as CUDA would if it cannot."""
        return [sys.executable, "-P", __file__, str(self.folder), str(index), str(size), *command]

    def failed_allocations(self):
        return len(list(self.folder.glob("out-of-memory-*")))


def _write(path, value):
    path.parent.mkdir(exist_ok=True)
    draft = path.with_name(f".{path.name}")
    draft.write_text(str(value))
    draft.replace(path)


def _hold_and_run(folder, index, size, *command):
    pynvml.nvmlLib = ctypes.CDLL(f"{folder}/{_LIBRARY}")
    pynvml.nvmlInit()
    # Taken first and checked after, so that two at once cannot both find the same room.
    _write(Path(folder, index, str(os.getpid())), size)
    memory = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(int(index)))
    if memory.used > memory.total:
        Path(folder, f"out-of-memory-{os.getpid()}").touch()
        sys.exit("CUDA out of memory.")
    os.execvp(command[0], command)


if __name__ == "__main__":
    _hold_and_run(*sys.argv[1:])
