"""What a library of 300 models costs: starting, listing, idling, and each scheduling decision.

Run with `python -m benchmarks.library`. The weights are made-up headers of the true shape, and
no engine is started.
"""

import os
import shutil
import statistics
import subprocess
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import psutil

from benchmarks.decisions import idle_tick_microseconds, microseconds
from benchmarks.simulator import scenarios
from benchmarks.simulator.published import SETS
from benchmarks.simulator.world import World
from benchmarks.targets import Targets
from tests.support import made_up
from tests.support.gateway import GEARSHIFT, running_gateway

MODELS = 300
WARM_STARTS = 3
IDLE_SECONDS = 10


def fill(folder: Path) -> None:
    """8B models: loose GGUFs, LM Studio's layout, and one in ten as safetensors."""
    template = {"tokenizer.chat_template": "{{ messages }}"}
    gguf = made_up.gguf(folder.parent / "8b.gguf", made_up.LLAMA_8B, general=template)
    safetensors = made_up.folder(folder.parent / "8b", made_up.LLAMA_8B, shards=4)
    for number in range(MODELS):
        name = f"llama-{number}"
        if number % 10 == 0:
            shutil.copytree(safetensors, folder / name, copy_function=os.link)
            continue
        place = folder / "publisher" / f"{name}-GGUF" if number % 2 else folder
        place.mkdir(parents=True, exist_ok=True)
        os.link(gguf, place / f"{name}-Q4_K_M.gguf")


def start(work: Path, models: Path, expected: int, *, idle: bool = False) -> dict[str, float]:
    began = time.perf_counter()
    with running_gateway(work, args=["--models-dir", str(models)]) as gateway:
        assert len(gateway.http.get("/v1/models").json()["data"]) == expected
        figures = {"listed": time.perf_counter() - began}
        gateway.wait_until_ready()
        figures["ready"] = time.perf_counter() - began
        if idle:
            time.sleep(3)
            process = psutil.Process(gateway.process.pid)
            before = sum(process.cpu_times()[:2])
            time.sleep(IDLE_SECONDS)
            figures["idle"] = (sum(process.cpu_times()[:2]) - before) / IDLE_SECONDS
            figures["MiB"] = process.memory_info().rss / 2**20
    return figures


def world_with(idle_models: int) -> World:
    world = scenarios.together(SETS["A"])
    spec = replace(world.scheduler._replicas[0].spec, preload=False, resident=False)
    others = [replace(spec, id=1000 + n, model=f"idle-{n}") for n in range(idle_models)]
    world.scheduler.add(others, world.now)
    world.run(world.now + 2)  # A model counts as being at rest within a second.
    return world


def main() -> None:
    targets = Targets()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ |= {"GEARSHIFT_CACHE_DIR": name, "GEARSHIFT_STATE_DIR": name}
        os.environ["PYTHONPYCACHEPREFIX"] = name  # The first start writes the bytecode.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        made_up.gguf(folder / "one" / "tiny.gguf", made_up.TINY)
        fill(models := folder / "models")
        one = start(folder, folder / "one", 1, idle=True)
        print(f"       a first start, seconds: {start(folder, models, MODELS)['listed']:.1f}")
        warm = [start(folder, models, MODELS, idle=not n) for n in range(WARM_STARTS)]
        listed, ready = (
            statistics.median(each[key] for each in warm) for key in ("listed", "ready")
        )
        targets.at_most(f"a warm start lists {MODELS} models, seconds", listed, 3, ".2f")
        print(f"       and has planned them all, seconds: {ready:.2f}")
        print(f"       idle, share of a core: {warm[0]['idle']:.1%}; with one: {one['idle']:.1%}")
        print(f"       memory, MiB: {warm[0]['MiB']:.0f}; with one: {one['MiB']:.0f}")
        began = time.perf_counter()
        command = [*GEARSHIFT, "list", "--models-dir", str(models)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        print(f"       gearshift list, seconds: {time.perf_counter() - began:.2f}")

    for what, queued in (("a request", 0), ("a queued request", 26)):
        alone, among = (microseconds(world_with(count), queued) for count in (0, MODELS))
        targets.at_most(
            f"scheduling {what}, over its cost with no others", among / alone, 1.25, ".2f"
        )
    alone, among = (idle_tick_microseconds(world_with(count)) for count in (0, MODELS))
    print(f"       an idle tick, µs: {among:.0f}; with one model: {alone:.0f}")
    targets.exit()


if __name__ == "__main__":
    main()
