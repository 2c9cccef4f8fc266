"""What the console shows: models, one model, requests, keys and the API reference."""

import re
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from gateway.runtime.events import FailedOver, Notice, Paused, Served
from gateway.scheduling.types import Reason, State, Why
from tests.support import statuses
from tests.support.console import MARKUP, button, row, say, show
from tests.support.gateway import running_gateway, sim_variant, words
from tests.support.many_models import ADMIN_KEY, KEYS, many_models
from tests.support.two_gears import two_gears, users

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    config = {"models": {"m": {"variants": {"v": sim_variant()}}}}
    with running_gateway(tmp_path_factory.mktemp("plain"), config) as gateway:
        yield gateway


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    folder = tmp_path_factory.mktemp("team")
    with running_gateway(folder, many_models(folder), key=ADMIN_KEY) as gateway:
        gateway.wait_until_ready()
        evals = {"authorization": f"Bearer {KEYS['nightly-evals']}"}
        gateway.chat("private-prompt", model="tuned-8b")
        for _ in range(2):
            gateway.chat("private-prompt", model="chat-1b", headers=evals, max_tokens=499)
        yield gateway


def offer(page, key):
    page.get_by_label("Admin key").fill(key)
    page.keyboard.press("Enter")


def test_thirty_models_are_listed_and_the_broken_ones_stand_out(page, team):
    page.goto(team.url)
    offer(page, ADMIN_KEY)
    rows = page.locator("#models tbody tr")
    expect(rows).to_have_count(30)
    expect(row(page, "simulated-8b")).to_contain_text(re.compile("Ready.*0 of 4.*6.0 GiB"))
    expect(row(page, "coder-14b")).to_contain_text(re.compile("Not loaded.*9.4 GiB.*Fits"))
    expect(row(page, "chat-70b")).to_contain_text("Does not fit")
    expect(row(page, "tuned-8b").locator(".cause")).to_contain_text("attn_q.weight' is missing")
    assert rows.nth(3).get_attribute("class") == "broken"  # straight after the two that are loaded

    page.get_by_role("button", name="Problems").click()
    expect(rows.locator(".name a")).to_have_text(["chat-70b", "tuned-8b"])
    page.get_by_role("button", name="All").click()
    page.keyboard.press("/")
    page.keyboard.type("32B cod")
    expect(rows.locator(".name a")).to_have_text(["coder-32b"])
    rows.locator(".name a").click()
    expect(page.locator(".headline")).to_have_text("coder-32b is not loaded")


def test_requests_show_their_key_and_cause_and_keys_their_use(page, team):
    page.goto(f"{team.url}/#/requests")
    offer(page, ADMIN_KEY)
    rows = page.locator("#requests tbody tr")
    expect(rows.locator(".key")).to_have_text(["nightly-evals", "nightly-evals", "admin"])
    expect(rows.nth(0)).to_contain_text("Insufficient quota")
    expect(rows.nth(1).locator(".output")).to_have_text(re.compile(r"^49\d$"))
    expect(rows.nth(1).locator(".outcome")).to_contain_text("only variant")
    expect(rows.nth(1).locator(".outcome")).to_contain_text("cut short")
    expect(rows.nth(2)).to_contain_text("attn_q.weight' is missing")
    assert "private" not in page.content()
    page.get_by_role("searchbox").fill("nightly")
    page.get_by_role("button", name="Failed").click()
    expect(rows).to_have_count(1)

    page.get_by_role("link", name="Keys").click()
    expect(row(page, "nightly-evals").locator(".budget")).to_contain_text("of 500/day")
    expect(row(page, "nightly-evals").locator(".budget")).to_contain_text("Spent")
    expect(row(page, "nightly-evals").locator(".output")).to_have_text(re.compile(r"^49\d$"))
    expect(row(page, "open-webui")).to_contain_text("No limit")


