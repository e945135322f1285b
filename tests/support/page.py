"""The status page in headless Chromium.

With PAGE_SCREENSHOTS set to a folder, tests save pictures of the page there. For a machine without Chromium,
`python -m tests.support.page STATUS.json` draws a saved reply of /v1/status in the same way.
"""

import json
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import Browser, Locator, Page, Route, expect, sync_playwright

from tests.support.daemon import CHECKOUT, Daemon

SCREENSHOTS = os.environ.get("PAGE_SCREENSHOTS")
_OFFLINE_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
_TIMEOUT_MS = 90_000
_WIDTH, _NARROW_WIDTH = 1200, 360


@contextmanager
def running_browser() -> Iterator[Browser]:
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium")
    expect.set_options(timeout=_TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield (browser := playwright.chromium.launch(executable_path=chromium, args=_OFFLINE_FLAGS))
        browser.close()


@contextmanager
def open_tab(browser: Browser) -> Iterator[Page]:
    """Leaving fails if the page's scripts threw."""
    errors: list[str] = []
    with browser.new_context(viewport={"width": _WIDTH, "height": 800}) as context:
        page = context.new_page()
        page.set_default_timeout(_TIMEOUT_MS)
        page.on("pageerror", lambda error: errors.append(str(error)))
        yield page
    assert errors == []


def take_screenshots(page: Page, name: str) -> None:
    """Checks that the page fits a phone. The narrow picture is in the dark theme."""
    for width, scheme in ((_NARROW_WIDTH, "dark"), (_WIDTH, "light")):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        if SCREENSHOTS:
            page.emulate_media(color_scheme=scheme)  # type: ignore[arg-type]
            page.screenshot(path=Path(SCREENSHOTS, f"{name}-{width}-{scheme}.png"), full_page=True)


def button(page: Page, name: str) -> Locator:
    return page.get_by_role("button", name=name, exact=True)


def row(page: Page, model_id: str) -> Locator:
    return page.locator("#models > li").filter(has=page.get_by_role("heading", name=model_id, exact=True))


def badge(page: Page, model_id: str) -> Locator:
    return row(page, model_id).locator(".badge")


def enter(page: Page, label: str, text: str) -> None:
    field = page.get_by_label(label, exact=True)
    field.fill(text)
    field.press("Enter")


def states(daemon: Daemon) -> dict[str, str]:
    return {model["id"]: model["state"] for model in daemon.status()["models"]}


def _draw_saved_status(file: Path) -> None:
    replies = {"v1/status": json.loads(file.read_bytes()), "page/access": {"keys": False, "admin": True}}

    def answer(route: Route) -> None:
        if (path := route.request.url.removeprefix("http://127.0.0.1/")) in replies:
            route.fulfill(json=replies[path])
        else:
            route.fulfill(path=CHECKOUT / "endpoints/monitoring/static" / (Path(path).name or "index.html"))

    with running_browser() as browser, open_tab(browser) as page:
        page.route("**/*", answer)
        page.goto("http://127.0.0.1/")
        expect(page.locator("#connection")).to_have_text("Live")
        take_screenshots(page, file.stem)


if __name__ == "__main__":
    _draw_saved_status(Path(sys.argv[1]))
