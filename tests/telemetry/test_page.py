"""The status page in a real browser."""

import re
import time

import msgspec
import pytest
from playwright.sync_api import expect

from gateway.runtime.events import Notice, Served
from gateway.scheduling.types import State
from gateway.telemetry.logs import History
from tests.support import statuses
from tests.support.browser import browser_page
from tests.support.gateway import running_gateway, sim_variant, words
from tests.support.two_gears import two_gears, users

pytestmark = pytest.mark.full

MARKUP = "<img src=x id=planted>"


@pytest.fixture(scope="module")
def browser():
    with browser_page() as first_page:
        yield first_page.context.browser


@pytest.fixture
def page(browser):
    """Fails the test if a script throws, or the page's own policy blocks something."""
    with browser.new_context() as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", lambda said: "Policy" in said.text and faults.append(said.text))
        yield page
        assert faults == []


@pytest.fixture(scope="module")
def plain_gateway(tmp_path_factory):
    variants = {"v": sim_variant(), "bad": sim_variant(sim={"fail_start": MARKUP}, role="pinned")}
    config = {"models": {"m": {"variants": variants}}}
    with running_gateway(tmp_path_factory.mktemp("page"), config) as gateway:
        yield gateway


def show(page, gateway, snapshot, *events):
    """Open the page on a made-up status."""
    history = History()
    for event in events:
        history.record(event)
    update = {"time": time.time(), "status": snapshot, "entries": history.since(0)}
    body = b"data: %b\n\n" % msgspec.json.encode(update)
    page.route("**/admin/events", lambda route: route.fulfill(body=body))
    page.goto(gateway.url)


def test_a_burst_is_seen_to_move_from_one_engine_to_another_and_back(page, serve, tmp_path):
    gateway = serve(two_gears(tmp_path))
    page.goto(gateway.url)
    headline, decisions = page.locator(".headline"), page.locator("#decisions")
    batch = page.locator("#variants [data-name=batch]")

    with users(gateway, 1):
        expect(decisions).to_contain_text("answered by solo")
        expect(headline).to_have_text("m is on solo")
        expect(batch).to_contain_text("Stopped")
    with users(gateway, 16):
        expect(headline).to_have_text("m is on batch")
        expect(decisions).to_contain_text("Shifted from solo to batch")
        expect(batch).to_contain_text(re.compile(r"1\d of 32"))
        expect(page.locator("#devices [data-name=gpu0] .bar i")).to_have_count(2)
        expect(page.locator("#output .legend")).to_contain_text(re.compile(r"batch[1-9]"))
        expect(page.locator("#curves")).to_contain_text("batch overtakes solo")
    with users(gateway, 1):
        expect(decisions).to_contain_text("Shifted from batch to solo")

    page.reload()
    expect(decisions).to_contain_text("Shifted from solo to batch")
    expect(page.locator("#load [data-series=batch] .area").first).to_be_visible()


def test_the_buttons_load_and_unload(page, plain_gateway):
    page.goto(plain_gateway.url)
    page.get_by_label("Load v", exact=True).click()
    expect(page.locator("[data-name=v] .state")).to_have_text("Ready")
    page.get_by_label("Unload v").click()
    expect(page.locator("[data-name=v] .state")).to_have_text("Stopped")
    assert plain_gateway.variant("v")["state"] == "stopped"


def test_a_failed_start_is_explained_and_its_log_can_be_read(page, plain_gateway):
    page.goto(plain_gateway.url)
    page.get_by_label("Load bad", exact=True).click()
    expect(page.locator("#action-error")).to_contain_text(MARKUP)
    page.get_by_label("Log bad").click()
    expect(page.locator("#log-text")).to_contain_text(MARKUP)
    assert page.locator("#planted").count() == 0


def test_the_chat_box_says_which_variant_answered(page, plain_gateway):
    page.goto(plain_gateway.url)
    page.get_by_label("Message").fill(MARKUP)
    page.keyboard.press("Enter")
    expect(page.locator(".answer")).to_have_text(words(16))
    expect(page.locator(".byline")).to_have_text(re.compile(r"^v · .+ tokens/s$"))
    expect(page.locator(".question")).to_have_text(MARKUP)

    page.get_by_label("Variant to answer").select_option("bad")
    page.get_by_label("Message").fill("Again")
    page.keyboard.press("Enter")
    expect(page.locator("#chat .problem")).to_contain_text(MARKUP)


def test_it_asks_for_a_key_until_it_gets_an_admins_and_says_when_the_gateway_goes(page, serve):
    admin, user = "admin-key-0123456789", "user-key-0123456789"
    server = {"api_keys": [{"key": admin, "admin": True}, user]}
    gateway = serve({"server": server, "models": {"m": {"variants": {"v": sim_variant()}}}})
    page.goto(gateway.url)

    def offer(key):
        page.get_by_label("Admin key").fill(key)
        page.keyboard.press("Enter")

    offer("wrong")
    expect(page.locator("#key-refusal")).to_contain_text("not one of this server's")
    offer(user)
    expect(page.locator("#key-refusal")).to_contain_text("may not use /admin")
    offer(admin)
    expect(page.locator("#connection")).to_have_text("Live")
    page.reload()
    expect(page.locator("#connection")).to_have_text("Live")
    gateway.stop()
    expect(page.locator("#connection")).to_have_text("Reconnecting")


def test_nodes_replicas_and_other_models_are_shown(page, plain_gateway):
    snapshot = statuses.two_nodes()
    snapshot.models.append(statuses.model(name="org/other model"))
    show(page, plain_gateway, snapshot)

    expect(page.locator("#devices h3")).to_have_text(["This machine", "Node east"])
    expect(page.locator('[data-name="solo #1"]')).to_contain_text("east/gpu0")
    expect(page.locator("#summary dd").first).to_have_text("5")
    page.get_by_role("link", name="org/other model").click()
    expect(page.locator(".headline")).to_have_text("org/other model is being read")


def test_the_past_is_rebuilt_from_the_timings_of_requests(page, plain_gateway):
    timings = {"wait_seconds": 1, "first_token_seconds": 2, "total_seconds": 4}
    request = {"time": 999.5, "variant": "v", "output_tokens": 100, **timings}
    page.goto(plain_gateway.url)
    seconds = page.evaluate(
        """async (request) => {
            const timeline = new (await import("/static/timeline.js")).Timeline(1000);
            timeline.note(request);
            return timeline.points.slice(-5).map(
                (point) => [point.queued, point.running.get("v"), point.output.get("v")]);
        }""",
        request,
    )
    assert seconds == [[0.5, 0, 0], [0.5, 0.5, 0], [0, 1, 25], [0, 1, 50], [0, 0.5, 25]]


@pytest.mark.parametrize("width", [320, 800, 1280])
def test_any_text_stays_text_and_within_the_screen(page, plain_gateway, width):
    text = MARKUP + "x" * 80
    variant = statuses.variant(
        text, on=text, engine=text, state=State.FAILED, detail=text, compromises=[text]
    )
    snapshot = statuses.status(
        statuses.model(variant, name=text),
        statuses.model(),
        problems=[text],
        devices=[statuses.device(text, label=text)],
    )
    events = Notice(level="info", message=text), Served(id=text, model=text, outcome=text)
    page.set_viewport_size({"width": width, "height": 700})
    show(page, plain_gateway, snapshot, *events)

    expect(page.locator("#decisions li")).to_have_count(2)
    assert page.locator("#planted").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= width
