"""Loading and unloading one replica, asking first what a load would stop, and the feed."""

import pytest

from engines.process.output import as_plain_text
from tests.support.gateway import eventually, running_gateway, sim_variant


def config():
    def model(sim=None, **settings):
        return {"variants": {"v": sim_variant(sim=sim, **settings)}}

    models = {
        "pair": model(memory="2GiB", replicas={"max": 2}),
        "small": model(memory="14GiB", device="gpu0"),
        "large": model(memory="20GiB", device="gpu0"),
        "huge": model(memory="80GiB", device="gpu0"),
        "broken": model({"fail_start": "no such kernel"}),
    }
    return {"devices": {"gpu0": {"memory": "24GiB"}, "gpu1": {"memory": "24GiB"}}, "models": models}


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with running_gateway(tmp_path_factory.mktemp("controls"), config()) as gateway:
        gateway.wait_until_ready()
        yield gateway


def command(gateway, action, model, **fields):
    """Gives the states of the model's replicas afterwards."""
    reply = gateway.http.post(f"/admin/{action}", json={"model": model, **fields})
    [status] = [each for each in reply.raise_for_status().json()["models"] if each["name"] == model]
    return [variant["state"] for variant in status["variants"]]


def test_one_replica_is_loaded_and_unloaded_without_the_others(gateway):
    assert command(gateway, "load", "pair", variant="v", replica=1) == ["stopped", "ready"]
    assert command(gateway, "load", "pair", variant="v", replica=0) == ["ready", "ready"]
    assert command(gateway, "unload", "pair", variant="v", replica=1) == ["ready", "stopped"]
    assert command(gateway, "unload", "pair") == ["stopped", "stopped"]


@pytest.mark.parametrize(
    ("fields", "words"),
    [({"replica": 0}, "give `variant` too"), ({"variant": "v", "replica": 2}, "from 0 to 1")],
)
def test_a_replica_that_is_not_there_is_refused(gateway, fields, words):
    refusal = gateway.http.post("/admin/unload", json={"model": "pair", **fields})
    assert refusal.status_code == 400
    assert words in refusal.json()["error"]["message"]


def test_a_plan_names_what_a_load_then_stops(gateway):
    def plan(model):
        return gateway.http.get("/admin/plan", params={"model": model}).json()

    assert plan("large")["evicts"] == []
    command(gateway, "load", "small")
    assert plan("large")["evicts"] == [
        {"model": "small", "variant": "v", "replica": 0, "running": 0}
    ]
    assert "does not fit" in plan("huge")["error"]["message"]
    assert gateway.variant("v", "huge")["footprint_bytes"] is None
    assert gateway.variant("v", "small")["state"] == "ready"

    assert command(gateway, "load", "large", wait=False) != ["ready"]
    eventually(lambda: gateway.variant("v", "large")["state"] == "ready")
    assert gateway.variant("v", "small")["state"] == "stopped"
    command(gateway, "unload", "large")


def test_the_feed_gives_everything_once_and_then_only_changes(gateway):
    def since(update):
        return gateway.http.get("/admin/updates", params={"since": update["cursor"]}).json()

    first = since({"cursor": "from-another-run"})
    assert first["whole"]
    assert first["names"] == [model["name"] for model in first["status"]["models"]]
    quiet = since(first)
    assert (quiet["whole"], quiet["names"], quiet["entries"]) == (False, None, [])
    assert quiet["status"]["models"] == []

    request_id = gateway.chat(model="small").headers["x-request-id"]
    for reader in (first, quiet):
        update = since(reader)
        assert [model["name"] for model in update["status"]["models"]] == ["small"]
        assert update["entries"][-1]["id"] == request_id

    fewer = config()
    del fewer["models"]["huge"]
    fewer["models"]["large"]["aliases"] = ["big"]
    gateway.rewrite_config(fewer)
    gateway.http.post("/admin/reload").raise_for_status()
    update = since(update)
    assert update["names"] == list(fewer["models"])
    assert ["big"] in [model["aliases"] for model in update["status"]["models"]]


def test_a_failure_is_still_told_after_its_back_off(gateway):
    command(gateway, "load", "broken", wait=False)
    eventually(lambda: gateway.variant("v", "broken")["failure"])
    eventually(lambda: gateway.variant("v", "broken")["state"] != "failed")
    assert "no such kernel" in gateway.variant("v", "broken")["failure"]


@pytest.mark.parametrize(
    ("printed", "shown"),
    [
        ("\x1b[1;36m(pid=7)\x1b[0;0m \x1b[38;5;208mINFO\x1b[m\tok\n", "(pid=7) INFO\tok\n"),
        ("\x1b[?25l10%\r\x1b[2K50%\r100%\x1b[?25h\r\ndone\r\n", "100%\ndone\n"),
        ("\x1b]8;;file:///a\x1b\\a\x1b]8;;\x1b\\ \x1b]0;title\x07\x1b(Bb\x07", "a b"),
    ],
)
def test_a_log_is_given_as_a_terminal_would_show_it(printed, shown):
    assert as_plain_text(printed) == shown
