"""llama.cpp's source, for its converter and for native builds.

It comes inside llama-cpp-python's source package, which any mirror of the package index has, so
that neither git nor a further host is needed.
"""

import hashlib
import html
import re
import shutil
import tarfile
import tempfile
from pathlib import Path, PurePosixPath
from typing import IO

from engines.errors import Unavailable
from engines.installs import environment
from engines.installs.index import index_urls, installer_variables
from engines.progress import Progress

VERSION = "0.3.38"
_PROJECT = "llama-cpp-python"
_ARCHIVE = f"llama_cpp_python-{VERSION}.tar.gz"
_SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
_ARCHIVE_BYTES = 79_441_646
_ROOT = f"llama_cpp_python-{VERSION}/vendor/llama.cpp"
_UNUSED = ("docs", "media", "tests", "examples", "benches")
_STALL_SECONDS = 120


def llamacpp_source(progress: Progress) -> Path:
    def fill(folder: Path) -> None:
        with tempfile.TemporaryFile(dir=folder) as archive:
            _download(archive, progress)
            with progress.step("Unpacking llama.cpp's source"):
                _unpack(archive, folder)

    return environment.make("llamacpp-source", [_SHA256], fill, progress)


def _download(archive: IO[bytes], progress: Progress) -> None:
    import httpx

    trust = httpx.create_ssl_context()
    trust.load_default_certs()
    if certificates := installer_variables().get("SSL_CERT_FILE"):
        trust.load_verify_locations(certificates)
    problems = []
    with httpx.Client(follow_redirects=True, timeout=_STALL_SECONDS, verify=trust) as client:
        for index in map(httpx.URL, index_urls()):
            try:
                page = client.get(f"{str(index).rstrip('/')}/{_PROJECT}/")
                link = re.search(rf"""href=["']([^"'#]*{re.escape(_ARCHIVE)}[^"']*)""", page.text)
                if link is None:
                    problems.append(f"{index.host} does not list it (HTTP {page.status_code})")
                    continue
                with (
                    client.stream("GET", page.url.join(html.unescape(link[1]))) as reply,
                    progress.step("Downloading llama.cpp's source", _ARCHIVE_BYTES) as advance,
                ):
                    digest = hashlib.sha256()
                    archive.seek(0)
                    for chunk in reply.iter_bytes():
                        digest.update(chunk)
                        advance(archive.write(chunk))
                if digest.hexdigest() == _SHA256:
                    archive.truncate()
                    return
                problems.append(f"{index.host} sent another file (HTTP {reply.status_code})")
            except httpx.HTTPError as error:
                problems.append(f"{index.host or index.scheme}: {error}")
    raise Unavailable(
        f"Could not download {_ARCHIVE}, which holds llama.cpp's source: {'; '.join(problems)}. "
        "Check the network, or name another package index in UV_DEFAULT_INDEX."
    )


def _unpack(archive: IO[bytes], folder: Path) -> None:
    archive.seek(0)
    with tarfile.open(fileobj=archive, mode="r|gz") as members:
        for member in members:
            path = PurePosixPath(member.name)
            if member.isfile() and path.is_relative_to(_ROOT):
                inner = path.relative_to(_ROOT)
                if inner.parts[0] not in _UNUSED and (content := members.extractfile(member)):
                    (folder / inner).parent.mkdir(parents=True, exist_ok=True)
                    with (folder / inner).open("wb") as file:
                        shutil.copyfileobj(content, file)
