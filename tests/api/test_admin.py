import asyncio
import json
from contextlib import contextmanager
from types import SimpleNamespace

import httpx
import pytest
import yaml
from fastapi import FastAPI

from gateway.api import admin
from gateway.runtime.events import EventBus
from tests.support import statuses
from tests.support.gateway import eventually, running_gateway, sim_variant

KEY = "admin-key-0123456789"


def config(key=KEY, **server):
    variants = {
        "fast": sim_variant("fast"),
        "broken": sim_variant("broken", {"fail_start": "no such kernel"}, role="pinned"),
    }
    return {
        "server": {"api_keys": [{"key": key, "name": "ops", "admin": True}], **server},
        "models": {"m": {"variants": variants}},
    }


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    folder = tmp_path_factory.mktemp("admin")
    with running_gateway(folder, config(log_level="debug"), key=KEY) as gateway:
        gateway.wait_until_ready()
        yield gateway


@contextmanager
def watching(gateway):
    with gateway.http.stream("GET", "/admin/events") as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        yield (json.loads(line.removeprefix("data: ")) for line in response.iter_lines() if line)


def test_load_and_unload_answer_once_they_are_done(gateway):
    def state_after(action):
        status = gateway.http.post(f"/admin/{action}", json={"model": "m", "variant": "fast"})
        return status.json()["models"][0]["variants"][0]["state"]

    assert state_after("load") == "ready"
    assert state_after("unload") == "stopped"


def test_a_failed_load_gives_the_cause_and_the_log_has_it(gateway):
    target = {"model": "m", "variant": "broken"}
    refusal = gateway.http.post("/admin/load", json=target)
    assert refusal.status_code == 503
    assert "no such kernel" in refusal.json()["error"]["message"]

    log = gateway.http.get("/admin/log", params=target)
    assert "no such kernel" in log.text
    assert log.headers["content-type"].startswith("text/plain")
    assert gateway.http.get("/admin/log", params=target | {"lines": 1}).text.count("\n") == 1


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"", 400, "JSON"),
        (b"{}", 400, "`model`"),
        (b'{"model": 3}', 400, "`model`"),
        (b'{"model": "m", "varient": "fast"}', 400, "`varient`"),
        (b'{"model": "m", "variant": "fsat"}', 400, "fast"),
        (b'{"model": "other"}', 404, "other"),
    ],
)
def test_a_mistaken_target_is_explained_and_nothing_is_done(gateway, body, status, words):
    refusal = gateway.http.post("/admin/unload", content=body)
    assert refusal.status_code == status
    assert words in refusal.json()["error"]["message"]


@pytest.mark.parametrize(
    "query", ["", "variant=../gateway", "variant=fast&lines=0", "variant=fast&replica=-1"]
)
def test_a_log_is_given_only_for_a_configured_variant(gateway, query):
    assert gateway.http.get(f"/admin/log?model=m&{query}").status_code == 400


def test_a_new_viewer_gets_the_past_and_then_only_what_is_new(gateway):
    def ids(update):
        return [entry["id"] for entry in update["entries"] if entry["type"] == "request"]

    earlier = gateway.chat().headers["x-request-id"]
    with watching(gateway) as updates:
        first = next(updates)
        assert earlier in ids(first)
        assert first["status"]["models"][0]["name"] == "m"
        later = gateway.chat().headers["x-request-id"]
        assert next(filter(None, map(ids, updates))) == [later]


def test_no_key_or_prompt_reaches_the_log_the_events_or_the_metrics(gateway):
    answered = gateway.chat("private-prompt")
    gateway.chat(model="private-model")
    gateway.chat(pin="private-pin")
    gateway.chat(headers={"authorization": "Bearer private-wrong-key"})

    request_id = answered.headers["x-request-id"]
    [line] = eventually(lambda: [ln for ln in gateway.log().split("\n") if request_id in ln])
    assert "on fast (command)" in line
    assert line.endswith("key ops")
    with watching(gateway) as updates:
        told = gateway.log() + json.dumps(next(updates)) + gateway.http.get("/metrics").text
    assert KEY not in told
    assert "private" not in told


def test_reload_keeps_the_old_configuration_if_the_new_is_wrong(gateway):
    good = gateway.config_file.read_text()
    gateway.config_file.write_text(good.replace("models:", "modles:"))
    refusal = gateway.http.post("/admin/reload")
    assert refusal.status_code == 400
    assert "modles" in refusal.json()["error"]["message"]
    assert gateway.chat().is_success

    gateway.config_file.write_text(good.replace("  m:\n", "  m:\n    aliases: [also]\n"))
    assert gateway.http.post("/admin/reload").json()["models"][0]["aliases"] == ["also"]


def test_the_stream_ends_when_its_key_is_withdrawn_and_at_shutdown(serve):
    gateway = serve(config(), key=KEY)
    with watching(gateway) as updates:
        next(updates)
        gateway.config_file.write_text(yaml.safe_dump(config(key="another-key-0123456789")))
        gateway.http.post("/admin/reload").raise_for_status()
        list(updates)

    gateway.http.headers["authorization"] = "Bearer another-key-0123456789"
    with watching(gateway) as updates:
        next(updates)
        gateway.process.terminate()
        list(updates)  # raises if the connection was cut at the drain's deadline instead
    assert gateway.process.wait(60) == 0


def test_the_page_is_open_and_what_it_shows_is_not(gateway):
    with httpx.Client(base_url=gateway.url, trust_env=False) as stranger:
        assert stranger.get("/").is_success
        for path in ("/admin/status", "/admin/events", "/admin/log", "/metrics"):
            assert stranger.get(path).status_code == 401


async def test_a_file_name_that_is_not_utf8_does_not_hide_the_status():
    snapshot = statuses.status(statuses.model(statuses.variant(detail="No file caf\udce9.gguf")))
    app = FastAPI()
    app.include_router(
        admin.admin_router(
            SimpleNamespace(events=EventBus(), status_in_slices=lambda: asyncio.sleep(0, snapshot))
        )
    )
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
        status = (await client.get("http://127.0.0.1/admin/status")).json()
    assert status["models"][0]["variants"][0]["detail"] == "No file caf?.gguf"