def test_it_asks_for_a_key_until_it_gets_an_admins(page, team):
    page.goto(team.url)
    offer(page, "wrong")
    expect(page.locator("#key-refusal")).to_contain_text("not one of this server's")
    offer(page, KEYS["agents"])
    expect(page.locator("#key-refusal")).to_contain_text("may not use /admin")
    offer(page, ADMIN_KEY)
    expect(page.locator("#connection")).to_have_text("Live")
    page.reload()
    button(page, "Forget key").click()
    expect(page.locator("#connection")).to_have_text("Locked")


@pytest.mark.parametrize("page", ["desktop"], indirect=True)
def test_a_burst_is_seen_to_move_from_one_engine_to_another_and_back(page, serve, tmp_path):
    gateway = serve(two_gears(tmp_path))
    page.goto(gateway.url)
    headline, decisions = page.locator(".headline"), page.locator("#decisions")

    with users(gateway, 1):
        expect(decisions).to_contain_text("answered by solo")
        expect(headline).to_have_text("m is on solo")
        expect(row(page, "batch")).to_contain_text("Not loaded")
    with users(gateway, 16):
        expect(headline).to_have_text("m is on batch")
        expect(decisions).to_contain_text("Shifted from solo to batch")
        expect(row(page, "batch")).to_contain_text(re.compile(r"1\d of 32"))
        expect(page.locator("#devices [data-name=gpu0] .bar i")).to_have_count(2)
        expect(page.locator("#output .legend")).to_contain_text(re.compile(r"batch[1-9]"))
        expect(page.locator("#curves")).to_contain_text("batch overtakes solo")
    with users(gateway, 1):
        expect(decisions).to_contain_text("Shifted from batch to solo")

    page.reload()
    expect(decisions).to_contain_text("Shifted from solo to batch")
    expect(page.locator("#load [data-series=batch] .area").first).to_be_visible()


def test_a_group_of_decisions_says_only_what_is_true_of_all(page, plain):
    def served(text, why=Why.FASTEST, **fields):
        usual = {"id": "r", "model": "m", "variant": "solo", "outcome": "ok"}
        return Served(**usual | {"reason": Reason(why, text)} | fields)

    def failover(cause):
        return FailedOver(
            id="r", model="m", variant="solo", engine="e", continued=False, cause=cause
        )

    def paused(load):
        reason = Reason(Why.FASTEST, f"fastest for {load} requests at once")
        return Paused(id="r", model="m", variant="solo", engine="e", reason=reason, output_tokens=1)

    events = [served(f"fastest for {load} requests at once") for load in (8, 20, 3)]
    events += [served("fastest for one request at a time")]
    events += [served("", outcome="engine_unavailable", cause=cause) for cause in "aab"]
    events += [failover("it died"), failover("it stalled"), paused(4), paused(9)]
    show(page, plain, statuses.status(statuses.model(statuses.variant())), *events)

    expect(page.locator("#decisions span")).to_have_text(
        [
            "2 requests paused on solo: fastest for 4 to 9 requests at once",
            "1 request sent again after solo failed: it stalled",
            "1 request sent again after solo failed: it died",
            "1 request failed on solo: b",
            "2 requests failed on solo: a",
            "1 request answered by solo: fastest for one request at a time",
            "3 requests answered by solo: fastest for 3 to 20 requests at once",
        ]
    )


def test_what_routing_has_saved_or_cost_is_marked_as_an_estimate(page, plain):
    estimate = {"saved_seconds": 300.0, "best_single": "solo"}

    def with_estimate(route):
        update = plain.http.get("/admin/updates").json()
        update["status"]["models"][0] |= estimate
        route.fulfill(json=update)

    page.route("**/admin/updates?*", with_estimate)
    page.goto(f"{plain.url}/#/requests")
    figure = page.locator(".figures div").last
    expect(figure).to_have_text("Waiting saved≈ 5 minEstimate, against solo alone")
    estimate["saved_seconds"] = -12.0
    expect(figure).to_contain_text("Waiting added≈ 12 s")
    estimate["saved_seconds"] = None
    expect(page.get_by_text("Estimate")).to_have_count(0)


def test_an_outage_is_announced_however_far_the_page_is_scrolled(page, serve):
    gateway = serve({"models": {f"m{n}": {"variants": {"v": sim_variant()}} for n in range(30)}})
    page.goto(gateway.url)
    row(page, "m29").scroll_into_view_if_needed()
    gateway.stop()

    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
    assert page.evaluate("scrollY") > 500
    assert page.title().startswith("Offline")


