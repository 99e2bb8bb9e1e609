"""Rewrites the tables of figures in README.md and docs/ from dashboard/results.

A table stands between the lines <!-- table: NAME --> and <!-- end -->, and contents.py says what
it holds. Rows that no run has are left out, and are named here.
"""

import argparse
import sys
from pathlib import Path

from .. import files, load
from ..build import report_refusals
from ..files import BadInput
from .pages import stale_pages

ROOT = Path(__file__).resolve().parents[2]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.parse_args()
    found = load.collect([files.RESULTS])
    if found.refused:
        report_refusals(found)
        return 1
    try:
        stale = stale_pages(ROOT, found.runs)
    except BadInput as error:
        parser.error(str(error))
    for page, text in stale.items():
        page.write_text(text, encoding="utf-8")
        print(f"Wrote {page}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
