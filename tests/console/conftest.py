"""Each test of the console runs in Chromium, at a desktop's size and at a phone's."""

from urllib.parse import urlsplit

import pytest

from tests.support.browser import PATIENCE_MS, browser_page

SCREENS = {
    "desktop": {"viewport": {"width": 1280, "height": 800}},
    "phone": {"viewport": {"width": 375, "height": 667}, "has_touch": True},
}


@pytest.fixture(scope="module")
def browser():
    with browser_page() as first_page:
        yield first_page.context.browser


@pytest.fixture(params=SCREENS)
def page(browser, request):
    """Fails the test if a script throws, if another host is asked, or if the page is too wide."""
    faults = []

    def check_host(sent):
        if urlsplit(sent.url).hostname not in ("127.0.0.1", None):
            faults.append(sent.url)

    with browser.new_context(**SCREENS[request.param]) as context:
        context.set_default_timeout(PATIENCE_MS)
        context.on("weberror", lambda thrown: faults.append(thrown.error.stack))
        context.on("console", lambda said: "Policy" in said.text and faults.append(said.text))
        context.on("request", check_host)
        page = context.new_page()
        yield page
        assert faults == []
        assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
