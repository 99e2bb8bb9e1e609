"""Headless Chromium, for the tests, the screenshot and timing the site."""

import contextlib
import shutil
from collections.abc import Iterator

from playwright.sync_api import Browser, Page, sync_playwright


@contextlib.contextmanager
def chromium() -> Iterator[Browser]:
    """The system's Chrome or Chromium, or else the one from `playwright install`."""
    program = shutil.which("google-chrome") or shutil.which("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


def wait_until_drawn(page: Page) -> None:
    page.wait_for_selector("main[aria-busy=false]", state="attached")
