"""Real engines and small real models. Each is made on first use, and kept in the dev cache."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from engines.llamacpp import install as llamacpp
from engines.llamacpp.convert import as_gguf
from engines.llamacpp.source import llamacpp_source
from engines.progress import Progress
from engines.weights import locate
from tests.support import DEV_CACHE

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def _kept(make):
    """The first caller may be a test that has pointed the cache at a temporary folder."""

    @cache
    def kept() -> Path:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("GEARSHIFT_CACHE_DIR", str(DEV_CACHE / "cache"))
            return make()

    return kept


@_kept
def smol_folder() -> Path:
    return locate(SMOL).fetch(Progress())


@_kept
def smol_gguf() -> Path:
    return as_gguf(locate(SMOL), Progress())


@_kept
def minilm_gguf() -> Path:
    return as_gguf(locate(MINILM), Progress())


@_kept
def reranker_gguf() -> Path:
    return as_gguf(locate(RERANKER), Progress())


@_kept
def llamacpp_tree() -> Path:
    return llamacpp_source(Progress())


def tool_template() -> Path:
    """SmolLM2's own template has no tools."""
    return llamacpp_tree() / "models/templates/Qwen-Qwen2.5-7B-Instruct.jinja"


@_kept
def llama_server() -> Path:
    return llamacpp.ensure(None, Progress())


@_kept
def native_llama_server() -> Path:
    """A long compile at first. It has a cache to itself, lest it displace `llama_server`."""
    build = (
        "from engines.llamacpp.native import build; from engines.progress import Progress; "
        "print(build(Progress()))"
    )
    env = {**os.environ, "GEARSHIFT_CACHE_DIR": str(DEV_CACHE / "native")}
    folder = subprocess.check_output([sys.executable, "-c", build], env=env, text=True)
    return Path(folder.strip()) / "bin" / "llama-server"


@_kept
def vllm_executable() -> Path:
    """A long compile at first."""
    script = Path(__file__).parents[2] / "scripts" / "build-vllm-cpu"
    folder = DEV_CACHE / "vllm-cpu"
    subprocess.run([script, folder], env={**os.environ, "PYTHON": sys.executable}, check=True)
    return folder / "venv" / "bin" / "vllm"


def llamacpp_variant(**overrides) -> dict:
    return {
        "engine": "llamacpp",
        "weights": str(smol_gguf()),
        "executable": str(llama_server()),
        "context": 2048,
        "slots": 2,
        "args": ["--threads", "1"],
        **overrides,
    }


def vllm_variant(**overrides) -> dict:
    return {
        "engine": "vllm",
        "weights": str(smol_folder()),
        "executable": str(vllm_executable()),
        "context": 2048,
        "slots": 16,
        "args": ["--dtype", "float32", "--enforce-eager"],
        "env": {
            "VLLM_CPU_KVCACHE_SPACE": "1",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "OMP_NUM_THREADS": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "VLLM_NO_USAGE_STATS": "1",
            "DO_NOT_TRACK": "1",
        },
        **overrides,
    }
