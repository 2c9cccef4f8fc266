"""Headless Chromium, driven by Playwright."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.tools import debian_tool

PATIENCE_MS = 60_000  # for a machine that is busy with other things
_PROGRAMS = ["chromium", "chromium-browser", "google-chrome"]
_MAC_CHROME = "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome"


@contextmanager
def browser_page(**options):
    """A page that can reach only loopback. `options` are those of Playwright's `new_context`.

    An uncaught error in a script fails the block. Playwright runs an event loop of its own, so
    call this from a plain test, and leave it before an async one begins.
    """
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=_chromium(),
            args=[
                "--disable-gpu",
                "--disable-quic",
                "--no-proxy-server",
                "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
            ],
        )
        try:
            page = browser.new_context(**options).new_page()
            page.set_default_timeout(PATIENCE_MS)
            errors = []
            page.on("pageerror", lambda error: errors.append(error.stack or error.message))
            try:
                yield page
            finally:
                print(*errors, sep="\n", end="")  # the likely cause, if the block failed
            assert not errors
        finally:
            browser.close()


def _chromium():
    found = next(filter(None, map(shutil.which, [*_PROGRAMS, _MAC_CHROME])), None)
    return found or debian_tool("chromium", "chromium")
