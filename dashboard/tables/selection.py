"""Which measurements a table, or a row of one, stands for."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Mapping

from ..latest import BACKENDS, Measurement, latest
from ..schema import Run

ENOUGH_CASES = 0.75
"""The share of another device's cases with which a newer one takes its place in a table."""


@dataclasses.dataclass(frozen=True)
class Cases:
    suites: str
    """Separated by spaces, as the peers are."""
    matching: str = ""
    """A regular expression, to be found in a case's name or option."""
    peers: str = ""
    """By default, all that were measured."""
    backend: str = ""
    """By default, the one that `auto` would take."""
    sustained: bool = False
    device: str = ""
    """By default, the last to be measured of those that have most of these cases."""

    def has(self, x: Measurement) -> bool:
        return (
            x.case.suite in self.suites.split()
            and re.search(self.matching, f"{x.case.name} {x.case.option}") is not None
            and self.backend in ("", x.ours.contender)
            and self.sustained == x.sustained
            and self.device in ("", x.run.device.name)
        )

    def __str__(self) -> str:
        fields = dataclasses.asdict(self).items()
        return ", ".join(f"{name} {value}" for name, value in fields if value)


class Store:
    def __init__(self, runs: Mapping[str, Run]) -> None:
        """`runs` go from the oldest to the newest."""
        self.runs = runs
        positions = {run_id: position for position, run_id in enumerate(runs)}
        self.measurements = sorted(latest(runs), key=lambda x: positions[x.run_id])
        self.absent: list[Cases] = []

    def select(self, cases: Cases, *, beside_peers: bool = True) -> list[Measurement]:
        """One measurement of each case, all on one device."""
        names = cases.peers.split()
        found = [
            x._replace(peers=[peer for peer in x.peers if not names or peer.contender in names])
            for x in self.measurements
            if cases.has(x)
        ]
        found = [x for x in found if x.peers or not beside_peers]
        if not found:
            self.absent.append(cases)
            return []
        by_device: dict[str, dict[str, Measurement]] = defaultdict(dict)
        for x in found:
            chosen = by_device[x.run.device.name]
            chosen[x.case.name] = min(chosen.get(x.case.name, x), x, key=_rank)
        enough = ENOUGH_CASES * max(map(len, by_device.values()))
        newest_first = (by_device[x.run.device.name] for x in reversed(found))
        return list(next(chosen for chosen in newest_first if len(chosen) >= enough).values())


def _rank(x: Measurement) -> int:
    return BACKENDS.index(x.ours.contender) if x.ours.contender in BACKENDS else len(BACKENDS)
