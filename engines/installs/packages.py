"""Python packages: what an environment holds, and what the index offers.

The index is reached as the user's own tools reach it: same mirror, same certificates.
"""

import configparser
import os
import re
import ssl
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import platformdirs

from engines.errors import Unavailable
from engines.folders import cache_dir
from engines.installs.commands import CommandFailed, run

_SITE = "lib*/python3*/*-packages"


def uv(*arguments: str | Path, consume: Callable[[str], bool] = lambda _: False) -> str:
    """Run the uv that the gateway depends on. Raises `CommandFailed`."""
    from uv import find_uv_bin

    # uv would heed the configuration of whatever project the current folder belongs to.
    command = [find_uv_bin(), "--directory", os.sep, "--color", "never", *arguments]
    return run(command, env=installer_variables(), consume=consume)


def index_urls() -> list[str]:
    """Every index that uv would ask, in its order."""
    told = uv("pip", "compile", "--offline", "--emit-index-url", "-p", sys.executable, os.devnull)
    options = [line.partition(" ") for line in told.splitlines()]
    wanted = ("--extra-index-url", "--index-url")
    return [url for name in wanted for option, _, url in options if option == name]


def installer_variables() -> dict[str, str]:
    """What to add to the environment of uv and rattler. What the user has set stays as it is.

    Neither reads the mirror or the certificates that pip and requests were given. Their caches go
    beside the environments, so that files can be linked, and one folder holds all there is.
    """
    system = ssl.get_default_verify_paths()
    wanted = {
        "UV_DEFAULT_INDEX": None if os.environ.get("UV_INDEX_URL") else _pip_setting("index-url"),
        "SSL_CERT_FILE": _pip_setting("cert") or os.environ.get("REQUESTS_CA_BUNDLE"),
        "UV_SYSTEM_CERTS": "1" if system.cafile or sys.platform == "darwin" else None,
        "UV_CACHE_DIR": str(cache_dir() / "packages" / "uv"),
        "RATTLER_CACHE_DIR": str(cache_dir() / "packages" / "rattler"),
    }
    return {name: value for name, value in wanted.items() if value and not os.environ.get(name)}


def _pip_setting(key: str) -> str | None:
    files = configparser.RawConfigParser(strict=False)
    for path in _pip_files():
        with suppress(configparser.Error, UnicodeError):  # pip cannot be using such a file either
            files.read(path, encoding="utf-8-sig")
    return (
        os.environ.get(f"PIP_{key.upper().replace('-', '_')}")
        or files.get("install", key, fallback=None)
        or files.get("global", key, fallback=None)
    )


def _pip_files() -> list[Path]:
    """From the weakest to the strongest, as in pip's manual."""
    folders = [
        platformdirs.site_config_path("pip"),
        Path("/etc"),
        Path("~/.pip").expanduser(),
        Path("~/.config/pip").expanduser(),
        platformdirs.user_config_path("pip"),
        Path(sys.prefix),
    ]
    named = os.environ.get("PIP_CONFIG_FILE")
    if named == os.devnull:
        return []
    return [folder / "pip.conf" for folder in folders] + ([Path(named)] if named else [])


def version_in(prefix: Path, name: str) -> str | None:
    """Read from the package's metadata, since importing an engine takes many seconds."""
    record = next(prefix.glob(f"{_SITE}/{name}-*.dist-info"), None)
    return record.stem.removeprefix(f"{name}-") if record else None


def torch_cuda(prefix: Path) -> tuple[int, int] | None:
    """The CUDA that its torch was built for, if it was built for any."""
    file = next(prefix.glob(f"{_SITE}/torch/version.py"), None)
    found = file and re.search(r"^cuda\b.*= ['\"](\d+)\.(\d+)", file.read_text(), re.MULTILINE)
    return (int(found[1]), int(found[2])) if found else None


def numbers(version: str) -> tuple[int, ...]:
    """For comparing releases. A local part, such as +cu128, does not count."""
    return tuple(map(int, re.findall(r"\d+", version.partition("+")[0])))


def newest(
    name: str, requirements: Sequence[str], cuda: tuple[int, int], python: str | None = None
) -> str:
    """The newest release of `name` that suits the requirements, the Python and a driver's CUDA."""
    # torch depends on one of these from CUDA 13 on. A driver runs any CUDA of its major version.
    limits = [f"{runtime}<{cuda[0] + 1}" for runtime in ("cuda-toolkit", "nvidia-cuda-runtime")]
    interpreter = ("--python-version", python) if python else ("--python", sys.executable)
    with TemporaryDirectory() as folder:
        wanted, allowed, chosen = (Path(folder, file) for file in ("in", "limits", "out"))
        wanted.write_text("\n".join(requirements))
        allowed.write_text("\n".join(limits))
        try:
            # Without --refresh, uv would go by a listing that it fetched earlier.
            options = ("--refresh-package", name, "--constraint", allowed, "--output-file", chosen)
            uv("pip", "compile", "--quiet", *interpreter, *options, wanted)
        except CommandFailed as error:
            raise Unavailable(f"Found no release of {name} for this machine:\n{error}") from error
        version: str = re.findall(rf"^{name}==([^\s+]+)", chosen.read_text(), re.MULTILINE)[0]
    return version
