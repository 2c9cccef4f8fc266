"""A real Prometheus that scrapes a gateway with the project's own configuration, and promtool."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from functools import cache

import httpx
import yaml

from engines.installs import environment
from engines.progress import Progress
from tests.support.gateway import eventually
from tests.support.tools import ROOT, conda_tool, free_port, serving

DEPLOYED = ROOT / "deploy/prometheus"


def promtool(*arguments, stdin=None):
    """What it printed. It must succeed."""
    result = subprocess.run([_promtool(), *arguments], input=stdin, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def _write_config(folder, target, key):
    """deploy/prometheus/prometheus.yml, pointed at a local gateway and in more of a hurry."""
    config = yaml.safe_load((DEPLOYED / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "1s"}
    config["rule_files"] = [str(DEPLOYED / name) for name in config["rule_files"]]
    [job] = config["scrape_configs"]
    job["static_configs"] = [{"targets": [target]}]
    job["authorization"]["credentials_file"] = str(folder / "key")
    (folder / "key").write_text(key + "\n")
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    return folder / "prometheus.yml"


@contextmanager
def scraping(folder, gateway, key):
    """Yields `ask(route, **parameters)`, which gives the `data` of Prometheus's HTTP API."""
    port = free_port()
    command = [
        shutil.which("prometheus") or conda_tool("prometheus", "prometheus"),
        f"--config.file={_write_config(folder, gateway.url.removeprefix('http://'), key)}",
        f"--storage.tsdb.path={folder / 'series'}",
        f"--web.listen-address=127.0.0.1:{port}",
    ]
    with (
        serving(command, port, folder / "prometheus.log"),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as http,
    ):

        def ask(route, **parameters):
            response = http.get(f"/api/v1/{route}", params=parameters)
            assert response.is_success, (parameters, response.text)
            return response.json()["data"]

        eventually(lambda: http.get("/-/ready").is_success)
        eventually(lambda: ask("query", query="up == 1")["result"])
        yield ask


@cache
def _promtool():
    return shutil.which("promtool") or (
        environment.make("tool-promtool", ["debian"], _unpack, Progress()) / "usr/bin/promtool"
    )


def _unpack(folder):
    """conda-forge's package has no promtool. Installing Debian's would start a service."""
    assert shutil.which("apt-get"), "promtool is missing: put Prometheus's own on PATH"
    if os.geteuid() == 0:
        subprocess.run(["apt-get", "-qq", "update"], check=True)
    folder.mkdir(parents=True, exist_ok=True)
    for package in ("promtool", "prometheus"):  # it has had a package of its own since Debian 13
        if subprocess.run(["apt-get", "-qq", "download", package], cwd=folder).returncode == 0:
            break
    [archive] = folder.glob("*.deb")
    subprocess.run(["dpkg-deb", "--extract", archive, folder], check=True)
    archive.unlink()
