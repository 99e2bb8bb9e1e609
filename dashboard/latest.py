"""The newest result of each backend on each case, for the site and for the manual's tables."""

from collections.abc import Mapping
from typing import NamedTuple

from .schema import Case, Result, Run

BACKENDS = ("sm90", "sm80", "sm75", "hip", "kokkos")
"""In the order in which `auto` prefers them."""

OUTSIDE_PEERS = {
    "cudnn": "cuDNN",
    "flex": "FlexAttention",
    "flashmla": "FlashMLA",
    "flash": "FlashAttention-2",
    "sdpa": 'Transformers with "sdpa"',
    "fa3": "FlashAttention-3",
    "fa3_scheduled_ahead": "FlashAttention-3, scheduled ahead",
    "efficient": "memory-efficient SDPA",
    "unfused": "unfused attention",
    "PyTorch": "PyTorch",
}
"""Their titles, by name. Any other peer is Tilewise itself, called in another way."""

PEER_TITLES = OUTSIDE_PEERS | {
    "dense": "our dense call",
    "separate": "two separate calls",
    "nondeterministic": "our default mode",
}


class Measurement(NamedTuple):
    run_id: str
    run: Run
    case: Case
    ours: Result
    peers: list[Result]
    """Those that were measured in the same process."""

    @property
    def sustained(self) -> bool:
        return self.ours.harness == "sustained"


def latest(runs: Mapping[str, Run]) -> list[Measurement]:
    """`runs` go from the oldest to the newest. A result with no peer never replaces one with."""
    found: dict[tuple[str, str, str, bool], Measurement] = {}
    for run_id, run in runs.items():
        for case in run.cases:
            peers = [result for result in case.results if result.peer and _is_measured(result)]
            for ours in (result for result in case.results if not result.peer):
                beside = [peer for peer in peers if peer.harness == ours.harness]
                new = Measurement(run_id, run, case, ours, beside)
                place = (run.device.name, case.name, ours.contender, new.sustained)
                if ours.failure:
                    found.pop(place, None)  # An older time would hide that it is now wrong.
                elif _is_measured(ours) and (beside or not (place in found and found[place].peers)):
                    found[place] = new
    positions = {run_id: position for position, run_id in enumerate(runs)}
    by_precedence = sorted(found.values(), key=lambda x: (bool(x.peers), positions[x.run_id]))
    editions = dict(map(_edition, by_precedence))
    return [x for x in found.values() if _edition(x) in editions.items()]


def _is_measured(result: Result) -> bool:
    return bool(result.nanoseconds) or (result.error is not None and not result.failure)


def _edition(x: Measurement) -> tuple[tuple[str, ...], str]:
    """A sweep's new seed replaces all the problems of its last one, as does a script's new run."""
    if x.ours.harness == "sweep":
        kind, _, seed = x.case.name.rpartition("/")[0].rpartition("/")  # sweep/KIND/SEED/INDEX
        return (x.run.device.name, kind), seed
    if x.ours.harness == "script":
        return (x.run.device.name, x.case.suite), x.run_id
    return (), ""
