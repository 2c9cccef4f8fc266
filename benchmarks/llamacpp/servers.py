"""The servers that are compared. Each is a context manager that gives a base URL."""

import os
import subprocess
from contextlib import contextmanager

import httpx

from engines.cgroups import usable_cpus
from engines.installs import environment
from engines.llamacpp import toolchain
from engines.llamacpp.builds import Build
from engines.llamacpp.convert import as_gguf
from engines.llamacpp.source import llamacpp_source
from engines.progress import Progress
from engines.weights import locate
from tests.support import DEV_CACHE, real
from tests.support.gateway import eventually, one_model, running_gateway
from tests.support.tools import conda_tool, free_port, serving

# llama.cpp's own instructions for a CPU, without the parts that would download something.
_UPSTREAM = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DBUILD_SHARED_LIBS=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
)


def use_dev_cache():
    os.environ["GEARSHIFT_CACHE_DIR"] = str(DEV_CACHE / "cache")


def upstream_build():
    """The folder of a llama-server at -O3 throughout, made once in about 20 CPU minutes."""

    def fill(folder):
        tools = toolchain.from_conda_forge(Build(native=True, release=""), folder, Progress())
        places = ["-S", llamacpp_source(Progress()), "-B", folder / "build", "-G", "Ninja"]
        targets = ["llama-server", "llama-quantize"]
        for command in (
            [tools.cmake, *places, *tools.options, *_UPSTREAM],
            [tools.ninja, "-C", folder / "build", f"-j{usable_cpus()}", *targets],
        ):
            subprocess.run(command, env=os.environ | tools.env, check=True)

    return environment.make("llamacpp-upstream", _UPSTREAM, fill, Progress()) / "build" / "bin"


def gguf(size, precision="q8_0"):
    whole = as_gguf(locate(f"HuggingFaceTB/SmolLM2-{size}-Instruct"), Progress())
    if precision == "q8_0":
        return whole

    def fill(folder):
        quantise = [upstream_build() / "llama-quantize", "--allow-requantize", whole]
        subprocess.run([*quantise, folder / "m.gguf", precision], check=True, capture_output=True)

    return environment.make("quantised", [str(whole), precision], fill, Progress()) / "m.gguf"


@contextmanager
def gearshift(folder, weights, **settings):
    """As a user has it some minutes after the first run: on the tuned build."""
    cache = {"GEARSHIFT_CACHE_DIR": str(real.native_llama_server().parents[4])}
    if settings:
        how = {"config": one_model(v={"engine": "llamacpp", "weights": str(weights), **settings})}
    else:
        how = {"args": [str(weights), "--name", "m"]}
    with running_gateway(folder, env=cache, **how) as gateway:
        gateway.chat(max_tokens=1).raise_for_status()
        [variant] = gateway.status()["models"][0]["variants"]
        assert variant["build"].startswith("tuned"), variant["build"]
        yield gateway.url


@contextmanager
def llama_server(folder, weights, flags, program=None):
    folder.mkdir()
    program, port = program or upstream_build() / "llama-server", free_port()
    command = [program, "--model", weights, "--port", str(port), *flags.split()]
    with serving(command, port, folder / "log"):
        url = f"http://127.0.0.1:{port}"
        eventually(lambda: httpx.get(f"{url}/health", trust_env=False).is_success)
        yield url


@contextmanager
def ollama(folder, weights):
    folder.mkdir()
    program, port = conda_tool("ollama==0.24.0 cpu*", "ollama"), free_port()
    env = {"PATH": os.environ["PATH"], "HOME": str(folder), "OLLAMA_HOST": f"127.0.0.1:{port}"}
    env |= {"OLLAMA_NO_CLOUD": "1", "OLLAMA_KEEP_ALIVE": "1h"}
    (folder / "Modelfile").write_text(f"FROM {weights}\n")
    with serving([program, "serve"], port, folder / "log", env=env) as server:
        subprocess.run(
            [program, "create", "m"], cwd=folder, env=env, check=True, capture_output=True
        )
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()  # Killed outright, it would leave its runner behind.
            server.wait()
