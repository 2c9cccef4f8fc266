"""Loading, unloading, pulling and removing from the console."""

import re

import pytest
from playwright.sync_api import expect

from tests.support import real
from tests.support.console import MARKUP, button, row, say, set_up, unload_all
from tests.support.gateway import eventually, running_gateway, sim_variant, words
from tests.support.hub import running_hub

pytestmark = pytest.mark.full

COLOURED = f"\x1b[?25l\x1b[1;31merror:\x1b[0m {MARKUP}"


@pytest.fixture(scope="module")
def shared_gateway(tmp_path_factory):
    def model(sim=None, **settings):
        return {"variants": {"v": sim_variant(sim=sim, **settings)}}

    models = {
        "pair": model(memory="2GiB", replicas={"max": 2}),
        "small": model({"speed": {1: 50, 8: 400}}, memory="14GiB", device="gpu0", slots=8),
        "large": model(memory="20GiB", device="gpu0"),
        "huge": model(memory="80GiB", device="gpu0"),
        "broken": model({"fail_start": COLOURED}, memory="1GiB", device="gpu1"),
    }
    devices = {"gpu0": {"memory": "24GiB"}, "gpu1": {"memory": "24GiB"}}
    folder = tmp_path_factory.mktemp("actions")
    with running_gateway(folder, {"devices": devices, "models": models}) as gateway:
        gateway.wait_until_ready()
        yield gateway


@pytest.fixture
def gateway(shared_gateway):
    unload_all(shared_gateway)
    return shared_gateway


def states(gateway, name):
    [model] = [model for model in gateway.status()["models"] if model["name"] == name]
    return [variant["state"] for variant in model["variants"]]


def test_a_replicas_buttons_act_on_that_replica_alone(page, gateway):
    page.goto(f"{gateway.url}/#/models/pair")
    labels = page.locator("#variants .state")
    button(page, "Load v #1").click()
    expect(labels).to_have_text(["Not loaded", "Ready"])
    button(page, "Load v #0").click()
    expect(labels).to_have_text(["Ready", "Ready"])
    button(page, "Unload v #1").click()
    expect(labels).to_have_text(["Ready", "Not loaded"])
    assert states(gateway, "pair") == ["ready", "stopped"]


def test_a_load_that_would_stop_another_model_asks_first(page, gateway):
    gateway.chat(model="small").raise_for_status()
    page.goto(f"{gateway.url}/#/playground/large")
    expect(page.locator(".composer")).to_contain_text("stops small to make room")

    page.get_by_role("link", name="Models").click()
    button(page, "Load large").click()
    expect(page.get_by_role("dialog")).to_contain_text("Loading it stops small.")
    page.keyboard.press("Escape")
    expect(button(page, "Load large")).to_be_focused()
    assert (states(gateway, "small"), states(gateway, "large")) == (["ready"], ["stopped"])

    button(page, "Load large").click()
    button(page, "Stop and load").click()
    expect(row(page, "large")).to_contain_text("Ready")
    expect(row(page, "small")).to_contain_text("Not loaded")


def test_an_error_stays_with_its_model_and_then_goes(page, gateway):
    page.goto(gateway.url)
    errors = page.locator("main .problem")
    button(page, "Load huge").click()
    expect(row(page, "huge").locator(".problem")).to_contain_text("does not fit")
    expect(errors).to_have_count(1)
    button(page, "Dismiss").click()
    expect(errors).to_have_count(0)

    row(page, "huge").get_by_role("link", name="huge").click()
    button(page, "Load v").click()
    expect(errors).to_contain_text("Could not load v")
    for name in ("small", "huge"):
        page.goto(f"{gateway.url}/#/models/{name}")
        expect(page.locator(".headline")).to_contain_text(name)
        expect(errors).to_have_count(0)

    page.goto(f"{gateway.url}/#/models/small")
    page.route("**/admin/load", lambda route: route.abort())
    button(page, "Load v").click()
    expect(errors).to_contain_text("cannot be reached")
    gateway.chat(model="small").raise_for_status()
    expect(errors).to_have_count(0)


def test_a_failed_start_is_explained_and_its_log_has_no_colour_codes(page, gateway):
    page.goto(f"{gateway.url}/#/models/broken")
    page.locator("#variants .command").click()
    expect(row(page, "v").locator(".notes")).to_contain_text(f"error: {MARKUP}")
    button(page, "Log of v").click()
    expect(page.locator("#log-text")).to_contain_text(f"error: {MARKUP}")
    assert not re.search(r"\x1b|\[\?25l|\[0m", page.content())
    assert page.locator("#planted").count() == 0


