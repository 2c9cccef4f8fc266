"""A real Ray cluster on loopback, which reaches for nothing beyond this machine."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.gateway import alive, eventually
from tests.support.tools import free_port

RAY_ENV = {
    # Ray binds to loopback, and does not look for its address by way of a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(),
    "RAY_enable_worker_prestart": "0",
}
_SMALLEST_OBJECT_STORE_BYTES = 80 * 2**20
# A killed node leaves Ray's list in a second or two, but one that hangs stays for a minute.
_QUICK_TO_BURY = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_timeout_ms": 30_000,
    "health_check_failure_threshold": 2,
}
# As ray.cluster_utils starts a node, but in a process with an environment of its own. `ray start`
# takes a second node only if it may listen on the network. The API server is left out: even with
# usage statistics off, it asks the clouds' metadata services where it is, and sends a report.
_START = """
import json, signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
Node.start_api_server = lambda *_, **__: None
settings = json.loads(sys.argv[1])
node = Node(RayParams(**settings), head="gcs_address" not in settings)
print("Ray runtime started")
signal.pause()
"""


class RayNode:
    def __init__(self, settings, env, log_file):
        command = [sys.executable, "-P", "-c", _START, json.dumps(settings)]
        with log_file.open("w") as log:
            self._process = subprocess.Popen(
                command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        self._log_file = log_file

    def wait_until_up(self):
        def up():
            assert self._process.poll() is None, self._log_file.read_text()
            return "Ray runtime started" in self._log_file.read_text()

        eventually(up, 120)

    def processes(self):
        """Ray's own, and all that they have started."""
        if self._process.poll() is not None:
            return []
        root = psutil.Process(self._process.pid)
        return [root, *root.children(recursive=True)]

    def rays_own(self):
        """An engine's warden leads a session of its own, and all below it are not Ray's."""
        everything, engines = self.processes(), set()
        for process in everything:
            with suppress(psutil.NoSuchProcess):
                if process.cmdline()[-1:] and process.cmdline()[-1].endswith("warden.py"):
                    engines |= {process, *process.children(recursive=True)}
        return [process for process in everything if process not in engines]

    def kill(self):
        """SIGKILL to Ray's processes alone. Returns all that were there, engines included."""
        everything = self.processes()
        for process in self.rays_own():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()
        return everything


class RayCluster:
    """A gateway on this machine attaches to the head, and takes every other node for remote."""

    def __init__(self, folder):
        self._folder, self._count = folder, 0
        self.nodes = []
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"

    def add(self, name=None, *, gpus=0, env=None, head=False):
        self._count += 1
        own = self._folder / f"node{self._count}"
        settings = {
            "node_ip_address": "127.0.0.1",
            "node_name": name or "127.0.0.1",
            "num_cpus": 1,
            "num_gpus": gpus,
            "object_store_memory": _SMALLEST_OBJECT_STORE_BYTES,
            "include_log_monitor": False,
            "min_worker_port": 0,
            "max_worker_port": 0,
            "dashboard_agent_listen_port": 0,
            "temp_dir": str(self._folder),
        }
        if head:
            settings |= {"gcs_server_port": self.port, "no_monitor": True}
            settings["_system_config"] = _QUICK_TO_BURY
        else:
            settings |= {"gcs_address": self.address, "node_manager_port": 0}
        variables = {name: v for name, v in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
        variables |= RAY_ENV | {"PYTHONUNBUFFERED": "1"}
        variables |= {"GEARSHIFT_STATE_DIR": str(own), **(env or {})}
        node = RayNode(settings, variables, own.with_suffix(".log"))
        self.nodes.append(node)
        node.wait_until_up()
        return node

    def config(self, config):
        return {**config, "cluster": {"ray_address": self.address}}

    def shrink_to(self, count):
        processes = [process for node in self.nodes[count:] for process in node.kill()]
        del self.nodes[count:]
        eventually(lambda: not any(map(alive, processes)), 30)


@contextmanager
def ray_cluster(**head):
    with ExitStack() as stack:
        # Not pytest's folder: Ray's sockets go here, and their paths must be short.
        folder = tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True)
        cluster = RayCluster(Path(stack.enter_context(folder)))
        stack.callback(cluster.shrink_to, 0)
        cluster.add(head=True, **head)
        yield cluster
