"""Real programs for the full tests, installed on first use, and a way to run one as a server."""

import json
import os
import shutil
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

from engines.installs import conda, environment
from engines.progress import Progress
from tests.support.gateway import eventually

ROOT = Path(__file__).parents[2]


def conda_tool(spec, program):
    """`program` from the conda-forge package `spec`, kept in the dev cache."""
    folder = environment.make(
        f"tool-{spec.partition('=')[0]}",
        [spec],
        lambda folder: conda.fill(folder, [spec], spec, Progress()),
        Progress(),
    )
    return next(folder.glob(f"*bin/{program}"))


def common_tool(program):
    """What most machines have on PATH, and conda-forge has for the rest."""
    return Path(shutil.which(program) or conda_tool(program, program))


def debian_tool(package, program):
    """`program` from PATH, for what conda-forge lacks. Root gets it from apt if need be."""
    if not shutil.which(program):
        assert os.geteuid() == 0, f"{program} is missing: run `sudo apt-get install {package}`"
        env = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
        for command in (["update"], ["install", "-y", "--no-install-recommends", package]):
            subprocess.run(["apt-get", "-qq", *command], env=env, check=True)
    return Path(shutil.which(program))


def new_secrets(folder):
    """A .env file in `folder`, made as an operator would."""
    subprocess.run([ROOT / "deploy/new-secrets", folder / ".env"], check=True)
    return folder / ".env"


def compose_config(env_file, *overrides):
    """The stack as Compose resolves it, with no variables but those in `env_file`."""
    files = [f"--file={ROOT / name}" for name in ("docker-compose.yml", *overrides)]
    command = [conda_tool("docker-compose", "docker-compose"), f"--env-file={env_file}", *files]
    result = subprocess.run(
        [*command, "config", "--format=json"],
        env={"HOME": str(env_file.parent)},
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
    return json.loads(result.stdout)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        return placeholder.getsockname()[1]


@contextmanager
def serving(command, port, log_file, *, env=None, seconds=60):
    """Run a server, in its log's folder, from when it listens on `port` until the block ends."""

    def listening():
        assert process.poll() is None, f"{command[0]} exited:\n{log_file.read_text()}"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with log_file.open("w") as log:
        process = subprocess.Popen(
            command, cwd=log_file.parent, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
    try:
        eventually(listening, seconds)
        yield process
    finally:
        process.kill()
        process.wait()
