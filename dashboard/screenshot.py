"""Writes docs/dashboard.png: the top of the summary, built from dashboard/results."""

import tempfile
from pathlib import Path

from . import files, load
from .browser import chromium, wait_until_drawn
from .build import write_site

PICTURE = Path(__file__).resolve().parents[1] / "docs/dashboard.png"


def main() -> None:
    with tempfile.TemporaryDirectory() as site, chromium() as browser:
        write_site(load.collect([files.RESULTS]), Path(site))
        page = browser.new_page(viewport={"width": 1120, "height": 1600})
        page.goto(Path(site, "index.html").as_uri())
        wait_until_drawn(page)
        height = page.evaluate("document.querySelector('.charts').getBoundingClientRect().bottom")
        page.screenshot(path=PICTURE, clip={"x": 0, "y": 0, "width": 1120, "height": height + 14})
    print(f"Wrote {PICTURE}")


if __name__ == "__main__":
    main()
