"""Compares commits rather than files: each measurement has a baseline of its own, in whichever
earlier run last took it. So a commit may be measured in many runs, each of a few suites."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from .comparison import Key, Row, compare, own_results
from .schema import Run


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


def changes_along(runs: Mapping[str, Run]) -> tuple[dict[str, str], list[dict[str, Any]]]:
    """For each run that has one, the run that is the baseline of most of its measurements. And
    each change from a baseline at another commit, oldest first, with the runs' positions."""
    keys, positions = list(runs), {id(run): at for at, run in enumerate(runs.values())}
    baselines, main_baselines, changes = Baselines(), {}, []
    for key, after in runs.items():
        compared = [(positions[id(run)], run, rows) for run, rows in baselines.compare(after)]
        if compared:
            main_baselines[key] = keys[max(compared, key=lambda x: len(x[2]))[0]]
        for at, before, rows in compared:
            if before.commit.sha != after.commit.sha and not _are_other_processors(before, after):
                span = {"before": at, "after": positions[id(after)]}
                changes += [span | change for change in _changes(after, rows)]
        baselines.add(after)
    return main_baselines, changes


def _are_other_processors(before: Run, after: Run) -> bool:
    """Older run files give two generations of a CPU one name. Their kernels tell them apart, by
    the vector instructions that they are named for."""
    old, new = ({x.kernel for _, x in own_results(run).values()} - {""} for run in (before, after))
    return after.device.kind == "cpu" and bool(old and new) and old.isdisjoint(new)


def _changes(after: Run, rows: list[Row]) -> Iterator[dict[str, Any]]:
    """For each suite and backend that got slower or faster, the case that moved most."""
    cases = {case.name: case for case in after.cases}
    groups: dict[tuple[str, str, str, str], list[Row]] = defaultdict(list)
    for row in rows:
        if row.verdict in ("slower", "faster"):
            groups[row.verdict, row.backend, cases[row.case].suite, row.harness].append(row)
    for (verdict, backend, suite, harness), moved in groups.items():
        most = (max if verdict == "slower" else min)(moved, key=_ratio)
        where = {"backend": backend, "suite": suite, "harness": harness}
        which = {"case": most.case, "option": cases[most.case].option}
        yield where | which | {"cases": len(moved), "ratio": _ratio(most)}


def _ratio(row: Row) -> float:
    return (row.after or 1) / (row.before or 1)
