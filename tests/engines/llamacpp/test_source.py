import hashlib
import io
import tarfile

import pytest

from engines.errors import Unavailable
from engines.llamacpp import source
from engines.progress import Progress

ROOT = f"llama_cpp_python-{source.PINNED.version}"


@pytest.fixture
def archive(index, cache):
    (index / "llama-cpp-python").mkdir()
    path = index / "llama-cpp-python" / f"{ROOT}.tar.gz"
    with tarfile.open(path, "w:gz") as package:
        for name in ("setup.py", "vendor/llama.cpp/src/a.cpp", "vendor/llama.cpp/docs/a.md"):
            package.addfile(tarfile.TarInfo(f"{ROOT}/{name}"), io.BytesIO())
    return path


def test_the_source_comes_from_the_users_index_and_only_once(archive, monkeypatch):
    digest = hashlib.sha256(archive.read_bytes()).hexdigest()
    monkeypatch.setattr(source, "PINNED", source.PINNED._replace(sha256=digest))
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


def test_an_upgrade_takes_the_newest_release_unless_what_follows_fails(index, cache):
    (project := index / "llama-cpp-python").mkdir()
    links = []
    for version, more in (("0.9.0", ""), ("0.10.0", ""), ("0.11.0", " data-yanked")):
        path = project / f"llama_cpp_python-{version}.tar.gz"
        with tarfile.open(path, "w:gz") as package:
            package.addfile(tarfile.TarInfo(f"llama_cpp_python-{version}/vendor/llama.cpp/a.cpp"))
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        links.append(f'<a href="{path.name}#sha256={digest}"{more}>{path.name}</a>')
    (project / "index.html").write_text("\n".join(links))

    with pytest.raises(KeyboardInterrupt), source.upgraded(Progress()):
        raise KeyboardInterrupt
    assert source.current() == source.PINNED
    with source.upgraded(Progress()):
        assert (source.llamacpp_source(Progress()) / "a.cpp").exists()
    assert source.current().version == "0.10.0"
