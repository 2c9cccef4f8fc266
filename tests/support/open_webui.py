"""A real Open WebUI, of the release and with the settings that docker-compose.yml gives."""

import json
import os
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from engines.installs.environment import python_environment
from engines.progress import Progress
from tests.support import tools

URL_SETTING = re.compile(r"getenv\(\s*'(\w+)',\s*'https?://")


def install(image):
    excludes = Path(__file__).with_name("open-webui-excludes.txt")
    requirements = [f"open-webui=={image.partition(':')[2]}", "--excludes", str(excludes)]
    python = python_environment("tool-open-webui", requirements, Progress(), python=">=3.11,<3.13")
    return python.parents[1]


@contextmanager
def dead_end():
    """A URL that refuses every request, and fails the test if there was one."""
    requests = []

    class Refuse(BaseHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.requestline)

    with ThreadingHTTPServer(("127.0.0.1", 0), Refuse) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
    assert not requests


@contextmanager
def running_open_webui(folder, service, gateway_url, *, task_params):
    """Gives its URL. `service` is Compose's entry for it."""
    home, port = install(service["image"]), tools.free_port()
    url = f"http://127.0.0.1:{port}"
    sources = [next(home.glob(f"lib/*/*/open_webui/{name}.py")) for name in ("config", "env")]
    elsewhere = [name for file in sources for name in URL_SETTING.findall(file.read_text())]
    elsewhere += ["OLLAMA_BASE_URL", "http_proxy", "https_proxy"]

    with dead_end() as nowhere:
        env = dict.fromkeys(elsewhere, nowhere) | {
            name: value.replace("http://gateway:8000", gateway_url).replace(":8080", f":{port}")
            for name, value in service["environment"].items()
        }
        env |= {
            "PATH": os.defpath,
            "HOME": str(folder),
            "DATA_DIR": str(folder / "data"),
            "no_proxy": "127.0.0.1",
            "OFFLINE_MODE": "true",
            "RAG_EMBEDDING_ENGINE": "openai",  # its own embedding model comes only with the image
            "TASK_MODEL_PARAMS": json.dumps(task_params),
        }
        (folder / "data").mkdir(parents=True)
        command = [home / "bin/open-webui", "serve", "--host", "127.0.0.1", "--port", str(port)]
        with tools.serving(command, port, folder / "open-webui.log", env=env, seconds=600):
            yield url
