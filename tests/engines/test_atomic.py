import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from engines.atomic import is_whole, make_once, write_atomically
from engines.progress import Progress


def test_a_write_that_fails_leaves_the_old_content_alone(tmp_path, monkeypatch):
    path = tmp_path / "new folder" / "profile.json"
    write_atomically(path, b"old")

    def full_disk(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        write_atomically(path, b"new")
    assert {p: p.read_bytes() for p in path.parent.iterdir()} == {path: b"old"}


def test_a_folder_wanted_by_many_at_once_is_made_once(tmp_path):
    folder, makings = tmp_path / "engine", []

    def make():
        makings.append(folder)
        time.sleep(0.05)
        (folder / "program").touch()

    def want(_):
        return (make_once(folder, make, Progress()) / "program").exists()

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(want, range(4)))
    assert len(makings) == 1


def test_an_interrupted_making_leaves_nothing(tmp_path):
    folder = tmp_path / "engine"

    def make():
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        make_once(folder, make, Progress())
    assert not folder.exists()


def kill_while_making(folder):
    die = """if True:
        import os, pathlib, sys
        from engines.atomic import Progress, make_once
        folder = pathlib.Path(sys.argv[1])
        make_once(folder, lambda: ((folder / "half").touch(), os._exit(9)), Progress())
    """
    assert subprocess.run([sys.executable, "-c", die, folder]).returncode == 9


def test_what_a_killed_maker_left_counts_for_nothing(tmp_path):
    folder = tmp_path / "engine"
    kill_while_making(folder)
    assert not is_whole(folder)
    make_once(folder, (folder / "program").touch, Progress())
    assert is_whole(folder)
    assert not (folder / "half").exists()


def test_abandoned_folders_are_cleared_and_no_others(tmp_path):
    (tmp_path / "foreign").mkdir()
    make_once(tmp_path / "whole", lambda: None, Progress())

    def meanwhile():
        kill_while_making(tmp_path / "abandoned")
        make_once(tmp_path / "new", lambda: None, Progress())
        assert (tmp_path / "under way").exists()

    make_once(tmp_path / "under way", meanwhile, Progress())
    left = {path.name for path in tmp_path.iterdir() if path.is_dir()}
    assert left == {"foreign", "whole", "under way", "new"}
