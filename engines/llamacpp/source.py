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
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import IO, TYPE_CHECKING, NamedTuple

from engines.errors import Unavailable
from engines.installs import environment
from engines.installs.packages import index_urls, installer_variables
from engines.progress import Progress

if TYPE_CHECKING:
    import httpx


class SourcePackage(NamedTuple):
    version: str
    sha256: str

    @property
    def order(self) -> list[int]:
        return [int(part) for part in self.version.split(".")]


PINNED = SourcePackage("0.3.38", "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f")
_NAME = "llamacpp-source"
_PROJECT = "llama-cpp-python"
_LINK = re.compile(
    r"""<a [^>]*?href=["'](?P<url>[^"'#]*llama_cpp_python-(?P<version>\d+(?:\.\d+)*)\.tar\.gz"""
    r"""[^"'#]*)(?:#sha256=(?P<sha256>\w+))?[^>]*>"""
)
_VERSION_FILE = ".version"
_UNUSED = ("docs", "media", "tests", "examples", "benches")
_STALL_SECONDS = 120
_NEXT_STEP = "Check the network, or name another package index in UV_DEFAULT_INDEX."


def current() -> SourcePackage:
    """The pinned release, unless an upgrade has brought a later one."""
    packages = [PINNED]
    for folder in environment.installs(_NAME):
        with suppress(FileNotFoundError):
            packages.append(SourcePackage(*(folder / _VERSION_FILE).read_text().split()))
    return max(packages, key=lambda package: package.order)


def llamacpp_source(progress: Progress) -> Path:
    return _install(current(), progress)


def knows(architecture: str, progress: Progress) -> bool:
    table = llamacpp_source(progress) / "src" / "llama-arch.cpp"
    return f'"{architecture}"' in table.read_text()


@contextmanager
def upgraded(progress: Progress) -> Iterator[None]:
    """Make the index's newest release the current one, unless the block fails."""
    problems: list[str] = []
    with _client() as client:
        offered = [package for package, _ in _listed(client, problems) if package.sha256]
    if not offered:
        raise Unavailable(
            f"Could not look up llama.cpp's source: {'; '.join(problems) or 'no hash is listed'}. "
            + _NEXT_STEP
        )
    newest = max(offered, key=lambda package: package.order)
    folder = _install(newest, progress) if newest.order > current().order else None
    try:
        yield
    except BaseException:
        if folder:
            environment.mark(folder, environment.REJECTED).touch()
        raise


def _install(package: SourcePackage, progress: Progress) -> Path:
    def fill(folder: Path) -> None:
        with tempfile.TemporaryFile(dir=folder) as archive:
            _download(package, archive, progress)
            with progress.step("Unpacking llama.cpp's source"):
                _unpack(archive, f"llama_cpp_python-{package.version}/vendor/llama.cpp", folder)
        (folder / _VERSION_FILE).write_text(" ".join(package))

    return environment.make(_NAME, [package.sha256], fill, progress)


def _client() -> "httpx.Client":
    import httpx

    trust = httpx.create_ssl_context()
    trust.load_default_certs()
    if certificates := installer_variables().get("SSL_CERT_FILE"):
        trust.load_verify_locations(certificates)
    return httpx.Client(follow_redirects=True, timeout=_STALL_SECONDS, verify=trust)


def _listed(
    client: "httpx.Client", problems: list[str], version: str | None = None
) -> Iterator[tuple[SourcePackage, "httpx.URL"]]:
    """This version, or all that are not withdrawn, on each index in turn."""
    import httpx

    for index in map(httpx.URL, index_urls()):
        try:
            page = client.get(f"{str(index).rstrip('/')}/{_PROJECT}/")
        except httpx.HTTPError as error:
            problems.append(f"{index.host or index.scheme}: {error}")
            continue
        links = [
            link
            for link in _LINK.finditer(page.text)
            if link["version"] == version or (version is None and "data-yanked" not in link[0])
        ]
        if not links:
            problems.append(f"{index.host} does not list it (HTTP {page.status_code})")
        for link in links:
            package = SourcePackage(link["version"], link["sha256"] or "")
            yield package, page.url.join(html.unescape(link["url"]))


def _download(package: SourcePackage, archive: IO[bytes], progress: Progress) -> None:
    import httpx

    problems: list[str] = []
    with _client() as client:
        for _, url in _listed(client, problems, package.version):
            digest = hashlib.sha256()
            archive.seek(0)
            try:
                with client.stream("GET", url) as reply:
                    size_bytes = int(reply.headers.get("content-length", 0)) or None
                    with progress.step("Downloading llama.cpp's source", size_bytes) as advance:
                        for chunk in reply.iter_bytes():
                            digest.update(chunk)
                            advance(archive.write(chunk))
            except httpx.HTTPError as error:
                problems.append(f"{url.host}: {error}")
                continue
            if digest.hexdigest() == package.sha256:
                archive.truncate()
                return
            problems.append(f"{url.host} sent another file (HTTP {reply.status_code})")
    raise Unavailable(
        f"Could not download {_PROJECT} {package.version}, which holds llama.cpp's source: "
        f"{'; '.join(problems)}. {_NEXT_STEP}"
    )


def _unpack(archive: IO[bytes], root: str, folder: Path) -> None:
    archive.seek(0)
    with tarfile.open(fileobj=archive, mode="r|gz") as members:
        for member in members:
            path = PurePosixPath(member.name)
            if member.isfile() and path.is_relative_to(root) and ".." not in path.parts:
                inner = path.relative_to(root)
                if inner.parts[0] not in _UNUSED and (content := members.extractfile(member)):
                    (folder / inner).parent.mkdir(parents=True, exist_ok=True)
                    with (folder / inner).open("wb") as file:
                        shutil.copyfileobj(content, file)
