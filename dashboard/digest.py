"""Turns runs into the data that the page reads.

The index opens with the page. The other parts load when a view asks for them, so that the page
opens as quickly with a thousand runs as with two.
"""

import hashlib
import json
import time
from typing import Any

import msgspec

from . import noise
from .baselines import changes_along
from .coverage import coverage
from .history import histories
from .latest import BACKENDS, OUTSIDE_PEERS, PEER_TITLES, latest
from .load import Collection
from .schema import Case, Result, Run

Data = dict[str, Any]

MOST_CHANGES = 100


def digest(found: Collection) -> tuple[Data, Data]:
    """The index, and the parts by name."""
    parts: Data = {key: _details(run) for key, run in found.runs.items()}

    def part(content: Any) -> str:
        """Named by its content, so that no cache serves an old one to a new index."""
        name = hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]
        parts[name] = content
        return name

    fields = ("device", "backend", "suite", "harness")
    baselines, changes = changes_along(found.runs)
    index = {
        "runs": [
            _heading(key, run, found.paths[key].name) | {"baseline": baselines.get(key)}
            for key, run in found.runs.items()
        ],
        "changes": part(changes[::-1][:MOST_CHANGES]),
        "latest": _latest(found.runs),
        "backends": BACKENDS,
        "peerTitles": PEER_TITLES,
        "outsidePeers": list(OUTSIDE_PEERS),
        "histories": [
            {**dict(zip(fields, group, strict=True)), "part": part(series)}
            for group, series in histories(found.runs).items()
        ],
        "figures": part(_figures(found.runs)),
        "coverage": coverage(found.runs.values()),
        "refused": [{"file": path.name, "cause": cause} for path, cause in found.refused.items()],
        "smallestChange": noise.SMALLEST_CHANGE,
        "fewestRepetitions": noise.FEWEST_REPETITIONS,
        "shortestLevel": noise.SHORTEST_LEVEL,
    }
    return index, parts


def _heading(key: str, run: Run, file: str) -> Data:
    results = [result for case in run.cases for result in case.results]
    return {
        "id": key,
        "file": file,
        "sha": run.commit.sha,
        "subject": run.commit.subject,
        "modified": run.commit.modified,
        "recorded": time.strftime("%Y-%m-%d %H:%M", time.gmtime(run.recorded.timestamp())),
        "device": run.device.name,
        "kind": run.device.kind,
        "driver": run.device.driver,
        "compiler": run.compiler,
        "executable": run.executable,
        "cases": len(run.cases),
        "backends": sorted({r.contender for r in results if r.nanoseconds and not r.peer}),
        "failures": len(run.failures) + sum(bool(result.failure) for result in results),
        "ladder": run.ladder is not None,
        "figures": run.figures is not None,
    }


def _details(run: Run) -> Data:
    details: Data = msgspec.to_builtins(msgspec.structs.replace(run, cases=[]))
    return details | {"cases": [_case(case) for case in run.cases]}


def _shape(case: Case) -> Data:
    data: Data = msgspec.to_builtins(msgspec.structs.replace(case, results=[]))
    del data["results"]
    return data


def _case(case: Case) -> Data:
    return _shape(case) | {"results": [_result(result) for result in case.results]}


def _result(result: Result) -> Data:
    data = {name: value for name, value in msgspec.structs.asdict(result).items() if value}
    data |= {"contender": result.contender, "harness": result.harness, "error": result.error}
    if nanoseconds := data.pop("nanoseconds", None):
        data |= noise.timing(nanoseconds)._asdict()
    return data


def _latest(runs: dict[str, Run]) -> list[Data]:
    return [
        _shape(x.case)
        | {"run": x.run_id, "ours": _result(x.ours)}
        | {"peers": [_result(peer) for peer in x.peers if peer.nanoseconds]}
        for x in latest(runs)
        if x.ours.nanoseconds and (x.case.flops or x.peers)
    ]


def _figures(runs: dict[str, Run]) -> Data:
    """The build figures along the commits. Each kernel has [run, registers, spills, shared]."""
    builds, kernels = [], dict[str, list[Any]]()
    for position, run in enumerate(runs.values()):
        if run.figures is None:
            continue
        totals = msgspec.to_builtins(msgspec.structs.replace(run.figures, kernels=[]))
        builds.append({**totals, "run": position})
        for kernel in run.figures.kernels:
            point = [position, kernel.registers, kernel.spill_bytes, kernel.shared_bytes]
            kernels.setdefault(f"{kernel.kernel} {kernel.architecture}", []).append(point)
    return {"builds": builds, "kernels": kernels}
