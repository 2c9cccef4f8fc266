"""The user's own Python package index, as uv or pip is configured to find it."""

import configparser
import os
import sys
from collections.abc import Callable
from pathlib import Path

import platformdirs

from engines.installs.tethered import run

# For each of pip's settings, the variables that mean the same to uv. The first is the one we set.
_SETTINGS = {
    "index-url": ("UV_DEFAULT_INDEX", "UV_INDEX_URL"),
    "cert": ("SSL_CERT_FILE",),
}


def uv(*arguments: str | Path, consume: Callable[[str], bool] = lambda _: False) -> str:
    """Run the uv that the gateway depends on. Raises `CommandFailed`."""
    from uv import find_uv_bin

    # uv would heed the configuration of whatever project the current folder belongs to.
    command = [find_uv_bin(), "--directory", os.sep, "--color", "never", *arguments]
    return run(command, env=pip_settings(), consume=consume)


def index_urls() -> list[str]:
    """Every index that uv would ask, in its order."""
    told = uv("pip", "compile", "--offline", "--emit-index-url", "-p", sys.executable, os.devnull)
    options = [line.partition(" ") for line in told.splitlines()]
    wanted = ("--extra-index-url", "--index-url")
    return [url for name in wanted for option, _, url in options if option == name]


def pip_settings() -> dict[str, str]:
    """Variables that carry pip's mirror and certificates over to uv, which ignores them."""
    files = configparser.RawConfigParser(strict=False)
    for path in _pip_files():
        try:
            files.read(path, encoding="utf-8-sig")
        except (configparser.Error, UnicodeError):
            continue  # pip itself refuses to run with it, so it is not in use
    carried = {}
    for key, variables in _SETTINGS.items():
        value = (
            os.environ.get(f"PIP_{key.upper().replace('-', '_')}")
            or files.get("install", key, fallback=None)
            or files.get("global", key, fallback=None)
        )
        if value and not any(map(os.environ.get, variables)):
            carried[variables[0]] = value
    return carried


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
