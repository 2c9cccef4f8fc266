import sys
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import pytest

from engines import activity
from engines.atomic import locked
from engines.installs.commands import run
from engines.progress import Progress
from tests.support.gateway import eventually


def followed(pool, work):
    def in_its_thread():
        activity.follow(watcher)
        work()

    watcher = activity.Activity()
    return watcher, pool.submit(copy_context().run, in_its_thread)


def test_a_converter_that_has_hung_is_seen_to_be_inactive_and_can_be_aborted():
    with ThreadPoolExecutor() as pool:
        watcher, outcome = followed(pool, lambda: run(["sh", "-c", "sleep 600; true"]))
        eventually(lambda: watcher.inactive_seconds() > 0.1)
        watcher.abort()
        with pytest.raises(activity.Aborted):
            outcome.result()


def test_work_in_a_child_process_counts():
    spin = ["sh", "-c", '"$0" -c "while True: pass"; true', sys.executable]
    with ThreadPoolExecutor() as pool:
        watcher, _ = followed(pool, lambda: run(spin))
        readings = []
        eventually(lambda: readings.append(watcher.inactive_seconds()) or len(readings) > 12)
        watcher.abort()
    assert 0 in readings[6:]


def test_a_process_that_only_spins_is_soon_seen_to_be_inactive(monkeypatch):
    monkeypatch.setattr(activity, "SPIN_SECONDS", 0.1)
    with ThreadPoolExecutor() as pool:
        watcher, _ = followed(pool, lambda: run(["sh", "-c", "while :; do :; done"]))
        try:
            eventually(lambda: watcher.inactive_seconds() > 0.3)
        finally:
            watcher.abort()


def test_a_wait_for_anothers_download_can_be_aborted(tmp_path):
    def wait():
        with locked(tmp_path / "lock", Progress()):
            pass

    with locked(tmp_path / "lock", Progress()), ThreadPoolExecutor() as pool:
        watcher, outcome = followed(pool, wait)
        watcher.abort()
        with pytest.raises(activity.Aborted):
            outcome.result()
