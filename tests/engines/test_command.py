import asyncio
import stat
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from engines.errors import OutOfMemory, StartFailed, Unavailable
from engines.messages import EngineMetrics
from gateway.config.errors import ConfigError
from tests.support.asking import ask, chat
from tests.support.gateway import SIM_ENGINE, sim_variant
from tests.support.launching import launch_of, spec_of, started


def shell(script):
    return {"engine": "command", "command": ["sh", "-c", script, "{socket}"]}


async def test_a_socket_is_private_short_and_removed(tmp_path, monkeypatch):
    (deep := tmp_path / ("x" * 110)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(deep))
    async with started(launch_of(sim_variant(sim={"outside_load": 3}), tmp_path)) as instance:
        assert (await ask(instance, chat("Hi", max_tokens=2))).text == " w0 w1"
        assert await instance.metrics() == EngineMetrics(3, 0, 3 / 64)
        folder = Path(instance.client.address).parent
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert not folder.exists() and not psutil.pid_exists(instance.pid)


async def test_a_stop_command_runs_once_while_the_server_is_still_up(tmp_path):
    note = ["sh", "-c", 'kill -0 "$1" && echo "$2" >> "$0"', f"{tmp_path}/ran", "{pid}", "{socket}"]
    async with started(launch_of(sim_variant(stop_command=note), tmp_path)) as instance:
        await instance.stop()
    assert (tmp_path / "ran").read_text() == f"{instance.client.address}\n"
    assert not psutil.pid_exists(instance.pid)


async def test_a_stop_command_that_fails_leaves_nothing_running(tmp_path, caplog):
    variant = sim_variant(stop_command=str(tmp_path / "absent"))
    async with started(launch_of(variant, tmp_path)) as instance:
        pass
    assert "`stop_command` failed" in caplog.text and not psutil.pid_exists(instance.pid)


async def test_a_port_may_be_given_through_the_environment_and_secrets_are_not(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("OPEN_SESAME", "hush")
    command = ["sh", "-c", 'exec "$0" "$1" --port $PORT', sys.executable, str(SIM_ENGINE)]
    launch = launch_of(
        {"engine": "command", "command": command, "env": {"PORT": "{port}"}}, tmp_path
    )
    async with started(replace(launch, withheld=frozenset({"OPEN_SESAME"}))) as instance:
        assert (await ask(instance, chat("Hi", max_tokens=1))).text == " w0"
        variables = psutil.Process(instance.pid).environ()
    assert "OPEN_SESAME" not in variables and variables["CUDA_VISIBLE_DEVICES"] == ""


@pytest.mark.parametrize(
    ("script", "kind", "words"),
    [
        (
            "echo Loading; echo 'error: no such weights'; echo Bye; exit 3",
            StartFailed,
            "3: error: no such",
        ),
        ("echo 'cudaMalloc failed: out of memory'; exit 1", OutOfMemory, "cudaMalloc"),
        ("echo 'ValueError: Free memory on device is less'; exit 1", OutOfMemory, "Free memory"),
        ("kill -9 $$", OutOfMemory, "signal 9"),
    ],
)
async def test_a_failed_start_gives_the_cause_and_the_log(tmp_path, script, kind, words):
    with pytest.raises(StartFailed, match=rf"{words}.*engine\.log") as raised:
        async with started(launch_of(shell(script), tmp_path)):
            pass
    assert type(raised.value) is kind


@pytest.mark.parametrize("ending", ["timeout", "cancelled"])
async def test_a_start_that_is_given_up_leaves_nothing(tmp_path, ending):
    launch = launch_of(shell('echo $$ "$0"; exec sleep 600'), tmp_path)
    launch = replace(launch, timeout_seconds=1 if ending == "timeout" else 600)
    starting = asyncio.create_task(started(launch).__aenter__())
    while not (launch.log_file.exists() and launch.log_file.read_text()):  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    if ending == "cancelled":
        starting.cancel()
    with pytest.raises(StartFailed if ending == "timeout" else asyncio.CancelledError):
        await starting
    pid, socket = launch.log_file.read_text().split()
    assert not psutil.pid_exists(int(pid)) and not Path(socket).parent.exists()


def test_a_missing_program_is_unavailable(tmp_path):
    with pytest.raises(Unavailable, match="not on PATH"):
        launch_of({"engine": "command", "command": ["no-such-server", "{port}"]}, tmp_path)


def test_a_command_must_say_where_it_listens():
    with pytest.raises(ConfigError, match="give its `url`"):
        spec_of({"engine": "command", "command": ["my-server", "--port", "8080"]})
