import asyncio
import threading
from contextlib import asynccontextmanager

import httpx
import pytest

from engines.weights import locate, transfer
from gateway.api.app import create_app
from gateway.cli.run import _on_server
from gateway.config.load import load_config, parse_config
from gateway.errors import GatewayError
from gateway.library.records import library_dir
from gateway.library.removal import remove
from gateway.runtime.runtime import Runtime
from tests.support import real
from tests.support.gateway import eventually
from tests.support.library import library_of, pull, tiny

REPO = "acme/tiny-GGUF"
Q4, Q8 = f"{REPO}:Q4_K_M", f"{REPO}:Q8_0"


def test_a_bare_serve_follows_its_folder_and_the_library(serve, hub, tmp_path):
    (folder := tmp_path / "models").mkdir()
    (folder / "broken.gguf").write_text("no")
    pull(Q4)
    state = {"GEARSHIFT_STATE_DIR": str(library_dir().parent)}
    gateway = serve(args=["--models-dir", "models"], env=state)

    def names():
        return {model.id for model in gateway.openai.models.list()}

    assert names() == {Q4}
    (folder / "smol.gguf").symlink_to(real.smol_gguf())
    assert gateway.chat(model="smol", max_tokens=1).is_success  # Before any poll has seen it.
    pid = gateway.variant("llamacpp", "smol")["pid"]

    pull(Q8)
    eventually(lambda: names() == {Q4, Q8, "smol"})
    assert _on_server(gateway.http, f"hf.co/{REPO}", None) == REPO  # As `run` has it pulled.
    remove(REPO)
    assert gateway.http.post("/admin/reload").is_success
    assert gateway.variant("llamacpp", "smol")["pid"] == pid

    (folder / "smol.gguf").unlink()
    eventually(lambda: names() == {Q4, Q8} and not gateway.descendants())
    assert gateway.log().count("broken.gguf cannot be read") == 1
    assert "broken.gguf" in gateway.status()["unreadable"][0]


@pytest.mark.full
def test_removing_a_loaded_model_frees_its_file(serve, hub, tmp_path):
    hub.publish("acme/smol", {"smol-Q8_0.gguf": real.smol_gguf()})
    pull("acme/smol")
    gateway = serve(env={"GEARSHIFT_STATE_DIR": str(library_dir().parent)})
    assert gateway.chat(model="acme/smol", max_tokens=1).is_success

    assert remove("acme/smol").freed_bytes == real.smol_gguf().stat().st_size
    eventually(lambda: not gateway.status()["models"] and not gateway.descendants())


@asynccontextmanager
async def serving(config):
    async with Runtime(config) as runtime:
        transport = httpx.ASGITransport(create_app(runtime))
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as http:
            yield runtime, http


async def test_a_server_with_a_file_serves_what_is_pulled_through_it(hub, tmp_path):
    (file := tmp_path / "g.yaml").write_text(f"models: {{own: '{tiny(tmp_path / 'own.gguf')}'}}")
    pull(Q8)
    async with serving(load_config(file)) as (runtime, http):
        assert (await http.post("/admin/pull", json={"weights": f"hf.co/{Q4}"})).status_code == 202
        statuses = [status async for status in runtime.library.pull([Q4]).follow()]

        assert statuses[-1].state == "done" and list(runtime.config.models) == ["own", Q4]
        own, pulled = (await http.get("/admin/status")).json()["models"]
        assert (own["details"]["removable"], pulled["details"]["removable"]) == (False, True)
        assert pulled["fits"] and pulled["details"]["forms"][0]["engines"] == ["llamacpp"]

    async with serving(load_config(file)) as (runtime, http):
        assert list(runtime.config.models) == ["own", Q4]
        for name, status in (("own", 400), (Q8, 404), (Q4, 200), (Q4, 404)):
            assert (await http.post("/admin/remove", json={"model": name})).status_code == status
        assert list(runtime.config.models) == ["own"]
    assert list(library_of().models) == [Q8]


async def test_a_server_pulls_from_the_hub_and_never_from_a_path(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny(tmp_path / "local" / "folder" / "t.gguf")
    async with serving(parse_config({"library": True})) as (runtime, http):
        for weights in (str(tmp_path / "local/folder"), "local/folder/t.gguf", "llama3", [Q4, Q8]):
            assert (await http.post("/admin/pull", json={"weights": weights})).status_code == 400
        await runtime.library.pull(["local/folder"]).ended()

        [failed] = runtime.status().pulls
        assert failed.state == "failed" and not runtime.config.models


async def test_a_cancelled_pull_adds_no_model_and_a_removal_frees_its_files(hub, monkeypatch):
    reached, cancelled = threading.Event(), threading.Event()
    download = transfer.RemoteFile.download

    def slowly(*args):
        reached.set()
        cancelled.wait()
        download(*args)

    monkeypatch.setattr(transfer.RemoteFile, "download", slowly)
    async with serving(parse_config({"library": True})) as (runtime, http):
        pulling = runtime.library.pull([Q4])
        await asyncio.to_thread(reached.wait)
        pulling.cancel()
        cancelled.set()
        with pytest.raises(GatewayError, match="cancelled"):
            [status async for status in pulling.follow()]

        assert not runtime.config.models and library_of().unfinished == [Q4]
        assert (await http.post("/admin/remove", json={"model": Q4})).is_success
        assert not library_of().unfinished


async def test_a_removal_spares_what_the_servers_configuration_names(hub):
    pull(Q4, name="pulled")
    async with serving(parse_config({"library": True, "models": {"own": Q4}})) as (runtime, _):
        removal = await runtime.library.remove("pulled")

        assert "a running server" in removal.kept[0] and locate(Q4).paths[0].exists()
        assert list(runtime.config.models) == ["own"]


async def test_a_pull_of_a_path_or_of_a_folders_model_says_what_to_do(tmp_path):
    file = tiny(tmp_path / "models" / "mine.gguf")
    async with serving(parse_config({"model_dirs": str(file.parent)})) as (runtime, _):
        for weights, advice in {str(file): "server's machine", "mine": "served already"}.items():
            with pytest.raises(GatewayError, match=advice):
                runtime.library.pull([weights])
