import re

import pytest

from tests.support.gateway import running_gateway, sim_variant
from tests.support.tools import ROOT


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    config = {"models": {"m": {"aliases": ["also"], "variants": {"v": sim_variant(preload=True)}}}}
    with running_gateway(tmp_path_factory.mktemp("monitoring"), config) as gateway:
        gateway.wait_until_ready()
        yield gateway


def test_metrics_count_a_preload_and_a_request_under_the_configured_name(gateway):
    gateway.chat(model="also", max_tokens=5).raise_for_status()

    assert gateway.metric("gearshift_starts_total", model="m", variant="v") == 1
    assert gateway.metric("gearshift_requests_total", model="m", outcome="ok") == 1
    assert gateway.metric("gearshift_output_tokens_total", engine="command") == 5
    assert gateway.metric("gearshift_variant_state", variant="v", state="ready") == 1
    assert gateway.metric("gearshift_device_memory_total_bytes", device="host") > 0


def test_every_file_of_the_page_is_used_and_comes_from_the_gateway(gateway):
    found, waiting = set(), ["/", "/docs"]
    while waiting:
        response = gateway.http.get(waiting.pop()).raise_for_status()
        assert "default-src 'none'" in response.headers["content-security-policy"]
        assert "//" not in "".join(re.findall(r'(?:src=|href=|from |url\()"(.*?)"', response.text))
        named = set(re.findall(r'"(?:static|\.)/([\w-]+\.(?:js|css|svg))"', response.text))
        waiting += [f"/static/{name}" for name in named - found]
        found |= named

    shipped = {file.name for file in (ROOT / "gateway/telemetry/static").iterdir()}
    assert found == shipped - {"index.html", "docs.html"}


@pytest.mark.parametrize("name", ["nothing.js", "..%2Flogs.py", "%2e%2e", "main.js%00"])
def test_no_other_file_is_served(gateway, name):
    assert gateway.http.get(f"/static/{name}").status_code == 404