def test_a_double_press_does_not_undo_what_it_began(page, gateway):
    posted = []
    page.on("request", lambda sent: sent.method == "POST" and posted.append(sent.url))
    page.goto(gateway.url)

    # The slowest of double clicks: its second half comes after the button has changed.
    button(page, "Load small").click()
    button(page, "Unload small").wait_for()
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    expect(row(page, "small")).to_contain_text("Ready")

    button(page, "Load large").dblclick(delay=100)
    expect(page.get_by_role("dialog")).to_be_visible()
    page.keyboard.press("Escape")

    page.goto(f"{gateway.url}/#/playground/small")
    for number, press_twice in enumerate([page.dblclick, press_enter_twice(page)]):
        page.get_by_label("Message").fill("Hi")
        press_twice(".composer .primary")
        expect(page.locator(".byline").nth(number)).to_contain_text("16 tokens")
    expect(page.locator(".answer")).to_have_text([words(16)] * 2)
    assert [url.rpartition("/")[2] for url in posted] == ["load", "completions", "completions"]


def press_enter_twice(page):
    def press(selector):
        page.focus(selector)
        page.keyboard.press("Enter", delay=50)
        page.keyboard.press("Enter")

    return press


def test_buttons_work_at_once_beside_seven_tabs_that_are_all_waiting_for_answers(page, gateway):
    gateway.chat(model="small").raise_for_status()
    tabs = [page.context.new_page() for _ in range(7)]
    for tab in tabs:
        tab.goto(f"{gateway.url}/#/playground/small")
        tab.get_by_label("Message").fill("[hang:*@1]")
        tab.keyboard.press("Enter")
    eventually(lambda: gateway.variant("v", "small")["running"] >= 4)

    page.goto(gateway.url)
    button(page, "Load pair").click()
    expect(row(page, "pair")).to_contain_text("Ready")
    assert gateway.variant("v", "small")["running"] == 4

    for tab in (tabs[-1], tabs[0]):  # One was waiting for a connection, and one had it.
        button(tab, "Stop").click()
        expect(tab.locator(".notice")).to_have_text("Stopped.")
    expect(tabs[4].locator(".answer")).to_have_text("w0")


def test_a_model_is_pulled_chatted_with_and_removed(page, serve, tmp_path, monkeypatch):
    weights = real.smol_gguf()
    real.llama_server()
    with running_hub(tmp_path, monkeypatch) as hub:
        hub.publish("acme/smol-GGUF", {"smol-Q8_0.gguf": weights})
        gateway = serve({"library": True})
        page.goto(gateway.url)
        expect(page.locator("main")).to_contain_text("no models yet")

        button(page, "Pull a model").click()
        page.get_by_label("Repository").fill(str(weights))
        page.keyboard.press("Enter")
        expect(page.get_by_role("dialog").get_by_role("alert")).to_be_visible()

        hub.trickle_after_bytes = weights.stat().st_size // 2
        page.get_by_label("Repository").fill("acme/smol-GGUF")
        page.get_by_label("Name").fill("smol")
        page.keyboard.press("Enter")
        pull = page.locator("[data-pull=smol]")
        expect(pull).to_contain_text(re.compile(r"[1-9]\d MiB of 1\d\d MiB"))
        assert 0 < pull.get_by_role("progressbar").evaluate("bar => bar.position") < 1
        button(page, "Cancel the pull of smol").click()
        expect(pull).to_contain_text("Cancelled")
        hub.trickle_after_bytes = None
        button(page, "Resume").click()
        pull.get_by_role("link", name="Chat").click()

        set_up(page, temperature="0", max_tokens="12")
        exchange = say(page, "What is the capital of France?")
        expect(exchange.locator(".answer")).to_contain_text("Paris")
        expect(exchange.locator(".byline")).to_contain_text("tokens/s")

        page.get_by_role("link", name="Models").click()
        button(page, "Remove smol").click()
        button(page, "Remove").click()
        expect(page.locator("main")).to_contain_text("no models yet")
        eventually(lambda: not list((tmp_path / "hf").rglob("*.gguf")), 15)
