"""Each measurement of Tilewise along the commits, with its steps."""

import statistics
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from .noise import Timing, find_steps, timing
from .schema import Run

WHOLE_SUITE = ""

Group = tuple[str, str, str, str]
"""Device, backend, suite and harness: what the page loads at once."""
Key = tuple[str, tuple[str, ...], frozenset[str]]
"""A series' case, its setting, and the cases that it covers."""


def histories(runs: Mapping[str, Run]) -> dict[Group, list[dict[str, Any]]]:
    """A series for each case and setting, and for the geometric mean of each set of cases.

    A series names its runs by their positions in `runs`.
    """
    points: dict[Group, dict[Key, dict[int, Timing]]]
    points = defaultdict(lambda: defaultdict(dict))
    for position, run in enumerate(runs.values()):
        groups: dict[Group, dict[str, Timing]] = defaultdict(dict)
        for case in run.cases:
            for result in case.results:
                if result.nanoseconds and not result.peer:
                    group = (run.device.name, result.contender, case.suite, result.harness)
                    groups[group][case.name] = timing(result.nanoseconds)
        for group, timings in groups.items():
            points[group][WHOLE_SUITE, run.setting, frozenset(timings)][position] = _mean(timings)
            for name, measured in timings.items():
                points[group][name, run.setting, frozenset([name])][position] = measured
    return {
        group: [_series(key, timings) for key, timings in found.items()]
        for group, found in points.items()
    }


def _mean(timings: dict[str, Timing]) -> Timing:
    low, median, high, counts = zip(*timings.values(), strict=True)
    means = (float(f"{statistics.geometric_mean(times):.6g}") for times in (low, median, high))
    return Timing._make((*means, min(counts)))


def _series(key: Key, timings: dict[int, Timing]) -> dict[str, Any]:
    case, (_, driver, *build), cases = key
    low, median, high, _ = zip(*timings.values(), strict=True)
    return {
        "case": case,
        "cases": sorted(cases),
        "setting": ", ".join(filter(None, [driver and f"driver {driver}", *build])),
        "runs": list(timings),
        "low": low,
        "median": median,
        "high": high,
        "steps": [step._asdict() for step in find_steps(median)],
    }
