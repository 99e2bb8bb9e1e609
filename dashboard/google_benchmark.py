"""Reads Google Benchmark's JSON, with only the standard library."""

import dataclasses
import math
import re
from collections import Counter
from typing import Any

from .files import BadInput

NANOSECONDS_IN = {"ns": 1.0, "us": 1e3, "ms": 1e6, "s": 1e9}

# Options that say how a benchmark was timed. Several threads are another benchmark, so they stay.
TIMING_SUFFIX = re.compile(
    r"/(manual_time|real_time|process_time|threads:1"
    r"|(iterations|repeats|min_time|min_warmup_time):[^/]+)(?=/|$)"
)


@dataclasses.dataclass
class Benchmark:
    name: str
    nanoseconds: list[float]
    """Wall-clock or manual time for each repetition. Rates are ignored: most use CPU time."""
    failure: str | None
    row: dict[str, Any]
    """Its first row, for the label and the counters."""


def benchmarks(document: dict[str, Any]) -> list[Benchmark]:
    rows = document.get("benchmarks")
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise BadInput('its "benchmarks" is not a list of objects')
    context = document.get("context")
    if isinstance(context, dict) and context.get("dry_run") in (True, "true"):
        raise BadInput("it is a dry run, whose times mean nothing")

    groups: dict[str, list[dict[str, Any]]] = {}
    for row in rows:
        name = row.get("run_name", row.get("name"))
        if not isinstance(name, str):
            raise BadInput("one of its benchmarks has no name")
        if row.get("aggregate_name") not in ("BigO", "RMS"):
            groups.setdefault(name, []).append(row)
    if not groups:
        raise BadInput("it holds no benchmarks")
    if not any("real_time" in row or _failure(row) for row in rows):
        raise BadInput("it lists names but no times")

    short = {name: TIMING_SUFFIX.sub("", name) for name in groups}
    uses = Counter(short.values())
    return [
        _benchmark(short[name] if uses[short[name]] == 1 else name, group)
        for name, group in groups.items()
    ]


def _failure(row: dict[str, Any]) -> str | None:
    if row.get("error_occurred") is True:
        return str(row.get("error_message") or "it reported an error")
    if row.get("skipped") is True:
        return f"skipped: {row.get('skip_message') or 'no reason given'}"
    return None


def _benchmark(name: str, rows: list[dict[str, Any]]) -> Benchmark:
    timed = (
        [row for row in rows if row.get("run_type") != "aggregate"]
        or [row for row in rows if row.get("aggregate_name") == "median"]
        or [row for row in rows if row.get("aggregate_name") == "mean"]
    )
    failure = next(filter(None, map(_failure, rows)), None)
    if failure or not timed:
        return Benchmark(name, [], failure or "it has no repetitions, median or mean", rows[0])
    nanoseconds = [_nanoseconds(name, row) for row in timed]
    if not all(0 < value < math.inf for value in nanoseconds):
        cause = "its time is zero or not finite, as when manual timing sets no time"
        return Benchmark(name, [], cause, rows[0])
    return Benchmark(name, nanoseconds, None, timed[0])


def _nanoseconds(name: str, row: dict[str, Any]) -> float:
    time, unit = row.get("real_time"), row.get("time_unit")
    if isinstance(time, bool) or not isinstance(time, int | float):
        raise BadInput(f"the real_time of {name} is {time!r}, not a number")
    if not isinstance(unit, str) or unit not in NANOSECONDS_IN:
        raise BadInput(f"the time_unit of {name} is {unit!r}, not ns, us, ms or s")
    return time * NANOSECONDS_IN[unit] if abs(time) < 1e200 else math.inf
