"""Compares two runs, and prints a Markdown summary.

The exit status is 1 if anything is slower beyond the noise or has begun to fail, and 2 if the
runs cannot be compared.
"""

import argparse
import io
import re
import sys
from collections import Counter
from pathlib import Path

from . import load
from .comparison import Row, compare, own_results
from .files import BadInput
from .schema import Run

VERDICTS = ("failed", "slower", "faster", "inconclusive")
SETTING = ("device", "driver", "compiler", "build type")


def plain(text: str) -> str:
    """Text that Markdown shows as it is, also in a table's cell."""
    printable = "".join(letter if letter.isprintable() else " " for letter in text)
    return re.sub(r"[\\`*_\[\]<>|&~$@#!:]", r"\\\g<0>", printable)


def duration(nanoseconds: float | None) -> str:
    if nanoseconds is None:
        return ""
    units = (("s", 1e9), ("ms", 1e6), ("µs", 1e3))
    unit, size = next((pair for pair in units if nanoseconds >= pair[1]), ("ns", 1))
    return f"{nanoseconds / size:.4g} {unit}"


def table(rows: list[Row]) -> list[str]:
    lines = [
        "| Verdict | Case | Backend | Harness | Before | After | Time | Noise | Note |",
        "|---|---|---|---|--:|--:|--:|--:|---|",
    ]
    for row in rows:
        change = f"{row.after / row.before - 1:+.1%}" if row.before and row.after else ""
        noise = f"{row.noise - 1:.1%}" if row.noise else ""
        names = map(plain, (row.verdict, row.case, row.backend, row.harness))
        cells = (*names, duration(row.before), duration(row.after), change, noise, plain(row.note))
        lines.append(f"| {' | '.join(cells)} |")
    return lines


def summary(before: Run, after: Run, rows: list[Row]) -> str:
    counts = Counter(row.verdict for row in rows)
    old, new = (run.commit.sha[:7] or f"{run.recorded:%Y-%m-%d %H:%M}" for run in (before, after))
    lines = [f"### {new} against {old}, on {plain(after.device.name)}", ""]
    lines += [", ".join(f"{counts[v]} {v}" for v in VERDICTS if counts[v]) + ".", ""]
    for what, was, now in zip(SETTING, before.setting, after.setting, strict=True):
        if was != now:
            lines += [f"> The {what} differs: {plain(was)} before, {plain(now)} after.", ""]
    if missing := own_results(before).keys() - own_results(after).keys():
        lines += [f"> Measurements that only the earlier run has: {len(missing)}.", ""]
    for failure in after.failures:
        lines += [f"> **The run is incomplete.** {plain(failure)}", ""]
    rows = sorted(rows, key=lambda row: VERDICTS.index(row.verdict))
    if decided := [row for row in rows if row.verdict != "inconclusive"]:
        lines += [*table(decided), ""]
    if rest := rows[len(decided) :]:
        lines += ["<details><summary>Inconclusive</summary>", "", *table(rest), "", "</details>"]
    return "\n".join(lines)


def baseline_in(folder: Path, after: Run) -> Run | None:
    """The newest earlier run with the same device, driver and compiler, and a case in common."""
    found = load.collect([folder])
    for path, cause in found.refused.items():
        print(f"Refused {path}: {cause}", file=sys.stderr)
    for run in reversed(found.runs.values()):
        earlier = load.order(run) < load.order(after)
        if earlier and run.setting == after.setting and compare(run, after):
            return run
    return None


def open_run(path: Path) -> Run:
    try:
        return load.load(path)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from error


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("before", type=Path, help="a run, or a folder to take the latest like run")
    parser.add_argument("after", type=Path, help="a run")
    arguments = parser.parse_args()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # Markdown is UTF-8 in any locale.
    try:
        after = open_run(arguments.after)
        source = arguments.before
        before = baseline_in(source, after) if source.is_dir() else open_run(source)
    except BadInput as error:
        parser.error(str(error))
    if before is None:
        print(f"No earlier run on {plain(after.device.name)} has this driver and compiler.")
        return 0
    rows = compare(before, after)
    if not rows:
        parser.error("the two runs have no measurement in common")
    print(summary(before, after, rows))
    lost = after.failures and own_results(before).keys() - own_results(after).keys()
    return 1 if lost or any(row.verdict in ("slower", "failed") for row in rows) else 0


if __name__ == "__main__":
    sys.exit(main())
