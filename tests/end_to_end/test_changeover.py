"""A new install of llama.cpp arrives while a real one serves."""

import subprocess
import threading

import msgspec
import pytest

from engines.installs import environment
from engines.llamacpp import builds
from engines.progress import Progress
from tests.support import real
from tests.support.gateway import GEARSHIFT, eventually, one_model


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a script in a cache of this test's own, as conda-forge's build or as a tuned one."""
    real.smol_gguf(), real.llama_server()
    monkeypatch.setenv("GEARSHIFT_CACHE_DIR", str(tmp_path / "cache"))

    def put(name, script=None):
        def fill(folder):
            (program := builds.program_in(folder)).parent.mkdir()
            body = script or f"exec '{real.llama_server()}' \"$@\""
            program.write_text(f"#!/bin/sh\n{body}\n")
            program.chmod(0o755)
            manifest = builds.Build(native=True, release="1", backends=builds.Machine().backends)
            (folder / builds.MANIFEST).write_bytes(msgspec.json.encode(manifest))

        environment.make(name, [], fill, Progress())

    put(builds.READY_MADE)
    return put


@pytest.fixture
def busy(serve, install):
    """A gateway that is asked one question after another, and must answer them all."""
    gateway = serve(one_model(v=real.llamacpp_variant(executable=None, preload=True)))
    gateway.wait_until_ready()
    statuses, done = [], threading.Event()

    def keep_asking():
        while not done.is_set():
            statuses.append(gateway.chat(max_tokens=4).status_code)

    (user := threading.Thread(target=keep_asking)).start()
    yield gateway
    count = len(statuses)
    eventually(lambda: len(statuses) > count + 1)
    done.set()
    user.join()
    assert set(statuses) == {200}


def serving(gateway, build):
    variant = gateway.variant("v")
    return variant["state"] == "ready" and variant["build"].startswith(build)


def test_a_tuned_build_takes_over_without_dropping_a_request(busy, install):
    assert serving(busy, "conda-forge's build")
    install(builds.NATIVE)
    eventually(lambda: serving(busy, "tuned build"))
    for command in (["ps", "--url", busy.url], ["check"]):
        assert "tuned build 1" in subprocess.check_output([*GEARSHIFT, *command], text=True)


def test_a_new_build_that_cannot_start_is_set_aside(busy, install):
    install(builds.NATIVE, "echo 'E illegal instruction'; exit 1")
    eventually(lambda: "illegal instruction" in busy.log())
    assert environment.latest(builds.NATIVE) is None
    eventually(lambda: serving(busy, "conda-forge's build"))


def test_a_new_build_that_dies_of_its_first_request_is_set_aside(busy, install):
    install(
        builds.NATIVE,
        f"""[ "$1" != --help ] || exec '{real.llama_server()}' --help
'{real.llama_server()}' "$@" 2>&1 | while read -r line; do
  case $line in *"processing task"*) kill -s KILL 0;; esac
done""",
    )
    eventually(lambda: environment.latest(builds.NATIVE) is None)
    eventually(lambda: "the one before it serves" in busy.log())
    eventually(lambda: serving(busy, "conda-forge's build"))
