"""Chatting in the console."""

import base64
import re
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from tests.support.console import MARKUP, button, say, set_up
from tests.support.gateway import one_model, running_gateway, sim_events, sim_variant, words
from tests.support.quirky_engine import quirky_variant

pytestmark = pytest.mark.full

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg=="  # noqa: E501


def config(events, order="ab"):
    def sim(name, settings=None, **flags):
        return sim_variant(name, {"events": events, **flags}, **settings or {})

    variants = {
        "m": {f"{name}é": sim(name, {"supports": {"vision": False}}) for name in order},
        "short": {"v": sim("short", {"context": 64}, context=64)},
        "slow": {"v": sim("slow", speed={1: 129}, start_seconds=2)},
        "seer": {"v": sim("seer", {"supports": {"vision": True}})},
        "thinker": {"v": quirky_variant()},
    }
    return {"models": {name: {"variants": each} for name, each in variants.items()}}


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    folder = tmp_path_factory.mktemp("playground")
    with running_gateway(folder, config(folder / "events")) as gateway:
        gateway.events = folder / "events"
        yield gateway


def last_request(gateway, engine=None):
    """What a simulated engine was last sent."""
    requests = sim_events(gateway.events, "request")
    body = [each for each in requests if engine in (None, each["name"])][-1]["body"]
    texts = [message["content"] for message in body["messages"]]
    return SimpleNamespace(body=body, texts=texts)


def test_settings_are_sent_a_cut_is_noted_and_a_new_chat_forgets(page, gateway):
    page.goto(f"{gateway.url}/#/playground/m")
    set_up(page, system_prompt="Be brief.", temperature="0.25", max_tokens="3")
    exchange = say(page, MARKUP)
    expect(exchange.locator(".question")).to_have_text(MARKUP)
    expect(exchange.locator(".answer")).to_have_text(words(3))
    expect(exchange.locator(".notice")).to_contain_text("was cut at the limit")
    say(page, "More")
    assert last_request(gateway).texts == ["Be brief.", MARKUP, words(3), "More"]
    assert last_request(gateway).body["temperature"] == 0.25

    button(page, "New chat").click()
    expect(page.locator(".exchange")).to_have_count(0)
    say(page, "Anew")
    assert last_request(gateway).texts == ["Be brief.", "Anew"]


def test_what_a_model_writes_stays_text(page, gateway):
    delta = f'{{"content": "{MARKUP} **a**", "reasoning_content": "{MARKUP}"}}'
    body = f'data: {{"choices": [{{"delta": {delta}}}]}}\n\n'
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=body))
    page.goto(f"{gateway.url}/#/playground/m")
    exchange = say(page, "Hi")
    expect(exchange.locator(".answer")).to_have_text(f"{MARKUP} **a**")
    expect(exchange.locator(".problem")).to_contain_text("closed before the answer was finished")
    assert page.locator("#planted").count() == 0


def test_a_conversation_survives_other_models_other_views_and_a_reload(page, gateway):
    page.goto(f"{gateway.url}/#/playground/m")
    say(page, "Remember me")
    page.get_by_label("Message").fill("Unsent")
    page.get_by_label("Model", exact=True).select_option("short")
    expect(page.locator(".exchange")).to_have_count(0)
    page.get_by_role("link", name="Requests").click()
    page.reload()
    page.get_by_role("link", name="Playground").click()
    page.get_by_label("Model", exact=True).select_option("m")

    expect(page.locator(".question")).to_have_text("Remember me")
    expect(page.get_by_label("Message")).to_have_value("Unsent")
    say(page, "Do you?")
    assert last_request(gateway).texts == ["Remember me", words(16), "Do you?"]


def test_a_full_context_drops_old_messages_says_so_and_goes_on(page, gateway):
    page.goto(f"{gateway.url}/#/playground/short")
    for number in range(7):
        exchange = say(page, f"Message {number}")
        expect(exchange.locator(".answer")).to_have_text(words(16))
    expect(exchange.locator(".notice")).to_contain_text("The context is full")
    assert "Message 5" in last_request(gateway).texts
    assert "Message 0" not in last_request(gateway).texts

    expect(say(page, "long " * 100).locator(".problem")).to_contain_text("context")
    expect(say(page, "Short").locator(".answer")).to_have_text(words(16))
    assert "Message 6" in last_request(gateway).texts


