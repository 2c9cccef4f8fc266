"""Each proxy, as one process in front of the mock. Each gives its URL and its process id."""

import os
import tempfile
from contextlib import contextmanager

import yaml

from benchmarks.overhead import mock
from engines.installs.environment import python_environment
from engines.progress import Progress
from tests.support.gateway import running_gateway
from tests.support.tools import debian_tool, free_port, serving

VLLM_ROUTER = "vllm-router==0.1.17"
LITELLM = "litellm[proxy]==1.108.22"


def gearshift_config(upstream):
    """Two variants, so that there is a choice to make; a key, so that there is one to check."""
    variant = {"engine": "openai", "url": f"{upstream}/v1", "role": "auto", "preload": True}
    variants = {
        "solo": variant | {"slots": 1024, "speed": {1: 187, 8: 156}},
        "batch": variant | {"slots": 1024, "speed": {1: 129, 8: 312, 64: 2000}},
    }
    server = {"api_keys": [{"key": mock.KEY, "admin": True}]}
    return {"server": server, "models": {mock.MODEL: {"variants": variants}}}


@contextmanager
def gearshift(folder, upstream):
    """Each starts with nothing learnt about the mock's speed."""
    folder = tempfile.mkdtemp(dir=folder)
    with running_gateway(folder, gearshift_config(upstream), key=mock.KEY) as gateway:
        gateway.wait_until_ready("solo", "batch")
        yield gateway.url, gateway.process.pid


@contextmanager
def nginx(folder, upstream):
    port = free_port()
    temporary = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (folder / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid {folder}/nginx.pid;
        events {{ worker_connections 4096; }}
        http {{
            access_log off; client_body_buffer_size 1m;
            {" ".join(f"{kind}_temp_path {folder};" for kind in temporary)}
            upstream mock {{ server {upstream.removeprefix("http://")}; keepalive 256; }}
            server {{
                listen 127.0.0.1:{port};
                location / {{
                    proxy_pass http://mock; proxy_buffering off;
                    proxy_http_version 1.1; proxy_set_header Connection "";
                }}
            }}
        }}""")
    command = [debian_tool("nginx-light", "nginx"), "-e", "stderr", "-c", folder / "nginx.conf"]
    with serving(command, port, folder / "nginx.log") as process:
        yield f"http://127.0.0.1:{port}", process.pid


@contextmanager
def vllm_router(folder, upstream):
    port = free_port()
    command = [
        _program("vllm-router", VLLM_ROUTER),
        *("--host", "127.0.0.1", "--port", str(port), "--worker-urls", upstream),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())),
        *("--policy", "round_robin", "--log-level", "warning"),
    ]
    with serving(command, port, folder / "vllm-router.log") as process:
        yield f"http://127.0.0.1:{port}", process.pid


@contextmanager
def litellm(folder, upstream):
    port = free_port()
    target = {"model": f"openai/{mock.MODEL}", "api_base": f"{upstream}/v1", "api_key": mock.KEY}
    config = {
        "model_list": [{"model_name": mock.MODEL, "litellm_params": target}],
        "general_settings": {"master_key": mock.KEY},
    }
    (folder / "litellm.yaml").write_text(yaml.safe_dump(config))
    command = [_program("litellm", LITELLM), "--config", "litellm.yaml", "--host", "127.0.0.1"]
    # Without these it would fetch its price list and other tables from the internet.
    offline = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "BLOG_POSTS", "POLICY_TEMPLATES")
    env = os.environ | {f"LITELLM_LOCAL_{table}": "True" for table in offline}
    env |= {"LITELLM_LOG": "ERROR", "LITELLM_TELEMETRY": "False"}
    log_file = folder / "litellm.log"
    with serving([*command, "--port", str(port)], port, log_file, env=env, seconds=300) as process:
        yield f"http://127.0.0.1:{port}", process.pid


def _program(name, requirement):
    python = python_environment(f"tool-{name}", [requirement], Progress())
    return python.with_name(name)


PROXIES = {"nginx": nginx, "vllm-router": vllm_router, "Gearshift": gearshift, "LiteLLM": litellm}
