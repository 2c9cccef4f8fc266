import os
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path

import pytest

from gateway.systemd import notify, watchdog_seconds
from tests.support.gateway import running_gateway, sim_variant


@pytest.fixture
def manager():
    """The socket that systemd would listen on. pytest's folders are too long a name for one."""
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener,
    ):
        listener.bind(str(Path(folder) / "notify"))
        listener.settimeout(60)
        yield listener


def next_state(manager):
    while (state := manager.recv(4096).decode().split("\n")[0]) == "WATCHDOG=1":
        pass
    return state


def test_a_reload_is_stamped_with_the_monotonic_clock(manager, monkeypatch):
    monkeypatch.setenv("NOTIFY_SOCKET", manager.getsockname())
    before = time.monotonic_ns() // 1000
    notify("RELOADING=1")
    state, _, stamp = manager.recv(4096).decode().partition("\nMONOTONIC_USEC=")
    assert state == "RELOADING=1"
    assert before <= int(stamp) <= time.monotonic_ns() // 1000


@pytest.mark.skipif(sys.platform != "linux", reason="abstract sockets are Linux's")
def test_an_abstract_socket_is_reached(monkeypatch):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(f"\0gearshift-test-{os.getpid()}")
        monkeypatch.setenv("NOTIFY_SOCKET", f"@gearshift-test-{os.getpid()}")
        notify("READY=1")
        assert listener.recv(4096, socket.MSG_DONTWAIT) == b"READY=1"


def test_a_socket_that_is_gone_is_only_a_warning(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("NOTIFY_SOCKET", str(tmp_path / "gone"))
    notify("READY=1")
    assert "Could not tell systemd" in caplog.text


@pytest.mark.parametrize(
    ("microseconds", "ours", "seconds"),
    [("60000000", True, 30), ("60000000", False, None), ("0", True, None), ("", True, None)],
)
def test_the_watchdog_is_fed_twice_a_period_if_it_watches_us(
    monkeypatch, microseconds, ours, seconds
):
    monkeypatch.setenv("WATCHDOG_USEC", microseconds)
    monkeypatch.setenv("WATCHDOG_PID", str(os.getpid() if ours else os.getppid()))
    assert watchdog_seconds() == seconds


def test_a_real_gateway_reports_its_whole_life(manager, tmp_path):
    config = {"models": {"m": {"variants": {"sim": sim_variant()}}}}
    env = {"NOTIFY_SOCKET": manager.getsockname(), "WATCHDOG_USEC": "1000000"}
    with running_gateway(tmp_path, config, env=env) as gateway:
        assert next_state(manager) == "READY=1"
        assert gateway.http.get("/health").is_success
        assert [manager.recv(4096), manager.recv(4096)] == [b"WATCHDOG=1"] * 2

        # systemd waits for READY=1 after a reload, whether or not the file was good.
        for text in (gateway.config_file.read_text(), "models: ["):
            gateway.config_file.write_text(text)
            gateway.process.send_signal(signal.SIGHUP)
            assert [next_state(manager), next_state(manager)] == ["RELOADING=1", "READY=1"]
    assert next_state(manager) == "STOPPING=1"
