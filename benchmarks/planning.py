"""How long `gearshift plan` takes for a 70B model, and what its parts cost.

Run with `python -m benchmarks.planning`. The weights are made-up headers of the true shape.
"""

import io
import json
import os
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from benchmarks.targets import Targets
from engines.headers.fields import Damaged
from engines.headers.gguf import read_header
from engines.sizing import GIB
from gateway.config.load import load_config
from gateway.config.schema import specs_of
from gateway.memory.devices import Devices
from gateway.memory.variant import resolve
from tests.support import made_up


def median_seconds(work: Callable[[], object], runs: int, clock: Callable[[], float]) -> float:
    def once() -> float:
        start = clock()
        work()
        return clock() - start

    return statistics.median(once() for _ in range(runs))


def write_config(folder: Path) -> Path:
    weights = {
        "awq": ("vllm", made_up.folder(folder / "awq", made_up.LLAMA_70B, "awq", shards=9)),
        "q4": ("llamacpp", made_up.gguf(folder / "q4.gguf", made_up.LLAMA_70B)),
        "iq2": ("llamacpp", made_up.gguf(folder / "iq2.gguf", made_up.LLAMA_70B, "IQ2_XS")),
    }
    variants = {
        name: {"engine": engine, "weights": str(path), "context": 8192}
        for name, (engine, path) in weights.items()
    }
    devices = {"gpu0": {"memory": "24GiB"}, "host": {"memory": "64GiB"}}
    file = folder / "gearshift.yaml"
    file.write_text(json.dumps({"devices": devices, "models": {"m": {"variants": variants}}}))
    return file


def parse(data: bytes) -> None:
    with suppress(Damaged):
        read_header(io.BytesIO(data), 64 * GIB)


def main() -> None:
    targets = Targets()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["GEARSHIFT_STATE_DIR"] = folder
        # An installed package has bytecode. The first run writes it, and the median leaves it out.
        os.environ["PYTHONPYCACHEPREFIX"] = folder
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        file = write_config(Path(folder))
        command = [sys.executable, "-m", "gateway", "plan", "--config", str(file)]
        plan = partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)
        targets.at_most("plan, seconds", median_seconds(plan, 5, time.perf_counter), 2, ".2f")
        cpu = median_seconds(plan, 3, lambda: os.times().children_user + os.times().children_system)
        print(f"       of CPU: {cpu:.2f}")

        with Path(folder, "q4.gguf").open("rb") as weights:
            usual = weights.read(8 * 2**20)
        longest = b"GGUF" + struct.pack("<IQQQIIQ", 3, 0, 1, 0, 9, 8, 4_000_000) + bytes(2**25)
        for what, data in {"a header of 385,000 strings": usual, "of 4 million": longest}.items():
            seconds = median_seconds(partial(parse, data), 3, time.process_time)
            print(f"       {what}: {seconds * 1e3:.0f} ms")

        config = load_config(file)
        devices, room = Devices(config.device_memory).all, {"gpu0": 24 * GIB, "host": 64 * GIB}
        for spec, variant in specs_of(config):
            fit = partial(resolve(spec, variant, devices).fit, room)
            seconds = median_seconds(fit, 200, time.process_time)
            print(f"       one fit of {spec.variant}: {seconds * 1e6:.0f} µs")
    targets.exit()


if __name__ == "__main__":
    main()
