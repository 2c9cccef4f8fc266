"""No container runs here: these check what can be checked without a Docker engine."""

import json
import os
import re
import shutil
import subprocess
import sys
from urllib.parse import urlsplit

import pytest
import yaml

from gateway.api.guards import check_bind
from gateway.config.load import load_config
from tests.support import tools
from tests.support.gateway import running_gateway, sim_variant
from tests.support.tools import ROOT

DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text().replace("\\\n", "")


def instructions(name):
    return re.findall(rf"^{name} +(.*)", DOCKERFILE, re.MULTILINE)


@pytest.fixture
def stack(tmp_path):
    return tools.compose_config(tools.new_secrets(tmp_path))


def test_secrets_are_private_random_and_kept_once_made(tmp_path):
    (tmp_path / ".env").write_text("GRAFANA_PASSWORD=mine")
    file = tools.new_secrets(tmp_path)
    text = file.read_text()
    secrets = dict(line.split("=") for line in text.splitlines())
    assert secrets.pop("GRAFANA_PASSWORD") == "mine"
    assert len({secret for secret in secrets.values() if len(secret) == 48}) == 4
    assert file.stat().st_mode & 0o777 == 0o600
    assert tools.new_secrets(tmp_path).read_text() == text


@pytest.mark.full
def test_no_secret_has_a_default(tmp_path):
    file = tools.new_secrets(tmp_path)
    lines = file.read_text().splitlines()
    for missing in lines:
        file.write_text("\n".join(line for line in lines if line != missing))
        with pytest.raises(AssertionError, match="run deploy/new-secrets"):
            tools.compose_config(file)


@pytest.mark.full
def test_every_service_is_pinned_checked_persistent_and_on_loopback(stack):
    assert set(stack["services"]) == {"gateway", "prometheus", "grafana", "open-webui"}
    for service in stack["services"].values():
        built = "build" in service
        images = [line.split()[0] for line in instructions("FROM")] if built else [service["image"]]
        assert all(re.search(r"^cpu$|:v?\d+\.\d+\.\d+", image) for image in images)
        assert instructions("HEALTHCHECK") if built else service["healthcheck"]["test"]
        assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
        assert any(volume["type"] == "volume" for volume in service["volumes"])
        for volume in service["volumes"]:
            if volume["type"] == "bind":
                assert volume["read_only"] and (ROOT / volume["source"]).is_dir()


@pytest.mark.full
def test_the_services_agree_on_addresses_and_keys(stack, monkeypatch):
    services = stack["services"]
    for name, value in services["gateway"]["environment"].items():
        monkeypatch.setenv(name, value or "")
    server = load_config(ROOT / "deploy/compose/gearshift.yaml").server
    check_bind(server)
    address = f"gateway:{server.port}"
    users = {key.key for key in server.api_keys if not key.admin}

    webui = services["open-webui"]["environment"]
    assert urlsplit(webui["OPENAI_API_BASE_URL"]).netloc == address
    assert webui["OPENAI_API_KEY"] in users

    [job] = yaml.safe_load((ROOT / "deploy/prometheus/prometheus.yml").read_text())[
        "scrape_configs"
    ]
    [secret] = services["prometheus"]["secrets"]
    assert job["static_configs"][0]["targets"] == [address]
    assert job["authorization"]["credentials_file"] == secret["target"]
    assert os.environ[stack["secrets"][secret["source"]]["environment"]] in users


@pytest.mark.full
def test_the_nvidia_override_adds_the_gpus_and_changes_no_other_service(stack, tmp_path):
    services = tools.compose_config(tmp_path / ".env", "docker-compose.nvidia.yml")["services"]
    gateway, plain = services.pop("gateway"), stack["services"].pop("gateway")
    [gpus] = gateway["deploy"]["resources"]["reservations"]["devices"]
    assert (gpus["driver"], gpus["capabilities"]) == ("nvidia", ["gpu"])
    assert f"cpu AS {gateway['build']['target']}" in instructions("FROM")
    assert "deploy" not in plain
    assert services == stack["services"]


def test_no_stage_that_runs_ends_as_root():
    for stage in DOCKERFILE.split("\nFROM ")[2:-1]:
        assert re.findall(r"^USER (.*)", stage, re.MULTILINE)[-1] == "10001"


@pytest.mark.full
@pytest.mark.timeout(900)
def test_the_dockerfiles_install_steps_give_a_gateway_that_passes_its_health_check(tmp_path):
    def rooted(text):
        return re.sub(r" (/src|/opt/gearshift)", rf" {tmp_path}\1", text)

    let_in = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    (tmp_path / "src").mkdir()
    for copy in instructions("COPY"):
        if not copy.startswith("--from"):
            *sources, target = rooted(copy).split()
            assert set(sources) <= set(let_in)
            for source in sources:
                (shutil.copytree if (ROOT / source).is_dir() else shutil.copy)(
                    ROOT / source, target
                )
    install = rooted(instructions("RUN")[0]).replace("python ", f"{sys.executable} ", 1)
    subprocess.run(install, shell=True, check=True, cwd=tmp_path)
    shutil.rmtree(tmp_path / "src")  # the last stage does not have it either

    programs = tmp_path / "opt/gearshift/bin"
    config = {"models": {"m": {"variants": {"sim": sim_variant()}}}}
    with running_gateway(tmp_path / "run", config, program=[programs / "gearshift"]) as gateway:
        check = instructions("HEALTHCHECK")[0].partition("CMD")[2]
        program, *arguments = json.loads(check.replace("8000", str(urlsplit(gateway.url).port)))
        subprocess.run([programs / program, *arguments], check=True)
        assert gateway.chat().status_code == 200
        assert "<html" in gateway.http.get("/").text