def test_tokens_a_second_leave_out_the_wait(page, gateway):
    gateway.http.post("/admin/unload", json={"model": "slow"}).raise_for_status()
    page.goto(f"{gateway.url}/#/playground/slow")
    set_up(page, max_tokens="129")
    byline = say(page, "Hi").locator(".byline")
    expect(byline).to_contain_text("tokens/s")

    figures = re.search(r"first token ([\d.]+) s · (\d+) tokens/s", byline.text_content())
    assert float(figures[1]) >= 2
    assert int(figures[2]) > 129 / 3  # the most that it could be with the start counted


def test_two_variants_answer_side_by_side_each_with_its_own_past(page, gateway):
    page.goto(f"{gateway.url}/#/playground/m")
    page.get_by_label("Variant to answer").select_option("aé")
    button(page, "Compare").click()
    expect(say(page, "One").locator(".byline b")).to_have_text(["aé", "bé"])
    expect(say(page, "[error:b@2]").locator(".problem")).to_have_count(1)
    say(page, "Three")
    assert len(last_request(gateway, "a").texts) == 5
    assert last_request(gateway, "b").texts == ["One", words(16), "Three"]


def test_a_pin_stays_on_its_variant_when_a_reload_reorders_or_removes_them(page, gateway):
    def reload(order):
        gateway.rewrite_config(config(gateway.events, order))
        gateway.http.post("/admin/reload").raise_for_status()

    reload("ab")
    page.goto(f"{gateway.url}/#/playground/m")
    pin = page.get_by_label("Variant to answer")
    pin.select_option("bé")
    reload("ba")
    expect(pin.locator("option")).to_have_text(["Any variant", "bé", "aé"])
    expect(pin).to_have_value("bé")
    expect(say(page, "Hi").locator(".byline b")).to_have_text("bé")

    reload("ac")
    expect(pin.locator("option:checked")).to_have_text("bé (gone)")
    expect(say(page, "Hi").locator(".problem")).to_contain_text("bé")
    reload("ab")


def test_reasoning_is_shown_apart_and_is_not_sent_back(page, gateway):
    page.goto(f"{gateway.url}/#/playground/thinker")
    exchange = say(page, "[think]")
    exchange.get_by_text("Reasoning").click()
    expect(exchange.get_by_text("Let me think.")).to_be_visible()
    expect(exchange.locator(".answer")).not_to_contain_text("think")
    with page.expect_request("**/v1/chat/completions") as sent:
        say(page, "Go on")
    assert "Let me" not in sent.value.post_data


def test_an_image_goes_to_a_model_that_can_see(page, gateway):
    image = {"name": "dot.png", "mimeType": "image/png", "buffer": base64.b64decode(PIXEL)}
    page.goto(f"{gateway.url}/#/playground/seer")
    with page.expect_file_chooser() as chooser:
        button(page, "Attach an image").click()
    chooser.value.set_files([image, {"name": "a.txt", "mimeType": "text/plain", "buffer": b"a"}])
    expect(page.locator(".composer")).to_contain_text("a.txt cannot be read as an image")

    expect(say(page, "What is it?").get_by_alt_text("dot.png")).to_have_js_property(
        "naturalWidth", 1
    )
    [[picture, text]] = last_request(gateway).texts
    assert picture["image_url"]["url"] == f"data:image/png;base64,{PIXEL}"
    assert text["text"] == "What is it?"
    page.get_by_label("Model", exact=True).select_option("m")
    expect(button(page, "Attach an image")).to_have_count(0)


@pytest.mark.parametrize("page", ["desktop"], indirect=True)
def test_a_conversation_goes_on_past_the_limit_of_a_body_and_a_cut_names_the_budget(page, serve):
    key = {"key": "admin-secret", "admin": True, "tokens": "700/day"}
    config = one_model({"max_body": 2000}, {"api_keys": [key]}, v=sim_variant())
    page.goto(f"{serve(config).url}/#/playground/m")
    page.get_by_label("Admin key").fill(key["key"])
    page.keyboard.press("Enter")
    for letter in "ab":
        exchange = say(page, letter * 1200)
        expect(exchange.locator(".answer")).to_have_text(words(16))
    expect(exchange.locator(".notice")).to_contain_text("not shown the oldest 1 exchange")

    button(page, "New chat").click()
    set_up(page, max_tokens="5000")
    expect(say(page, "Go on").locator(".notice")).to_contain_text("used its budget")
