"""Two runs, row by row. web/comparison.js applies the same rule in the browser."""

import dataclasses
import statistics

from .latest import OUTSIDE_PEERS
from .noise import FEWEST_REPETITIONS, SMALLEST_CHANGE, threshold, timing
from .schema import Case, Result, Run

Key = tuple[str, str, str]


@dataclasses.dataclass
class Row:
    case: str
    backend: str
    harness: str
    verdict: str
    """faster, slower, unchanged, inconclusive or failed."""
    note: str = ""
    before: float | None = None
    after: float | None = None
    noise: float | None = None


def own_results(run: Run) -> dict[Key, tuple[Case, Result]]:
    return {
        (case.name, result.contender, result.harness): (case, result)
        for case in run.cases
        for result in case.results
        if not result.peer and (result.nanoseconds or result.failure)
    }


def compare(before: Run, after: Run) -> list[Row]:
    """A row for each measurement of Tilewise that both runs tried."""
    earlier = own_results(before)
    return [
        _row(key, *earlier[key], *later)
        for key, later in own_results(after).items()
        if key in earlier
    ]


def _row(key: Key, old_case: Case, old: Result, new_case: Case, new: Result) -> Row:
    if not old.nanoseconds:
        return Row(*key, "inconclusive", f"it failed before: {old.failure}")
    if not new.nanoseconds:
        return Row(*key, "failed", new.failure)
    before, after = timing(old.nanoseconds), timing(new.nanoseconds)
    noise = threshold(before, after)
    ratio = after.median / before.median
    beside_peers = ratio / _drift(old_case, new_case)

    verdict, note = "inconclusive", ""
    if min(before.repetitions, after.repetitions) < FEWEST_REPETITIONS:
        note = "too few repetitions to know the noise"
    elif min(ratio, beside_peers) > noise:
        verdict = "slower"
    elif max(ratio, beside_peers) < 1 / noise:
        verdict = "faster"
    elif max(ratio, 1 / ratio) > noise:
        note = "the peers moved with it"
    elif max(ratio, 1 / ratio) <= 1 + SMALLEST_CHANGE:
        verdict = "unchanged"
    if old.kernel != new.kernel:
        note = "; ".join(filter(None, [note, f"kernel {old.kernel} became {new.kernel}"]))
    return Row(*key, verdict, note, before.median, after.median, noise)


def _drift(old: Case, new: Case) -> float:
    """What the machine did to the times, as shown by the peers whose code is not ours."""
    before, after = (
        {
            result.contender: timing(result.nanoseconds).median
            for result in case.results
            if result.contender in OUTSIDE_PEERS and result.nanoseconds
        }
        for case in (old, new)
    )
    return statistics.geometric_mean([after[p] / before[p] for p in after if p in before] or [1])
