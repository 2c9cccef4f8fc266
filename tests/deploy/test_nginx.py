"""The site file as shipped, but for its addresses and certificate, in a real nginx."""

import ssl
import subprocess
from contextlib import contextmanager

import httpx
import pytest

from tests.support import tools
from tests.support.gateway import eventually, running_gateway, sim_events, sim_variant, words

pytestmark = pytest.mark.full

MAIN = """
daemon off;
master_process off;
user root; # ignored unless run as root, where the default group may not exist
pid nginx.pid;
events {}
http {
    access_log off;
    gzip on; # as distributions have it, and worse
    gzip_types *;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp;
    uwsgi_temp_path temp; scgi_temp_path temp;
    include site.conf;
}
"""


@contextmanager
def nginx(folder, gateway):
    port = tools.free_port()
    site = (tools.ROOT / "deploy/nginx/gearshift.conf").read_text()
    for shipped, here in {
        "127.0.0.1:8000": gateway.url.removeprefix("http://"),
        "listen 443": f"listen 127.0.0.1:{port}",
        "listen [::]:443 ssl;": "",
        "/etc/ssl/gearshift": str(folder),
    }.items():
        assert shipped in site
        site = site.replace(shipped, here)
    (folder / "site.conf").write_text(site)
    (folder / "nginx.conf").write_text(MAIN)

    program, openssl = tools.conda_tool("nginx", "nginx"), tools.conda_tool("nginx", "openssl")
    certify = "req -x509 -newkey rsa:2048 -nodes -keyout privkey.pem -out fullchain.pem"
    subject = "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([openssl, *certify.split(), *subject.split()], cwd=folder, check=True)
    trust = ssl.create_default_context(cafile=folder / "fullchain.pem")
    command = [program, "-p", folder, "-c", folder / "nginx.conf", "-e", "stderr"]
    with (
        tools.serving(command, port, folder / "nginx.log"),
        httpx.Client(
            base_url=f"https://127.0.0.1:{port}", verify=trust, timeout=60, trust_env=False
        ) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("nginx")


@pytest.fixture(scope="module")
def proxy(folder):
    variant = sim_variant(sim={"events": folder / "events"}, preload=True)
    config = {"limits": {"max_body": "3MiB"}, "models": {"m": {"variants": {"sim": variant}}}}
    with running_gateway(folder, config) as gateway, nginx(folder, gateway) as client:
        gateway.wait_until_ready()
        yield client


def chat(prompt="Hi", **fields):
    return {"model": "m", "messages": [{"role": "user", "content": prompt}], **fields}


def test_tokens_arrive_while_the_answer_is_unfinished_and_hanging_up_stops_it(proxy, folder):
    # The engine hangs after two tokens, so a proxy that held them back would hold them for good.
    body = chat("[hang:sim@2]", stream=True)
    with proxy.stream("POST", "/v1/chat/completions", json=body) as reply:
        assert "content-encoding" not in reply.headers
        assert any('" w1"' in line for line in reply.iter_lines())
    eventually(lambda: sim_events(folder / "events", "cancelled"))


def test_the_body_limit_is_the_gateways_and_not_nginxs_megabyte(proxy):
    reply = proxy.post("/v1/chat/completions", json=chat(max_tokens=3, padding="a" * 2**21))
    assert reply.json()["choices"][0]["message"]["content"] == words(3)
    reply = proxy.post("/v1/chat/completions", json=chat(padding="a" * 2**22))
    assert (reply.status_code, reply.json()["error"]["code"]) == (413, "request_too_large")


def test_the_proxy_does_not_make_its_callers_local(proxy):
    for headers in ({}, {"host": "localhost", "x-forwarded-for": ""}):
        assert proxy.get("/admin/status", headers=headers).status_code == 403