def test_a_gateway_that_hangs_is_not_called_live_until_it_is_back(page, plain):
    page.goto(plain.url)
    expect(page.locator("#connection")).to_have_text("Live")
    page.route("**/admin/updates?*", lambda route: None)
    expect(page.get_by_role("alert")).to_contain_text("did not answer in time")
    page.unroute_all(behavior="ignoreErrors")
    expect(page.locator("#alerts")).to_be_empty()


def test_the_console_and_the_reference_work_offline_behind_a_prefix(page, plain):
    strays = []

    def proxy(route):
        if urlsplit(route.request.url).path.startswith("/llm/"):
            return route.continue_(url=route.request.url.replace("/llm/", "/", 1))
        strays.append(route.request.url)
        return route.abort()

    page.route("**/*", proxy)
    page.goto(f"{plain.url}/llm/#/playground")
    expect(say(page, "Hi").locator(".answer")).to_have_text(words(16))
    page.get_by_role("link", name="API").click()

    paths = plain.http.get("/openapi.json").json()["paths"]
    expect(page.locator(".route")).to_have_count(sum(map(len, paths.values())))
    page.get_by_text("/v1/chat/completions", exact=True).click()
    expect(page.locator(".fields li", has_text="temperature")).to_contain_text("up to 2")
    page.locator(".fields summary", has_text=re.compile("^stream_options")).click()
    expect(page.get_by_text("include_usage")).to_be_visible()
    button(page, "Send").click()
    expect(page.locator(".trial pre")).to_contain_text("w15")
    expect(page.locator("main > p code")).to_have_text(f"{plain.url}/llm/v1")

    page.evaluate("for (const each of document.querySelectorAll('.route')) each.open = true")
    expect(page.locator(".trial")).to_have_count(page.locator(".route").count())
    assert strays == []


def test_nodes_replicas_and_other_models_are_shown(page, plain):
    snapshot = statuses.two_nodes()
    snapshot.models.append(statuses.model(name="org/other model"))
    show(page, plain, snapshot, at="#/models/m")

    expect(page.locator("#devices h3")).to_have_text(["This machine", "Node east"])
    expect(row(page, "solo #1")).to_contain_text("east/gpu0")
    expect(page.locator("#summary dd").first).to_have_text("5")
    page.get_by_role("link", name="All models").click()
    page.get_by_role("link", name="org/other model").click()
    expect(page.locator(".headline")).to_have_text("org/other model is being read")


@pytest.mark.parametrize("page", ["desktop"], indirect=True)
def test_the_past_is_rebuilt_from_the_timings_of_requests(page, plain):
    timings = {"wait_seconds": 1, "first_token_seconds": 2, "total_seconds": 4}
    request = {"time": 999.5, "variant": "v", "output_tokens": 100, **timings}
    page.goto(plain.url)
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


@pytest.mark.parametrize("page", ["desktop"], indirect=True)
def test_any_text_stays_text_and_within_the_screen(page, plain):
    text = MARKUP + "x" * 80
    variant = statuses.variant(
        text, on=text, engine=text, state=State.FAILED, detail=text, compromises=[text]
    )
    snapshot = statuses.status(
        statuses.model(variant, statuses.variant(), name=text),
        statuses.model(),
        problems=[text],
        devices=[statuses.device(text, label=text)],
    )
    request = Served(id=text, model=text, variant=text, outcome=text, cause=text, client=text)
    show(page, plain, snapshot, Notice(level="info", message=text), request)

    for view in ("models", f"models/{text}", f"playground/{text}", "requests"):
        page.goto(f"{plain.url}/#/{view}")
        expect(page.locator("main")).to_contain_text(text)
        for width in (320, 800, 1100, 1280):
            page.set_viewport_size({"width": width, "height": 700})
            assert page.evaluate("document.documentElement.scrollWidth") <= width, (view, width)
        assert page.locator("#planted").count() == 0
