"""Compares commits rather than files: each measurement has a baseline of its own, in whichever
earlier run last took it. So a commit may be measured in many runs, each of a few suites."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from .comparison import Key, Row, compare, own_results
from .schema import Run

MOST_CHANGES = 100


@dataclasses.dataclass
class Baselines:
    """The latest run of each measurement, among those added so far."""

    latest: dict[tuple[tuple[str, ...], Key], Run] = dataclasses.field(default_factory=dict)

    def add(self, run: Run) -> None:
        self.latest |= {(run.setting, key): run for key in own_results(run)}

    def of(self, run: Run) -> dict[Key, Run]:
        """The baseline of each of the run's measurements that has one."""
        found = {key: self.latest.get((run.setting, key)) for key in own_results(run)}
        return {key: before for key, before in found.items() if before}

    def compare(self, after: Run) -> Iterator[tuple[Run, list[Row]]]:
        """Each run that is some measurement's baseline, and the rows of those measurements."""
        found = self.of(after)
        for before in {id(run): run for run in found.values()}.values():
            rows = compare(before, after)
            yield before, [r for r in rows if found[r.case, r.backend, r.harness] is before]


def recent_changes(runs: Iterable[Run]) -> list[dict[str, Any]]:
    """Where a suite got slower or faster from one commit to the next that measured it, newest
    first. Runs are named by their positions."""
    baselines, positions, changes = Baselines(), dict[int, int](), []
    for position, after in enumerate(runs):
        suites = {case.name: case.suite for case in after.cases}
        for before, rows in baselines.compare(after):
            groups: dict[tuple[str, str, str, str], list[Row]] = defaultdict(list)
            for row in rows:
                if row.verdict in ("slower", "faster") and before.commit.sha != after.commit.sha:
                    groups[row.verdict, row.backend, suites[row.case], row.harness].append(row)
            for (verdict, backend, suite, harness), moved in groups.items():
                most = (max if verdict == "slower" else min)(moved, key=_ratio)
                changes.append(
                    {"before": positions[id(before)], "after": position, "cases": len(moved)}
                    | {"backend": backend, "suite": suite, "harness": harness}
                    | {"case": most.case, "ratio": _ratio(most)}
                )
        baselines.add(after)
        positions[id(after)] = position
    return changes[::-1][:MOST_CHANGES]


def _ratio(row: Row) -> float:
    return (row.after or 1) / (row.before or 1)
