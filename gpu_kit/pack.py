"""`make gpu-kit`: gathers everything that the kit needs on a machine with no network."""

import json
import shutil
import subprocess
import sys
import tarfile
import tomllib
from collections.abc import Iterable
from datetime import UTC, datetime
from fnmatch import fnmatch
from pathlib import Path

from uv import find_uv_bin

from engines.exllama.install import V2, V3
from tests.support import DEV_CACHE, real

ROOT = Path(__file__).parents[1]
KIT = ROOT / "dist" / "gpu-kit"
LIMIT_BYTES = 56 * 2**20
PYTHON = "3.12"

KEPT: Path = DEV_CACHE / "gpu-kit"
_PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{n}_x86_64" for n in range(17, 35))]
_TEST_PACKAGES = ("hypothesis", "openai", "pytest", "pytest-asyncio", "pytest-timeout")
# Large, and either borrowed from the machine or used only for downloads and encoders.
_NOT_CARRIED = ("numpy", "pillow", "hf-xet", "py-rattler", "uv", "tokenizers")
# What ExLlama, its converters and Gearshift's worker import, and machine.txt does not have.
_ENGINE_PACKAGES = (
    *(f"{release.name}=={release.version}" for release in (V2, V3)),
    *("annotated-types", "pydantic", "pydantic-core", "typing-extensions", "typing-inspection"),
    *("cramjam", "fastparquet", "llguidance", "marisa-trie", "msgspec"),
)
# llama.cpp includes nvml.h, which neither a small toolkit nor torch's wheels have.
_HEADER_PACKAGES = ("nvidia-nvml-dev==13.0.*",)
_SOURCES = (
    "gpu_kit",
    "pyproject.toml",
    "tests/conformance",
    "tests/conftest.py",
    "tests/memory/test_real_gpu.py",
    "tests/support",
)
_OTHER_BACK_ENDS = ("cann", "et", "hexagon", "metal", "opencl", "openvino", "sycl", "vulkan")
_TRIMMED = (
    "models/ggml-vocab-*",
    "*__pycache__",
    *(".github", "ui/lib", "ui/apps/*/src", "ui/apps/*/tests"),
    *(f"ggml/src/ggml-{n}" for n in _OTHER_BACK_ENDS),
)


def pack(kit: Path = KIT) -> None:
    shutil.rmtree(kit, ignore_errors=True)
    _copy_sources(kit / "source")
    _wheels(_gateway_requirements(), kit / "wheels" / "gateway")
    _wheels(_ENGINE_PACKAGES, kit / "wheels" / "engines")
    _wheels(_HEADER_PACKAGES, kit / "wheels" / "headers")
    _uv("build", "--wheel", "--no-create-gitignore", "--out-dir", kit / "wheels" / "gateway")
    tree = real.llamacpp_tree()
    shutil.copy(_trimmed(tree), kit / "llama.cpp.tar.xz")
    shutil.copy(real.smol_folder() / "tokenizer.json", kit)
    describe = ["git", "describe", "--always", "--dirty"]
    manifest = {
        "revision": subprocess.check_output(describe, cwd=ROOT, text=True).strip(),
        "packed": datetime.now(UTC).isoformat(timespec="seconds"),
        "llamacpp_source": str(tree.relative_to(DEV_CACHE / "cache")),
    }
    (kit / "manifest.json").write_text(json.dumps(manifest, indent=1))
    size_bytes = require_small(kit)
    shutil.copy(ROOT / "gpu_kit" / "run", kit)  # Last, so that a kit that failed cannot be run.
    print(f"{kit}: {size_bytes / 2**20:.1f} MiB")


def require_small(kit: Path) -> int:
    sizes = {path: path.stat().st_size for path in kit.rglob("*") if path.is_file()}
    if (total := sum(sizes.values())) >= LIMIT_BYTES:
        largest = max(sizes, key=sizes.__getitem__)
        sys.exit(
            f"The kit is {total / 2**20:.1f} MiB, and must be under {LIMIT_BYTES >> 20}. Carry "
            f"less: its largest file is {largest.name}."
        )
    return total


def _copy_sources(target: Path) -> None:
    target.mkdir(parents=True)
    for name in _SOURCES:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, target / name, ignore=shutil.ignore_patterns("*.pyc"))
        else:
            shutil.copy(ROOT / name, target / name)


def _gateway_requirements() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pins = _uv(
        *("pip", "compile", "-", "--constraint", "constraints.txt", "--no-header", "--no-annotate"),
        *("--python-version", PYTHON, "--python-platform", "x86_64-manylinux_2_34"),
        text="\n".join([*project["dependencies"], *_TEST_PACKAGES]),
    )
    return [pin for pin in pins.split() if pin.partition("==")[0] not in _NOT_CARRIED]


def _wheels(requirements: Iterable[str], target: Path) -> None:
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", target]
    command += ["--only-binary=:all:", f"--python-version={PYTHON}", "--constraint=constraints.txt"]
    command += [f"--platform={platform}" for platform in _PLATFORMS]
    subprocess.run([*map(str, command), *requirements], cwd=ROOT, check=True)


def _uv(*args: str | Path, text: str = "") -> str:
    return subprocess.check_output([find_uv_bin(), "-q", *args], cwd=ROOT, input=text, text=True)


def _trimmed(tree: Path) -> Path:
    """The folder as Gearshift left it, seal included, less what a CUDA build does not read."""

    def wanted(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        name = member.name.removeprefix("./")
        return None if any(fnmatch(name, pattern) for pattern in _TRIMMED) else member

    archive = KEPT / f"llama.cpp-{tree.name}.tar.xz"
    if not archive.exists():
        archive.parent.mkdir(parents=True, exist_ok=True)
        with tarfile.open(archive.with_suffix(".draft"), "w:xz", preset=3) as draft:
            draft.add(tree, ".", filter=wanted)
        archive.with_suffix(".draft").replace(archive)
    return archive


if __name__ == "__main__":
    pack()
