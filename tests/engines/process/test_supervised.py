import asyncio
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from engines.errors import StartFailed
from engines.process import Process
from tests.support.gateway import alive, eventually

ROOT = Path(__file__).parents[3]
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")

# A child that ignores SIGTERM, and on Linux an orphan in a session of its own too.
STUBBORN = "(trap '' TERM; exec sleep 600) & echo $!; "
ESCAPED = "(setsid sleep 600 & echo $!); " if sys.platform == "linux" else "echo $$; "


async def shell(script, log_file, **options):
    return await Process.spawn(["sh", "-c", script], env=os.environ, log_file=log_file, **options)


def family(log_file, count):
    """The processes whose ids a script has printed."""
    eventually(lambda: log_file.exists() and log_file.read_text().count("\n") == count)
    return [psutil.Process(int(pid)) for pid in log_file.read_text().split()]


async def test_stop_asks_first_and_may_be_repeated(tmp_path):
    script = "trap 'echo Tidied; exit 0' TERM; echo $$; while :; do sleep 0.05; done"
    process = await shell(script, tmp_path / "log")
    [engine] = family(tmp_path / "log", 1)
    assert os.getpgid(engine.pid) == engine.pid == process.pid
    await asyncio.gather(process.stop(), process.stop())
    await process.stop()
    assert process.status == 0 and "Tidied" in (tmp_path / "log").read_text()


async def test_the_children_of_a_dead_engine_are_reaped(tmp_path):
    process = await shell(STUBBORN + ESCAPED + "echo $$; exec sleep 600", tmp_path / "log")
    *children, engine = family(tmp_path / "log", 3)
    engine.kill()
    assert "signal 9" in await process.wait()
    eventually(lambda: not any(child.is_running() for child in children))  # Unasked.
    await process.stop()


def test_nothing_outlives_a_gateway_that_is_killed(tmp_path):
    gateway = """
import asyncio, os, pathlib, sys
from engines.process import Process
async def main():
    log, folder = map(pathlib.Path, sys.argv[2:])
    argv = ["sh", "-c", sys.argv[1]]
    process = await Process.spawn(argv, env=os.environ, log_file=log, folder=folder)
    await process.wait()
asyncio.run(main())
"""
    (folder := tmp_path / "socket").mkdir()
    script = STUBBORN + ESCAPED + "trap '' TERM; echo $$; exec sleep 600"
    command = [sys.executable, "-c", gateway, script, tmp_path / "log", folder]
    with subprocess.Popen(command, cwd=ROOT) as running:
        try:
            processes = family(tmp_path / "log", 3)
            warden = processes[-1].parent()
        finally:
            running.kill()
    eventually(lambda: not any(map(alive, [warden, *processes])))
    assert not folder.exists()


async def test_an_engine_does_not_outlive_its_warden(tmp_path):
    process = await shell(STUBBORN + "echo $$; exec sleep 600", tmp_path / "log")
    processes = family(tmp_path / "log", 2)
    processes[-1].parent().kill()
    assert "supervising process died" in await process.wait()
    eventually(lambda: not any(map(alive, processes)))


async def test_a_program_that_cannot_run_fails_at_once(tmp_path):
    (program := tmp_path / "server").write_text("not executable")
    with pytest.raises(StartFailed, match="Permission denied"):
        await Process.spawn([str(program)], env={}, log_file=tmp_path / "log")


@linux
async def test_a_full_disk_neither_stalls_an_engine_nor_hides_its_cause():
    script = "yes 'A line of the log' | head -c 3000000; echo; echo 'Error: at last'; exit 1"
    process = await shell(script, Path("/dev/full"))
    assert await process.wait() == "sh exited with status 1: Error: at last"
