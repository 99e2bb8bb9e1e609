"""Compares a run with another, or with a folder of earlier ones, and prints a Markdown summary.

The exit status is 1 if anything is slower beyond the noise or has begun to fail, or if a folder has
baselines for under 90% of the run's measurements. It is 2 if two runs cannot be compared.
"""

import argparse
import io
import re
import sys
from collections import Counter
from pathlib import Path

from . import load
from .baselines import Baselines
from .comparison import Row, compare, own_results
from .files import BadInput
from .schema import Run

VERDICTS = ("failed", "slower", "faster", "inconclusive", "unchanged")
UNDECIDED = ("inconclusive", "unchanged")
LEAST_COVERAGE = 0.9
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
    if decided := [row for row in rows if row.verdict not in UNDECIDED]:
        lines += [*table(decided), ""]
    if rest := rows[len(decided) :]:
        lines += ["<details><summary>The rest</summary>", "", *table(rest), "", "</details>"]
    return "\n".join(lines)


def baselines_in(folder: Path, after: Run) -> Baselines:
    found = load.collect([folder])
    for path, cause in found.refused.items():
        print(f"Refused {path}: {cause}", file=sys.stderr)
    baselines = Baselines()
    for run in found.runs.values():
        if load.order(run) < load.order(after):
            baselines.add(run)
    return baselines


def has_regressed(before: Run, after: Run, rows: list[Row]) -> bool:
    lost = after.failures and own_results(before).keys() - own_results(after).keys()
    return bool(lost) or any(row.verdict in ("slower", "failed") for row in rows)


def open_run(path: Path) -> Run:
    try:
        return load.load(path)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from error


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "before", type=Path, help="a run, or a folder with a baseline for each case"
    )
    parser.add_argument("after", type=Path, help="a run")
    arguments = parser.parse_args()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # Markdown is UTF-8 in any locale.
    try:
        after = open_run(arguments.after)
        source = arguments.before
        if source.is_dir():
            compared = list(baselines_in(source, after).compare(after))
        else:
            before = open_run(source)
            compared = [(before, compare(before, after))]
    except BadInput as error:
        parser.error(str(error))
    covered, measured = sum(len(rows) for _, rows in compared), len(own_results(after))
    if not covered and not source.is_dir():
        parser.error("the two runs have no measurement in common")
    for before, rows in compared:
        print(summary(before, after, rows), end="\n\n")
    print(f"{covered} of the run's {measured} measurements have a baseline.")
    if source.is_dir() and covered < LEAST_COVERAGE * measured:
        print(f"**That is under {LEAST_COVERAGE:.0%}.** Baselines share the device and compiler.")
        return 1
    return int(any(has_regressed(before, after, rows) for before, rows in compared))


if __name__ == "__main__":
    sys.exit(main())
