import io
import json
import os
import re
import socket
import subprocess

import pytest
from rich.console import Console

from gateway.cli.ps import fetch_status, report
from gateway.errors import GatewayError
from gateway.scheduling.types import State
from tests.support.gateway import GEARSHIFT, running_gateway, sim_variant
from tests.support.statuses import GIB, model, status, two_nodes, variant

ADMIN, USER = "admin-key-0123456789", "user-key-0123456789"


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    config = {
        "server": {"api_keys": [{"key": ADMIN, "admin": True}, USER]},
        "models": {"m": {"variants": {"solo": sim_variant(preload=True, slots=3)}}},
    }
    with running_gateway(tmp_path_factory.mktemp("ps"), config, key=ADMIN) as gateway:
        gateway.wait_until_ready()
        yield gateway


def ps(*flags, **env):
    return subprocess.run(
        [*GEARSHIFT, "ps", *flags], env=os.environ | env, capture_output=True, text=True
    )


def shown(snapshot, width=120):
    console = Console(file=io.StringIO(), width=width)
    for part in report(snapshot):
        console.print(part)
    return console.file.getvalue()


def test_it_shows_a_running_server_named_in_the_environment(gateway):
    result = ps(GEARSHIFT_URL=gateway.url, GEARSHIFT_KEY=ADMIN)
    assert re.search(r"^solo.* command +ready .* 0/3", result.stdout, re.MULTILINE), result


def test_flags_override_the_environment_and_json_is_the_status(gateway):
    result = ps("--json", "--url", gateway.url, "--key", ADMIN, GEARSHIFT_KEY=USER)
    assert json.loads(result.stdout).keys() == gateway.status().keys()


def test_the_address_may_be_written_as_clients_have_it(gateway):
    for address in (f"{gateway.url}/v1/", gateway.url.removeprefix("http://")):
        assert fetch_status(address, f"{ADMIN}\n").ready


@pytest.mark.parametrize(
    ("key", "words"), [(None, "GEARSHIFT_KEY"), (USER, "admin: true"), ("clé", "characters")]
)
def test_a_key_that_will_not_do_is_explained(gateway, key, words):
    with pytest.raises(GatewayError, match=words):
        fetch_status(gateway.url, key)


def test_an_address_of_something_else_is_explained(gateway):
    with pytest.raises(GatewayError, match=r"HTTP 404.* not this version of Gearshift"):
        fetch_status(f"{gateway.url}/elsewhere", ADMIN)


@pytest.mark.parametrize("address", ["", "ftp://127.0.0.1", "127.0.0.1:port"])
def test_what_is_no_address_is_explained(address):
    with pytest.raises(GatewayError, match="not an address"):
        fetch_status(address, None)


def test_a_server_that_is_not_there_gets_one_line():
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        result = ps("--url", f"127.0.0.1:{unanswered.getsockname()[1]}")
    [line] = result.stderr.splitlines()
    assert result.returncode == 1
    assert "gearshift serve" in line


def test_nodes_and_replicas_are_told_apart():
    text = shown(two_nodes())
    assert re.search(r"^local +gpu0 +█{4}▒·{11} +6.0 GiB +2.0 GiB +16.0 GiB", text, re.MULTILINE)
    assert re.search(r"^east +east/gpu0 ", text, re.MULTILINE)
    assert re.search(r"^solo#1 .* east/gpu0 .* 2/4 +~140@1 200@4", text, re.MULTILINE)


def test_whatever_is_degraded_is_spelt_out():
    spilling = variant(spilled_bytes=19 * GIB, compromises=["context lowered to 8,192"])
    absent = variant("batch", state=State.UNAVAILABLE, detail="Run `gearshift install vllm`.")
    huge = variant("huge", state=State.STOPPED, slots=None, detail="It needs 40 GiB.")
    text = shown(status(model(spilling, absent, huge, queued=7), problems=["NVML is mute."]), 80)
    for words in ("19.0 GiB of weights", "8,192", "install vllm", "40 GiB", "7 queued", "mute"):
        assert words in text


def test_names_stay_text():
    text = shown(status(model(variant("[red]\x1b[2J"), name="[/bold] :smile:")))
    assert "[/bold] :smile:" in text
    assert r"[red]\x1b[2J" in text
