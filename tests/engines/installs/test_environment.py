"""With the real uv, against an index on loopback."""

import errno
import subprocess
import zipfile
from unittest.mock import Mock

import pytest

from engines.errors import Unavailable
from engines.installs.environment import installed, python_environment
from tests.support.progress import Recorder


@pytest.fixture(autouse=True)
def _published(index, cache):
    (index / "motor").mkdir()
    for version in (1, 2):
        with zipfile.ZipFile(index / f"motor/motor-{version}-py3-none-any.whl", "w") as wheel:
            info = f"motor-{version}.dist-info"
            wheel.writestr("motor.py", f"print({version})")
            metadata = f"Metadata-Version: 2.1\nName: motor\nVersion: {version}\n"
            wheel.writestr(f"{info}/METADATA", metadata)
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{info}/RECORD", "")


def install(version, check="import motor", progress=None):
    return python_environment("motor", [f"motor=={version}"], progress or Recorder(), check)


def version_in_use():
    return int(subprocess.check_output([installed("motor"), "-c", "import motor"]))


def test_an_environment_is_made_once_from_the_index_that_pip_is_set_to():
    assert installed("motor") is None
    python = install(1)
    progress = Recorder()
    assert install(1, progress=progress) == python == installed("motor")
    assert (version_in_use(), progress.lines) == (1, [])


def test_the_version_last_asked_for_is_the_one_in_use():
    for version in (1, 2, 1):
        install(version)
        assert version_in_use() == version


@pytest.mark.parametrize(
    ("version", "check", "complaint"),
    [(3, None, "motor==3"), (2, "import torch", "No module named 'torch'")],
)
def test_an_upgrade_that_fails_says_why_and_leaves_the_old_install(version, check, complaint):
    install(1)
    with pytest.raises(Unavailable, match=complaint):
        install(version, check)
    assert version_in_use() == 1


def test_an_environment_that_has_lost_its_python_is_made_again():
    install(1).unlink()
    assert installed("motor") is None
    install(1)
    assert version_in_use() == 1


def test_a_cache_that_cannot_be_written_is_explained(cache):
    cache.write_text("a file")
    with pytest.raises(Unavailable, match="GEARSHIFT_CACHE_DIR"):
        install(1)


def test_what_a_read_only_cache_holds_can_be_used(monkeypatch):
    python = install(1)
    with monkeypatch.context() as patch:
        # Such a file system refuses even to delete a file that is not there.
        for change in ("os.unlink", "os.utime"):
            patch.setattr(change, Mock(side_effect=OSError(errno.EROFS, "Read-only file system")))
        assert install(1) == python
