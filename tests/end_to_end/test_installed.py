"""Gearshift installed as users install it, far from the checkout and its environment."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from tests.support.real import smol_gguf

pytestmark = pytest.mark.full

ROOT = Path(__file__).parents[2]


def run(*command, cwd=None):
    return subprocess.run(command, cwd=cwd, check=True, capture_output=True, text=True).stdout


@pytest.fixture
def clone(tmp_path):
    """The work tree as it stands, committed to a repository of its own."""
    clone = tmp_path / "clone"
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, clone / name)
    run("git", "init", cwd=clone)
    run("git", "add", ".", cwd=clone)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.org")
    run("git", *author, "commit", "-m", "Test", cwd=clone)
    return clone


def wheel(clone):
    run(find_uv_bin(), "build", "--wheel", "--out-dir", clone.parent / "dist", cwd=clone)
    return next((clone.parent / "dist").glob("*.whl"))


def git_url(clone):
    return f"git+{clone.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_an_installed_gearshift_serves(package, clone, serve, tmp_path):
    environment = tmp_path / "environment"
    run(find_uv_bin(), "venv", "--python", sys.executable, environment)
    run(find_uv_bin(), "pip", "install", "--python", environment / "bin/python", package(clone))
    shutil.rmtree(clone)

    program = [environment / "bin/gearshift"]
    gateway = serve(args=[smol_gguf(), "--name", "m"], program=program)
    reply = gateway.chat("What is the capital of France?", temperature=0, max_tokens=24)

    assert "Paris" in reply.json()["choices"][0]["message"]["content"]
    assert "<script" in gateway.http.get("/").text
