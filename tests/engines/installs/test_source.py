import hashlib
import io
import tarfile

import pytest

from engines.errors import Unavailable
from engines.installs import source
from engines.progress import Progress

ROOT = f"llama_cpp_python-{source.VERSION}"


@pytest.fixture
def archive(index, cache):
    (index / "llama-cpp-python").mkdir()
    path = index / "llama-cpp-python" / f"{ROOT}.tar.gz"
    with tarfile.open(path, "w:gz") as package:
        for name in ("setup.py", "vendor/llama.cpp/src/a.cpp", "vendor/llama.cpp/docs/a.md"):
            package.addfile(tarfile.TarInfo(f"{ROOT}/{name}"), io.BytesIO())
    return path


def test_the_source_comes_from_the_users_index_and_only_once(archive, monkeypatch):
    monkeypatch.setattr(source, "_SHA256", hashlib.sha256(archive.read_bytes()).hexdigest())
    tree = source.llamacpp_source(Progress())
    assert list(tree.rglob("*.[cmp]*[pdy]")) == [tree / "src" / "a.cpp"]
    archive.unlink()
    assert source.llamacpp_source(Progress()) == tree


def test_an_archive_other_than_the_pinned_one_is_not_unpacked(archive, cache):
    with pytest.raises(Unavailable, match="sent another file"):
        source.llamacpp_source(Progress())
    assert not list(cache.rglob("a.cpp"))


def test_an_index_without_it_is_named(index, cache):
    with pytest.raises(Unavailable, match=r"127\.0\.0\.1 does not list it.*UV_DEFAULT_INDEX"):
        source.llamacpp_source(Progress())
