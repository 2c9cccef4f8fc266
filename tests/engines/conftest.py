import os
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from engines.fit import Budget, Device, DeviceKind, Room
from engines.headers import read_model_info
from engines.sizing import GIB
from engines.spec import Spec
from engines.weights import locate
from tests.support import made_up
from tests.support.hub import running_hub


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """A machine with nothing installed."""
    monkeypatch.setenv("GEARSHIFT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    return tmp_path / "cache"


@pytest.fixture
def program(tmp_path):
    def write(path, script=""):
        path = tmp_path / path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return path

    return write


@pytest.fixture
def index(tmp_path, monkeypatch):
    """A package index on loopback, known only to pip's configuration. Gives its folder."""

    class Quiet(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    folder = tmp_path / "index"
    folder.mkdir()
    for name in [name for name in os.environ if name.startswith(("UV_", "PIP_"))]:
        monkeypatch.delenv(name)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=folder)) as server:
        config = tmp_path / "pip.conf"
        config.write_text(f"[global]\nindex-url = http://127.0.0.1:{server.server_port}\n")
        monkeypatch.setenv("PIP_CONFIG_FILE", str(config))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield folder
        server.shutdown()


@pytest.fixture(scope="session")
def info_of(tmp_path_factory):
    """A made-up model's info: a GGUF quantisation is in capitals, a folder's form is not."""
    known = {}

    def info_of(model, form="Q4_K_M", **options):
        if (key := repr((model, form, options))) not in known:
            place = tmp_path_factory.mktemp("weights")
            if form.isupper():
                path = made_up.gguf(place / "m.gguf", model, form)
            else:
                path = made_up.folder(place, model, form, **options)
            known[key] = read_model_info(locate(str(path)))
        return known[key]

    return info_of


@pytest.fixture(scope="session")
def fit_on():
    """Size a model for an engine on cards with so many GiB free; with none, on the CPU."""

    def fit_on(engine, info, *cards, ram=64, card_total=None, nodes=None, **settings):
        host = Room(Device("host", DeviceKind.CPU, 64 * GIB), int(ram * GIB))
        names = [f"{node}/gpu{i}".lstrip("/") for i, node in enumerate(nodes or [""] * len(cards))]
        rooms = tuple(
            Room(Device(name, DeviceKind.CUDA, int((card_total or free) * GIB)), int(free * GIB))
            for name, free in zip(names, cards, strict=True)
        )
        spec = Spec(model="m", variant="v", engine="any", **settings)
        return engine.fit(spec, info, Budget(rooms or (host,), host))

    return fit_on


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("GEARSHIFT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("engines.weights.transfer._RETRY_SECONDS", (0, 0))
    with running_hub(tmp_path, monkeypatch) as running:
        yield running
