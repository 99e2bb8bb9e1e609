"""Puts each table in its place on a page."""

import re
from collections.abc import Mapping
from pathlib import Path

from ..files import BadInput
from ..schema import Run
from .contents import TABLES
from .selection import Store

PLACE = re.compile(r"^<!-- table: (.*?) -->\n(?:(?!<!-- table).*\n)*?<!-- end -->$", re.MULTILINE)


def pages(root: Path) -> list[Path]:
    return [root / "README.md", *sorted(root.glob("docs/*.md"))]


def filled(text: str, store: Store) -> str:
    def fill(place: re.Match[str]) -> str:
        if (name := place[1]) not in TABLES:
            raise BadInput(f"there is no table {name}; the tables are {', '.join(TABLES)}")
        return f"<!-- table: {name} -->\n\n{TABLES[name](store)}\n\n<!-- end -->"

    result, count = PLACE.subn(fill, text)
    if count != text.count("\n<!-- table:") + text.startswith("<!-- table:"):
        raise BadInput("a table has no <!-- end -->")
    return result


def stale_pages(root: Path, runs: Mapping[str, Run]) -> dict[Path, str]:
    """The right text of each page that differs from the runs."""
    store, stale = Store(runs), {}
    for page in pages(root):
        text = page.read_text(encoding="utf-8")
        try:
            if (right := filled(text, store)) != text:
                stale[page] = right
        except BadInput as error:
            raise BadInput(f"{page}: {error}") from error
    for row in dict.fromkeys(store.absent):
        print(f"No run has {row}")
    return stale
