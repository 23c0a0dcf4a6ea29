"""Opens a report in Chromium, offline."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

NEEDS_CHROMIUM = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")


@contextmanager
def open_report(path):
    """Yield the page at `path` and its viewer frame. A console error or network request fails the test."""
    with sync_playwright() as playwright:
        flags = ["--disable-quic", "--enable-unsafe-swiftshader"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page, errors = browser.new_context(offline=True, viewport={"width": 600, "height": 600}).new_page(), []
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", errors.append)
        page.on("request", lambda request: request.url.startswith("http") and errors.append(request.url))
        page.goto(path.as_uri())
        page.frames[1].wait_for_selector("body[data-ready]", state="attached")
        yield page, page.frames[1]
    assert not errors


def capture_canvas(viewer):
    return viewer.evaluate("render(), renderer.domElement.toDataURL()")
