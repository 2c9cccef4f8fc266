"""What the console's tests do again and again."""

import msgspec

from gateway.telemetry.feed import Feed
from gateway.telemetry.history import History

MARKUP = "<img src=x id=planted>"


def show(page, gateway, snapshot, *events, at=""):
    """Open the page on a made-up status."""
    history = History()
    for event in events:
        history.record(event)
    body = msgspec.json.encode(Feed(history).since("", snapshot))
    page.route("**/admin/updates?*", lambda route: route.fulfill(body=body))
    page.goto(f"{gateway.url}/{at}")


def row(page, name):
    return page.locator(f'tr[data-name="{name}"]')


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def say(page, text):
    """Send a message in the playground, and give its exchange once the answers have ended."""
    exchange = page.locator(".exchange").nth(page.locator(".exchange").count())
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")
    button(exchange, "Answer again").wait_for()
    return exchange


def set_up(page, **settings):
    """On a phone the settings take the conversation's place while they are open."""
    page.get_by_label("Message").wait_for()
    switch = page.locator(".settings-switch")
    if is_hidden := switch.is_visible():
        switch.click()
    for label, value in settings.items():
        page.get_by_label(label.replace("_", " ")).fill(value)
    if is_hidden:
        switch.click()


def unload_all(gateway):
    for model in gateway.status()["models"]:
        gateway.http.post("/admin/unload", json={"model": model["name"]}).raise_for_status()
